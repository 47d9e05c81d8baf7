"""Small helpers that know nothing of stages, clusters or models."""
