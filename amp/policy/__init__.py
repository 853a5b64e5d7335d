"""What the user and the target ask for: options, op lists, kernel tables."""
