"""Reads the state of torch's `GradScaler`, which a stock trainer's fp16 checkpoint has, as that of a `LossScale`."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from elixir_planner.errors import ElixirError

SCALER_NAME = "scaler.pt"  # The Trainer's and Accelerate's.
_STEPS_KEY = "_growth_tracker"


def from_scaler(state: Any, source: object) -> dict[str, Any]:
    """A disabled scaler's state is empty, and stays so. The scale is rounded down to a power of two."""
    if state == {}:
        return {}
    scale = state.get("scale") if isinstance(state, Mapping) else None
    if not (isinstance(scale, float) and 0 < scale < math.inf):
        raise ElixirError(f"{source} has no usable loss scale. Remove it to start from the default scale")
    return {"scale": 2.0 ** math.floor(math.log2(scale)), "good_steps": state.get(_STEPS_KEY, 0), "skipped_steps": 0}


def read_scaler(checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
    """Empty if the folder has none."""
    path = Path(checkpoint, SCALER_NAME)
    return from_scaler(torch.load(path, "cpu", weights_only=True), path) if path.is_file() else {}
