"""Language identification, and the filter on it."""
