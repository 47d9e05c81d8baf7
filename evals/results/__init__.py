"""Stored scores, and the statistics of their items."""
