# Does one sentence follow from another? IndicXNLI by Aggarwal et al., translated from XNLI by Conneau et al.
task: indicxnli_hi
include: _choice_yaml
dataset_path: Divyanshu/indicxnli
dataset_kwargs: # the main branch needs a loading script
  revision: refs/convert/parquet
  data_files: {validation: hi/validation/0000.parquet, test: hi/test/0000.parquet}
test_split: test
fewshot_split: validation
process_docs: !function prompts.inference
