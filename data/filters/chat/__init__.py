"""Cleaning conversations for fine-tuning."""
