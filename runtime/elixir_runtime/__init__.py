"""Trains a model by a plan from `elixir_planner`."""

from typing import Any

from . import integrations
from .checking import MismatchError, check
from .helpers import gpu_device, init_distributed, seed_all
from .module import ElixirModule
from .optimizer import ElixirOptimizer
from .storage.checkpoints import load_checkpoint, save_checkpoint

__all__ = [
    "ElixirModule",
    "ElixirOptimizer",
    "MismatchError",
    "check",
    "gpu_device",
    "init_distributed",
    "load_checkpoint",
    "save_checkpoint",
    "seed_all",
]


def __getattr__(name: str) -> Any:
    """`ElixirTrainer` and `ElixirStrategy` stay out of `__all__`, since `import *` must work without the extras."""
    if name in integrations.LAZY:
        return integrations.load(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
