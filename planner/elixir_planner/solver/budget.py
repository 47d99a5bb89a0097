"""Turns the `hardware`, `device_memory` and `host_memory` arguments into a profile and a budget.

A budget is the most memory that a plan may use, on each device and on each host.
"""

import os
import warnings
from dataclasses import dataclass

from elixir_planner.errors import ElixirError
from elixir_planner.plan.hardware import Hardware, is_bundled
from elixir_planner.plan.limits import MAX_NPROC
from elixir_planner.utils import system
from elixir_planner.utils.launcher import current_launch
from elixir_planner.utils.units import GIB, MIB, format_bytes, parse_bytes, parse_count

from .this_machine import shared_among, this_machine

Size = int | float | str | None
HardwareLike = Hardware | str | os.PathLike[str] | None
UNLIMITED = 2**62
_PROCESS_BYTES = {"cuda": 4 * GIB, "cpu": GIB // 2}  # Host memory of one rank beyond the plan's. 3.7 GiB was measured.
_MOST_COMMUNICATOR_BYTES = 1536 * MIB  # Users of NCCL report 0.5 to 1.6 GB.
_COMMUNICATORS = 2  # The runtime's, and the default group's, which the user's code or a trainer may start later.
_LAZY_CONTEXT_BYTES = 512 * MIB  # Kernels and library handles that CUDA loads at first use.
_LIKELY_GIB = range(2, 4097)  # 0 forbids a tier, and 1 is the usual way to ask for the least budget.


@dataclass(frozen=True)
class Budget:
    device_bytes: int
    host_bytes: int
    capacity_bytes: int | None = None  # What the card has beside the CUDA context.
    disk_bytes: int = 0  # Per host.


def resolve_hardware(hardware: HardwareLike, nproc: int = 1, stated_ranks: int | None = None) -> Hardware:
    if hardware is None:
        profile = this_machine()
        return shared_among(profile, ranks_per_host(profile, nproc, stated_ranks))
    if not isinstance(hardware, Hardware | str | os.PathLike):
        raise ElixirError(f"hardware must be a profile's name, a path or a Hardware, not {type(hardware).__name__}")
    return hardware if isinstance(hardware, Hardware) else Hardware.load(hardware)


def ranks_per_host(hardware: Hardware, nproc: int, stated: int | None = None) -> int:
    """As stated, else as the launcher says, else as many as a host takes. Wrapping checks it against the real hosts."""
    if stated is not None:
        return min(parse_count(stated, "ranks_per_host", 1, MAX_NPROC), nproc)
    launch = current_launch()
    if launch is not None and launch.world_size == nproc and launch.ranks_per_host:
        return min(launch.ranks_per_host, nproc)
    return min(nproc, hardware.devices_per_host)


def communicator_bytes(hardware: Hardware) -> int:
    """NCCL's buffers for one group of ranks, which PyTorch's allocator does not see."""
    return hardware.communicator_bytes or _MOST_COMMUNICATOR_BYTES


def _host_bytes(hardware: Hardware, ranks: int) -> int:
    """A bundled profile describes a card. A host with several is taken to have at least 1.5 times their memory."""
    if ranks > 1 and hardware.kind == "cuda" and is_bundled(hardware):
        return max(hardware.host_bytes, ranks * hardware.device_bytes * 3 // 2)
    return hardware.host_bytes


def _steady(size_bytes: int, bits: int) -> int:
    """Round down to a few significant bits, so that small changes in free memory do not change the plan."""
    shift = max(size_bytes.bit_length() - bits, 0)
    return max(size_bytes, 0) >> shift << shift


def missing_units(budget: Budget) -> list[str]:
    """A sentence for each budget that is so small that it was surely meant as GiB."""
    sizes = {"device_memory": budget.device_bytes, "host_memory": budget.host_bytes, "disk_memory": budget.disk_bytes}
    return [
        f'{option}={size} means {size} bytes. For {size} GiB, write "{size}GiB"'
        for option, size in sizes.items()
        if size in _LIKELY_GIB
    ]


def parse_disk_bytes(disk_memory: Size) -> int:
    if "%" in str(disk_memory):
        raise ElixirError('disk_memory cannot be a percentage, since the folder is chosen later. Write "100GiB"')
    return 0 if disk_memory is None else parse_bytes(disk_memory, "disk_memory", 0)


def resolve_budget(
    hardware: Hardware,
    is_local: bool,
    nproc: int,
    device_memory: Size,
    host_memory: Size,
    notes: list[str],
    stated_ranks: int | None = None,
) -> Budget:
    """Defaults are what is free here, or what the profile's machine has. A percentage is of the total memory."""
    ranks = ranks_per_host(hardware, nproc, stated_ranks)
    host_free, host_total = system.host_memory() if is_local else (_host_bytes(hardware, ranks),) * 2
    host_free = _steady(max(host_free - ranks * _PROCESS_BYTES[hardware.kind], host_free // 2), 4)
    if hardware.kind == "cpu":  # Both tiers are in RAM, so they split it.
        device_total, device_free = host_total // ranks, host_free // 2 // ranks
        capacity = None
    else:
        outside = _COMMUNICATORS * communicator_bytes(hardware) if nproc > 1 else 0
        device_free, device_total = system.gpu_memory() if is_local else (0, hardware.device_bytes)
        capacity = max(device_total - hardware.context_bytes - _LAZY_CONTEXT_BYTES - outside, 0)
        device_free = min(_steady(device_free - _LAZY_CONTEXT_BYTES - outside, 8), capacity) if is_local else capacity
    device = device_free if device_memory is None else parse_bytes(device_memory, "device_memory", device_total)
    if capacity is not None and device > capacity:
        cut = (
            f"The device budget was cut from {format_bytes(device)} to {format_bytes(capacity)}, which is what "
            f"{hardware.name} has left beside the CUDA context{' and NCCL' if nproc > 1 else ''}"
        )
        notes.append(f"{cut}.")
        warnings.warn(f"{cut}. Leave device_memory out to use all of that", stacklevel=4)
        device = capacity
    if host_memory is not None:
        budget = Budget(device, parse_bytes(host_memory, "host_memory", host_total), capacity)
        notes += [f"{hint}." for hint in missing_units(budget)]  # A plan may well fit with no host memory.
        if is_local and budget.host_bytes > host_total:
            notes.append(f"The host budget is more than the {format_bytes(host_total)} that this job may use here.")
        return budget
    if hardware.kind == "cpu":
        host_free -= min(device * ranks, host_free // 2)
    return Budget(device, host_free, capacity)
