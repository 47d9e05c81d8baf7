"""Which rows each step trains on, and their way into tensors."""
