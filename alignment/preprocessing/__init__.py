"""Preprocessing: checks and encodes records before any model loads. TRL's collators build batches from the result."""
