"""Pretraining. training/loop.py has the loop, dataloader/ builds its batches, and checkpointing/ saves its state."""
