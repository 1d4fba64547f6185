"""What must be on which node before a start, and where it can come from."""
