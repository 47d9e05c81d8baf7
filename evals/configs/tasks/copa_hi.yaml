# The likelier cause or effect. IndicCOPA by Doddapaneni et al., translated from COPA by Roemmele et al.
task: copa_hi
# IndicGLUE's copa.hi is not used: every label of its test split is 0.
include: _choice_yaml
dataset_path: json
dataset_kwargs:
  data_files: {test: "hf://datasets/ai4bharat/IndicCOPA/data/test.hi.jsonl"}
test_split: test
fewshot_split: test
process_docs: !function prompts.cause_or_effect
