"""The parsers that ship. Each is a file such as a user would write."""
