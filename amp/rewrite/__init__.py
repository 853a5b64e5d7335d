"""Edits to a model. Nothing here decides a precision."""
