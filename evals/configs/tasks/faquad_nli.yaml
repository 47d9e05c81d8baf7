# Does a sentence answer a question? FaQuAD by Sayama et al., recast by Ruan Chaves Rodrigues.
task: faquad_nli
include: _classes_yaml
dataset_path: ruanchaves/faquad-nli
dataset_kwargs: {revision: refs/convert/parquet} # the main branch needs a loading script
process_docs: !function prompts.faquad
