"""Isolation of an agent's code: its process, interpreter, sandbox and limits."""
