"""The documented home of `CheckpointReader`."""

from elixir_runtime.checkpoint.dcp import CheckpointReader

__all__ = ["CheckpointReader"]
