"""Adding tokens to the tokenizer of an existing model."""
