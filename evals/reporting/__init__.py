"""Tables, plots and comparisons."""
