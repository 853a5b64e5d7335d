"""Recognising what groups of nodes compute."""
