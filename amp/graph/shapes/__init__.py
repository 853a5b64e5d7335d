"""Shapes in terms of the inputs' axes, and what follows from them."""
