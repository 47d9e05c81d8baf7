"""Benchmarks: finding them by name, and loading them as lm-eval tasks."""
