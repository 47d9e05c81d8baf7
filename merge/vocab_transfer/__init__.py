"""Putting a new tokenizer on a trained model."""
