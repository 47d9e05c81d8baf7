"""Merging models through mergekit."""
