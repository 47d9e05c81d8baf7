"""The workflows of generate.py and constitutional.py, with their prompt templates and JSON schemas."""
