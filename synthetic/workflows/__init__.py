"""What is asked about a record, and what becomes of the replies."""
