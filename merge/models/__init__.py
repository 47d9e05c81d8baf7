"""Reading and writing model folders, one tensor at a time."""
