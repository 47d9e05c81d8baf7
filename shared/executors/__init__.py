"""Where a stage's tasks run. Each module drives one of datatrove's executors."""
