"""Starting a process: its device, its process group and its seeds."""

import os
import random
import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from elixir_planner import machine


def gpu_device() -> torch.device:
    """This rank's GPU, or the CPU where there is none."""
    return torch.device("cuda", machine.gpu_index()) if torch.cuda.is_available() else torch.device("cpu")


def local_world_size(default: int = 1) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", default))


def init_distributed() -> None:
    """Join the launcher's process group, with NCCL on GPUs and gloo on CPUs. Alone, make a group of one."""
    device = gpu_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if local_world_size() > torch.cuda.device_count():
            # NCCL refuses two ranks on one card, unless they seem to be on different hosts.
            os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{os.environ.get('RANK')}")
            if os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE"):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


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
