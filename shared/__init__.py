"""What two or more domains need."""
