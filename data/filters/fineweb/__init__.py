"""FineWeb-2's quality filters, formatters and thresholds."""
