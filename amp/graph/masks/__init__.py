"""What a mask holds for every input, worked out from the graph alone."""
