"""Judging a converted model against the original."""
