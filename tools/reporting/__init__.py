"""A run folder as one page, and as cards for the Hub."""
