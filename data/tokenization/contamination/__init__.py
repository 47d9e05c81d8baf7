"""Finding benchmarks' items in training data."""
