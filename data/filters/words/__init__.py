"""Splitting text into words once and quickly, with the results of datatrove."""
