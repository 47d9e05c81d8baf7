"""Scripts that decide which documents stay."""
