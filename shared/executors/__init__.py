"""Executors: where a stage's units of work run, which is here, on Slurm, on Ray or on Hugging Face Jobs."""
