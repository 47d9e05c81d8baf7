"""From raw text to packed tokens."""
