"""Learning a vocabulary and saving it for transformers."""
