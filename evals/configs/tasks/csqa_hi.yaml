# Which name fills a gap in a Wikipedia passage? From IndicGLUE by Kakwani et al.
task: csqa_hi
include: _choice_yaml
dataset_path: ai4bharat/indic_glue
dataset_name: csqa.hi
test_split: test
fewshot_split: test
process_docs: !function prompts.cloze
