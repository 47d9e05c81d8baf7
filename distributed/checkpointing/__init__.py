"""Pretraining's checkpoints: saver.py writes them, loader.py finds and loads them, and export.py converts them."""
