"""Merging models, and giving a model another tokenizer."""
