"""Synthetic data: text, dialogues and agent traces from a large model."""
