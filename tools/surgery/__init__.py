"""Inspecting, resizing and resetting a model."""
