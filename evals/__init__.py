"""Evaluation through lm-evaluation-harness, and reports on its scores."""
