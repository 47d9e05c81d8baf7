"""Stages: commands that write one output, resume after a kill and never repeat work. Start with `runner`."""
