"""Seeds, saves and restores the random generators."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .env import gpu_device


def seed_all(seed: int, cuda_deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch. `cuda_deterministic` also makes cuDNN pick repeatable kernels."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if cuda_deterministic:
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False


def random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    return {**state, "cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else state


def set_random_state(device: torch.device, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def random_digest(device: torch.device) -> int:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    _, keys, position, *_ = np.random.get_state()
    data = b"".join(state.numpy().tobytes() for state in states) + np.asarray(keys).tobytes()
    return hash((zlib.crc32(data), position, random.getstate()[1]))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Augmentation, masking and initialisation draw random numbers, and setting up must not change the run."""
    state = random_state(device := gpu_device())
    try:
        yield
    finally:
        set_random_state(device, state)


@torch.compiler.disable
def draw_seed() -> int:
    return int(torch.randint(2**62, (1,), device="cpu"))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """torch's generators for the CPU and `device` start from `seed`, and are put back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


class HostGenerators:
    """The states of Python's and NumPy's default generators, for a hot path that cannot afford `random_state`."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def replace(self, present: "HostGenerators") -> None:
        """Put these states in the place of `present`. Setting one costs more than comparing it."""
        if self._python != present._python:
            random.setstate(self._python)
        ours: Any = self._numpy
        theirs: Any = present._numpy
        if type(ours) is not tuple or ours[2:] != theirs[2:] or ours[1].tobytes() != theirs[1].tobytes():
            np.random.set_state(ours)
