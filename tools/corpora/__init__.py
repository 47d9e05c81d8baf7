"""Counting tokens, and subsets of packed rows."""
