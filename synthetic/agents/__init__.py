"""Traces of an agent that solves tasks by writing code."""
