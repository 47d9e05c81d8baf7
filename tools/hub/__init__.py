"""Downloads from the Hub, and the choice of what to upload."""
