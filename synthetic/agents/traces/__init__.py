"""From a task to a graded conversation."""
