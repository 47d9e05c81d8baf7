"""What a run will need, worked out without a GPU: memory, traffic, time and a layout."""
