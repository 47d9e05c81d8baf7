"""Generating gym rows from the tasks."""
