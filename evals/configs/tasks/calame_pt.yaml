# A text's last word, scored as in LAMBADA. CALAME-PT by Lopes et al.
task: calame_pt
dataset_path: json
dataset_kwargs:
  data_files: {test: "hf://datasets/NOVA-vision-language/calame-pt/calamept_all.jsonl"}
output_type: loglikelihood
test_split: test
fewshot_split: test
process_docs: !function prompts.last_word
doc_to_text: prompt
doc_to_target: word
target_delimiter: ""
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
metadata: {version: 1}
