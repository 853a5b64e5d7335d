"""Turning what the stages found into a Report."""
