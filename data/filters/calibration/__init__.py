"""Filter thresholds and stop words, derived from clean text."""
