"""A preallocated stretch of device memory that whole chunks take turns in."""

from dataclasses import dataclass

import torch

from elixir_planner.plan.placement import ALIGN_BYTES
from elixir_planner.utils.units import round_up

from .allocator import Memory
from .flat_param import Store
from .streams import Done, Lane


@dataclass(eq=False)
class Lease:
    """A whole chunk on the device.

    Note [Cache hazards]: compute must wait for `filled` before it touches the tensor, and whoever takes the memory
    next must wait for `filled` and `used`. A lease outlives its release, until something overwrites it.
    """

    tensor: torch.Tensor
    span: range = range(0)
    filled: Done = None
    used: Done = None
    awaited: bool = False
    exposed: bool = False  # Its address was handed out, so there may be uses that `used` does not cover.

    def ready(self, compute: Lane) -> torch.Tensor:
        if not self.awaited:
            compute.wait([self.filled])
            self.awaited = True
        return self.tensor


class Cache:
    def __init__(self, compute: Lane) -> None:
        self._memory, self._compute = torch.empty(0, dtype=torch.uint8, device=compute.device), compute
        self.leases: dict[int, Lease] = {}  # By chunk, least recently taken first.
        self._earlier: list[Lease] = []  # Every lease of which some byte has not been taken over.
        self.evictions = 0

    def allocate(self, memory: Memory, size_bytes: int) -> None:
        self._memory = memory.zeros("device", size_bytes, torch.uint8)

    def take(self, store: Store, offset_bytes: int) -> tuple[Lease, list[Done]]:
        """A new lease, and what must finish before it is written."""
        span = range(offset_bytes, offset_bytes + store.chunk.size_bytes)
        hit = [old for old in self._earlier if old.span.start < span.stop and span.start < old.span.stop]
        after = [done for old in hit for done in (old.filled, self._compute.mark() if old.exposed else old.used)]
        self.leases.pop(store.index, None)
        for index in [index for index, lease in self.leases.items() if lease in hit]:
            del self.leases[index]
            self.evictions += 1
        self._earlier = [old for old in self._earlier if old not in hit]
        for old in hit:
            for rest in (range(old.span.start, span.start), range(span.stop, old.span.stop)):
                if rest:
                    self._earlier.append(Lease(old.tensor, rest, old.filled, old.used, exposed=old.exposed))
        lease = self.leases[store.index] = Lease(self._memory[span.start : span.stop].view(store.dtype), span)
        self._earlier.append(lease)
        return lease, after

    def find_room(self, store: Store, avoid: set[int]) -> int:
        """An offset for a fetch outside the schedule: it spares the chunks in `avoid`, and then the newest."""
        size = store.chunk.size_bytes
        starts = {0} | {round_up(lease.span.stop, ALIGN_BYTES) for lease in self.leases.values()}

        def harm(start: int) -> tuple[int, int]:
            hit = [
                (index in avoid, age)
                for age, (index, lease) in enumerate(self.leases.items(), 1)
                if lease.span.start < start + size and start < lease.span.stop
            ]
            return sum(spared for spared, _ in hit), max((age for _, age in hit), default=0)

        return min(sorted(start for start in starts if start + size <= len(self._memory)), key=harm)
