"""Where a process stands among the ranks of a run."""
