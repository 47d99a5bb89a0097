"""What this machine has free, within the limits of its container or job."""

import contextlib
import itertools
import math
import os
import socket
import time
import zlib
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from .launcher import local_rank
from .torch_compat import has_cuda_context
from .units import slug

CGROUP = Path("/sys/fs/cgroup")
CPUINFO = Path("/proc/cpuinfo")
OWN_CGROUPS = Path("/proc/self/cgroup")
# The limit, the usage, and the counters in memory.stat of cached files, which the kernel drops when it needs room.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(path: Path) -> list[int]:
    """Empty if there is no such file, or if it says "max" or -1 for no limit."""
    words = _words(path)
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup and all above it, in both versions. Slurm and systemd set a job's limit on one of them.

    In a container, the path that the process is told may not be mounted. The top folder then has its limits.
    """
    folders = [CGROUP, CGROUP / controller]
    for line in _words(OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top, own = CGROUP / controller if controllers else CGROUP, Path(path.lstrip("/"))
            folders += [top / each for each in (own, *own.parents)]
    return list(dict.fromkeys(folders))


def host_memory() -> tuple[int, int]:
    """Free and total bytes."""
    memory = psutil.virtual_memory()
    free, total = memory.available, memory.total
    for folder, (limit, usage, cached) in itertools.product(_cgroups("memory"), _MEMORY_FILES):
        for limit_bytes in _numbers(folder / limit):
            words = _words(folder / "memory.stat")
            counters = dict(zip(words[::2], words[1::2], strict=False))
            used = sum(_numbers(folder / usage)) - sum(int(counters.get(name, 0)) for name in cached)
            free, total = min(free, max(limit_bytes - used, 0)), min(total, limit_bytes)
    return free, total


def allowed_cores(pid: int = 0) -> set[int]:
    return set(os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def core_quota() -> float:
    """How many cores' worth of time the job may use. Infinite without a limit."""
    cores = math.inf
    for folder in _cgroups("cpu"):
        first_version = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        if len(quota := _numbers(folder / "cpu.max") or first_version) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def core_count() -> int:
    """Those that this process may use."""
    return int(min(len(allowed_cores()), core_quota()))


def host_core_count(ranks: int) -> int:
    """Those of all `ranks` on this host. That is more than `core_count` if the launcher has bound each to a part."""
    cores = len(allowed_cores())
    with contextlib.suppress(OSError):
        cores = max(cores, min(cores * ranks, len(allowed_cores(os.getppid()))))
    return int(min(cores, core_quota()))


class CoreWatch:
    """Tells how much of this process's cores other work has left to it, since the watch was made."""

    def __init__(self) -> None:
        self._started, self._before = time.monotonic(), self._available_seconds()

    @staticmethod
    def _available_seconds() -> float:
        allowed, cores = allowed_cores(), psutil.cpu_times(percpu=True)
        idle = sum(times.idle + getattr(times, "iowait", 0) for core, times in enumerate(cores) if core in allowed)
        return idle + sum(os.times()[:4]) if idle else math.nan  # A sandbox may count nothing.

    def available_fraction(self) -> float:
        fraction = (self._available_seconds() - self._before) / (time.monotonic() - self._started) / core_count()
        return 1.0 if math.isnan(fraction) else fraction


def gpu_index() -> int:
    """This rank's card: the one already chosen, else its local rank's.

    `mp.spawn` names no local rank. The rank then stands for it, unless the user has started work on card 0.
    """
    if torch.cuda.is_initialized() and torch.cuda.current_device() != 0:
        return torch.cuda.current_device()
    rank = local_rank()
    if rank is None and dist.is_initialized() and not has_cuda_context(0):
        rank = dist.get_rank()
    return (rank or 0) % torch.cuda.device_count()


def gpu_memory() -> tuple[int, int]:
    """Free and total bytes. What PyTorch has cached but is not using counts as free."""
    index = gpu_index()
    free, total = torch.cuda.mem_get_info(index)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free + torch.cuda.memory_reserved(index), allowed) - torch.cuda.memory_allocated(index), total


def host_id() -> str:
    """The same for processes that share a host's memory. Containers on different hosts may have one name."""
    return "/".join([socket.gethostname(), *_words(Path("/proc/sys/kernel/random/boot_id"))])


def card_name() -> str | None:
    """The driver's name for this rank's GPU, if there is one."""
    return torch.cuda.get_device_name(gpu_index()) if torch.cuda.is_available() else None


def cpu_fields() -> dict[str, str]:
    """What Linux says of the first core, or nothing on another system."""
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in CPUINFO.read_text().splitlines():
            key, _, value = line.partition(":")
            fields.setdefault(key.strip(), value.strip())
    return fields


def cpu_name() -> str:
    """With its model's numbers, since a hypervisor may give CPUs of several generations one name."""
    fields = cpu_fields()
    numbers = [f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields]
    return ", ".join([fields.get("model name", "CPU"), *numbers])


def machine_id() -> str:
    """Machines with the same id have the same rates. Hosts that share a home folder, or containers, may not."""
    kind = zlib.crc32(f"{cpu_name()} {torch.__version__}".encode())
    return f"{slug(card_name() or 'cpu')}-{core_count()}-cores-{kind:08x}"


def may_calibrate() -> bool:
    return os.environ.get("ELIXIR_CALIBRATE", "").strip().lower() not in ("0", "false", "no", "off")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "elixir-planner"
