"""The agent's workflow: from a task to a graded conversation."""
