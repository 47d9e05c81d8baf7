# 0.1 base + 0.9 instruct, in mergekit's format. Paths start at the working folder.
#   python merge/combine.py --config merge/configs/base-and-instruct.yaml --output merged
merge_method: linear
models:
  - model: HuggingFaceTB/SmolLM2-135M
    parameters:
      weight: 0.1
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    parameters:
      weight: 0.9
dtype: bfloat16
tokenizer_source: union # the result has the added tokens of both
