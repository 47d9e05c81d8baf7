# Offensive Instagram comments. HateBR by Vargas et al., as split by Eduardo Garcia.
task: hatebr
include: _classes_yaml
dataset_path: eduagarcia/portuguese_benchmark
dataset_name: HateBR_offensive_binary
process_docs: !function prompts.offence
