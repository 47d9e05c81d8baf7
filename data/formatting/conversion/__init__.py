"""The stage behind convert.py and stratify.py."""
