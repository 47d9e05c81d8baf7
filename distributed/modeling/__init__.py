"""Building a model and computing its loss."""
