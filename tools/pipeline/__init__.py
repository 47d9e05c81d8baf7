"""Recipes: reading them, running them here or on Slurm, and saying how far they are."""
