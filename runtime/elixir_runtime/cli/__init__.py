"""The `elixir-run` command."""

from .command import main

__all__ = ["main"]
