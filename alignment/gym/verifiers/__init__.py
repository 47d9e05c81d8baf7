"""Verifiers that several tasks share, by the kind of answer."""
