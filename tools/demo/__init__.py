"""What the quickstart needs besides the stages."""
