"""The data loader of pretraining: stream.py picks each step's rows, and batches.py builds the batch from them."""
