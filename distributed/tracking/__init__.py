"""Metrics, trackers and energy."""
