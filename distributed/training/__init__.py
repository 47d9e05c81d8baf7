"""The training loop and the parts handed to it."""
