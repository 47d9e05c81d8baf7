# Questions from India's exams. MILU by Verma et al. It is gated: accept its terms on the Hub, and set HF_TOKEN.
task: milu_hi
include: _choice_yaml
dataset_path: ai4bharat/MILU
dataset_name: Hindi
test_split: test
fewshot_split: validation
process_docs: !function prompts.milu
