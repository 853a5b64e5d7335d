"""Weights in 8 and 4 bits: rounding them with the samples, and choosing the bits of each by its effect."""
