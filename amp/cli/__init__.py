"""Flags in, exit code out."""

from amp.cli.entry import main

__all__ = ["main"]
