"""What this machine has free, within its container's limits."""

import math
import os
from pathlib import Path

import psutil
import torch

CGROUP = Path("/sys/fs/cgroup")


def _numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # No such file, or "max".
        return []


def _reclaimable_bytes(name: str, key: str) -> int:
    try:
        return int(dict(line.split() for line in (CGROUP / name).read_text().splitlines()).get(key, 0))
    except (OSError, ValueError):
        return 0


def host_memory() -> tuple[int, int]:
    """Free and total bytes."""
    memory = psutil.virtual_memory()
    free, total = memory.available, memory.total
    for limit, usage, stat, key in (
        ("memory.max", "memory.current", "memory.stat", "inactive_file"),
        (
            "memory/memory.limit_in_bytes",
            "memory/memory.usage_in_bytes",
            "memory/memory.stat",
            "total_inactive_file",
        ),
    ):
        for limit_bytes in _numbers(limit):
            used = sum(_numbers(usage)) - _reclaimable_bytes(stat, key)
            free, total = min(free, max(limit_bytes - used, 0)), min(total, limit_bytes)
    return free, total


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def gpu_index() -> int:
    """This rank's card: the one already chosen, else its local rank's."""
    if torch.cuda.is_initialized() and torch.cuda.current_device() != 0:
        return torch.cuda.current_device()
    return int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()


def gpu_memory() -> tuple[int, int]:
    """Free and total bytes. What PyTorch has cached but is not using counts as free."""
    index = gpu_index()
    free, total = torch.cuda.mem_get_info(index)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free + torch.cuda.memory_reserved(index), allowed) - torch.cuda.memory_allocated(index), total


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "elixir-planner"
