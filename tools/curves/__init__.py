"""A training run's figures and plots."""
