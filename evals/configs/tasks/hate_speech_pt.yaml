# Hate speech in tweets. By Fortuna et al., as split by Eduardo Garcia.
task: hate_speech_pt
include: _classes_yaml
dataset_path: eduagarcia/portuguese_benchmark
dataset_name: Portuguese_Hate_Speech_binary
process_docs: !function prompts.hate
