"""Whole runs: planning, training and exporting, in one phase or several."""
