"""Finds the hardware profile of the machine that the search runs on."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.plan.hardware import Hardware, bundled_names
from elixir_planner.utils import system
from elixir_planner.utils.log import logger
from elixir_planner.utils.units import slug


def cached_profile_path() -> Path:
    """Where a calibration of this machine is kept."""
    name = torch.cuda.get_device_name(system.gpu_index()) if torch.cuda.is_available() else "cpu"
    return system.cache_folder() / f"{slug(name)}-{system.core_count()}-cores.json"


def run_calibration(path: str | os.PathLike[str]) -> None:
    """Measure this machine in a process of its own, which times the runtime's real kernels."""
    if subprocess.run([sys.executable, "-m", "elixir_runtime.cli.calibrate", os.fspath(path)]).returncode:
        raise ElixirError(f"calibration failed, see above. Name a profile instead: {', '.join(bundled_names())}")


def this_machine() -> Hardware:
    """An earlier calibration, else the bundled profile of this card, else a new calibration."""
    cached = cached_profile_path()
    if cached.is_file():
        return Hardware.load(cached)
    if not torch.cuda.is_available():
        return Hardware.load("cpu")
    card = torch.cuda.get_device_name(system.gpu_index())
    words = {slug(word) for word in re.split(r"[ -]", card.replace("RTX ", "RTX"))}
    for name in bundled_names():
        if name in words:
            return Hardware.load(name)
    logger.warning("elixir-planner: no profile for %s yet; measuring it once into %s", card, cached)
    run_calibration(cached)
    return Hardware.load(cached)
