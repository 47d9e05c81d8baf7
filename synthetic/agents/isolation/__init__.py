"""Where a task runs: its process, its interpreter and their limits."""
