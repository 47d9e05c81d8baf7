"""The pretrainer: run.py drives a run, plan.py plans it, build.py builds the trainer, and loop.py trains."""
