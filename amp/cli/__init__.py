"""Flags in, exit code out."""

from amp.cli.entry import main, run_and_exit

__all__ = ["main", "run_and_exit"]
