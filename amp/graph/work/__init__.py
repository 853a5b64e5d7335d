"""What a model costs to run, and how much of that is in 16 bits."""
