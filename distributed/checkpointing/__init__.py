"""Checkpoints, and what is done with them outside a run."""
