"""The `rudatune` command."""

from rudatune.cli.program import main

__all__ = ["main"]
