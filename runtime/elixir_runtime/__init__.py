"""Trains a model by a plan from `elixir_planner`."""

from .helpers import gpu_device, init_distributed, seed_all
from .module import ElixirModule
from .optimizer import ElixirOptimizer

__all__ = ["ElixirModule", "ElixirOptimizer", "gpu_device", "init_distributed", "seed_all"]
