"""What the methods share: run.py drives a run, trainer_mixin.py extends TRL, and checkpoints.py writes checkpoints."""
