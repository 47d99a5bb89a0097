"""Finds the hardware profile of the machine that the search runs on."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.plan.hardware import Hardware, bundled_names
from elixir_planner.utils import system
from elixir_planner.utils.log import logger
from elixir_planner.utils.units import slug

# By the driver's full name. A PCIe, NVL, laptop or MIG variant has other rates, and another size.
_PROFILE_OF_CARD = {
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200": "h200",
    "NVIDIA L4": "l4",
    "NVIDIA GeForce RTX 4090": "rtx4090",
}
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")  # LOCAL_RANK stays, since it picks the card.


def cached_profile_path() -> Path:
    """Where a calibration of this machine is kept."""
    name = torch.cuda.get_device_name(system.gpu_index()) if torch.cuda.is_available() else "cpu"
    return system.cache_folder() / f"{slug(name)}-{system.core_count()}-cores.json"


def run_calibration(path: str | os.PathLike[str], alone: bool = False) -> None:
    """Measure this machine in a process of its own, which times the runtime's real kernels.

    Under a launcher, that process joins those of the other ranks to time collectives, unless it is to work `alone`.
    """
    environment = {name: value for name, value in os.environ.items() if not (alone and name in _RANK_VARIABLES)}
    command = [sys.executable, "-m", "elixir_runtime.cli.calibrate", os.fspath(path)]
    if subprocess.run(command, env=environment).returncode:
        raise ElixirError(f"calibration failed, see above. Name a profile instead: {', '.join(bundled_names())}")


def this_machine() -> Hardware:
    """An earlier calibration, else the bundled profile of this very card, else a new calibration."""
    cached = cached_profile_path()
    if cached.is_file():
        return Hardware.load(cached)
    if not torch.cuda.is_available():
        return Hardware.load("cpu")
    card = torch.cuda.get_device_name(system.gpu_index())
    if card in _PROFILE_OF_CARD:
        return Hardware.load(_PROFILE_OF_CARD[card])
    cached.parent.mkdir(parents=True, exist_ok=True)
    with open(cached.with_suffix(".lock"), "w") as lock:  # The first rank of a host measures, and the others wait.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not cached.is_file():
            logger.warning("elixir-planner: no profile for %s yet; measuring it once into %s", card, cached)
            run_calibration(cached, alone=True)
    return Hardware.load(cached)
