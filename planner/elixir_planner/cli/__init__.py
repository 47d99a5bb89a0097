"""The `elixir-plan` command."""

from .commands import main

__all__ = ["main"]
