"""The three commands, each in a module that reads from top to bottom, and what they share."""
