"""Where a chunk's tensors live, and how many bytes that takes. The runtime allocates by the same figures.

A tier is the device's memory, the host's memory, or the disk. A chunk's placement gives its ZeRO stage and a tier for
each of its weights, gradients and optimizer state. Its footprint is the resulting bytes on one rank. State that waits
elsewhere can still be updated on the device: it is then staged, which means uploaded one tile at a time. What waits on
the disk passes through a few buffers on the host, also a tile at a time.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils.units import round_up

from .storage import Storage

Processor = Literal["device", "host"]  # Each has a memory, which is also a tier.
Tier = Literal["device", "host", "disk"]
Role = Literal["weights", "grads", "state"]
ALIGN_BYTES = 512  # PyTorch's CUDA allocator rounds every size up to this.
MIN_OFFLOAD_BYTES = 8 * ALIGN_BYTES  # A smaller activation stays on the device.
STAGING_STREAMS = 3  # One tile uploads while one is updated and one downloads.
SCRATCH_BYTES_PER_ELEMENT = 24  # An fp32 master and gradient, and an optimizer's temporaries.
SCRATCH_TILE_NUMEL = 2**20
DISK_BUFFERS = 3  # One tile is read while one is updated and one is written.
DISK_ALIGN_BYTES = 4096  # Direct I/O needs addresses, offsets and lengths that are multiples of a disk's block.
_FROZEN_TILES, _MAX_FROZEN_TILE_NUMEL = 12, 2**24


@dataclass(frozen=True)
class Placement:
    """`zero` is the ZeRO stage: 1 shards the optimizer state, 2 the gradients too, and 3 the weights too.

    `weights`, `grads` and `state` say where this rank's part of each waits, and `update` says which processor runs
    the optimizer. Below stage 3, the full weights stay on the device. Only frozen weights can wait on the disk.

    An update that `defers_moments` first writes only the weights, which the next forward pass waits for. It writes
    Adam's moments in a second sweep, during the next backward pass.
    """

    zero: int = 0
    weights: Tier = "device"
    grads: Processor = "device"
    state: Tier = "device"
    update: Processor = "device"
    defers_moments: bool = False

    def __post_init__(self) -> None:
        least = 3 if self.weights != "device" else 2 if self.grads != "device" else 1 if self.state != "device" else 0
        if not least <= self.zero <= 3:
            raise ElixirError(f"{self} needs a ZeRO stage from {least} to 3: only shards can live on the host or disk")
        if self.update == "host" and "device" in (self.grads, self.state):
            raise ElixirError(f"{self} updates on the host, so its gradients and state must be there")
        if self.defers_moments and not self.can_defer_moments:
            raise ElixirError(f"{self} defers its moments, so the CPU must update state that is on the host")

    @property
    def can_defer_moments(self) -> bool:
        return self.update == self.state == "host"

    @property
    def offloads(self) -> bool:
        return (self.weights, self.grads, self.state) != ("device",) * 3

    def caches_weights(self, nproc: int) -> bool:
        """Whether the full weights exist only while they are in the weight buffer pool."""
        return self.weights != "device" or (self.zero == 3 and nproc > 1)

    def caches_grads(self, nproc: int) -> bool:
        """Whether the full gradient exists only while it is in the gradient buffer pool."""
        return self.grads == "host" or (self.zero >= 2 and nproc > 1)

    def is_plain(self, nproc: int, trainable: bool) -> bool:
        """Whether the weights are always present and current, so that the runtime need not intercept their uses."""
        settled = not self.offloads and (self.zero == 0 or nproc == 1)
        return not self.caches_weights(nproc) and (settled or not trainable)


class Operand(NamedTuple):
    """One flat tensor that a rank holds for a chunk all through training."""

    role: Role
    tier: Tier
    dtype: torch.dtype
    numel: int

    @property
    def size_bytes(self) -> int:
        return round_up(self.numel * self.dtype.itemsize, DISK_ALIGN_BYTES if self.tier == "disk" else 1)


class Footprint(Counter[tuple[Tier, Role]]):
    """The bytes of a chunk's operands."""

    def on(self, tier: Tier) -> int:
        return sum(size_bytes for (own, _), size_bytes in self.items() if own == tier)

    @property
    def device_bytes(self) -> int:
        return self.on("device")

    @property
    def host_bytes(self) -> int:
        return self.on("host")

    @property
    def disk_bytes(self) -> int:
        return self.on("disk")


def operands(
    placement: Placement, storage: Storage, numel: int, dtype: torch.dtype, trainable: bool, nproc: int
) -> list[Operand]:
    p = placement

    def held_numel(sharded_from: int) -> int:
        return numel // nproc if p.zero >= sharded_from else numel

    found = [Operand("weights", p.weights, dtype, held_numel(3))]
    if not trainable:
        return found
    if p.update == "host" and p.weights == "device":  # The CPU needs its own copy of the weights.
        found.append(Operand("weights", "host", dtype, held_numel(1)))
    found.append(Operand("grads", p.grads, storage.grad_dtype_for(dtype), held_numel(2)))
    found += [Operand("state", p.state, each, held_numel(1)) for each in storage.state_dtypes(dtype)]
    return [*found, Operand("state", scale_tier(p), torch.uint8, storage.scale_bytes(held_numel(1)))]


def scale_tier(placement: Placement) -> Processor:
    """The scales of 8-bit state are too small to be worth a place on the disk."""
    return "device" if placement.state == "device" else "host"


def footprint(held: list[Operand]) -> Footprint:
    total = Footprint()
    for operand in held:
        total[operand.tier, operand.role] += operand.size_bytes
    return total


def disk_tile_numel(held: list[Operand], tile_numel: int) -> int:
    """How many elements of a chunk's operands on the disk are read at a time. Each one's part is whole blocks."""
    on_disk = [operand for operand in held if operand.tier == "disk"]
    if on_disk[0].role == "weights":  # `tile_numel` goes by what is trained, which may be very little.
        tile_numel = min(-(-on_disk[0].numel // _FROZEN_TILES), _MAX_FROZEN_TILE_NUMEL)
    return round_up(tile_numel, DISK_ALIGN_BYTES // min(operand.dtype.itemsize for operand in on_disk))


def disk_buffer_bytes(held: list[Operand], tile_numel: int) -> int:
    """The host memory through which a chunk's operands on the disk pass."""
    if not (on_disk := [operand for operand in held if operand.tier == "disk"]):
        return 0
    numel = disk_tile_numel(held, tile_numel)
    return DISK_BUFFERS * sum(each._replace(numel=min(each.numel, numel)).size_bytes for each in on_disk)
