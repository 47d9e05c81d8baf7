# The likelier cause or effect. IndicCOPA by Doddapaneni et al., translated from COPA by Roemmele et al.
task: copa_hi
# IndicGLUE's copa.hi is not used: every label of its test split is 0.
include: _choice_yaml
dataset_path: ai4bharat/IndicCOPA
dataset_name: translation-hi
dataset_kwargs: {revision: d356ef19a4eb287e88a51d07a56b73ba88c7f188}
test_split: test
fewshot_split: test
process_docs: !function prompts.cause_or_effect
