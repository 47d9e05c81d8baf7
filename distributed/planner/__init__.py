"""The planner behind plan.py: estimates a run's memory, traffic and time without a GPU, and suggests a layout."""
