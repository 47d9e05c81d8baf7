"""Near-duplicate removal by MinHash."""
