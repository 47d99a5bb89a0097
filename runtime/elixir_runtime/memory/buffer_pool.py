"""Device memory that is allocated once, and that chunks take turns in.

The engine has one pool for full weights and one for full gradients. The plan gives each chunk's offset, so a step
allocates nothing and cannot fragment. Only a chunk whose place is under a loan (see `engine.loans`) gets memory of its
own.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from elixir_planner.plan.placement import ALIGN_BYTES
from elixir_planner.utils.units import round_up

from .allocator import Allocator
from .flat_param import FlatParam
from .streams import Event, Stream


@dataclass(eq=False)
class Allocation:
    """One stay of a full chunk on the device.

    Note [Buffer pool hazards]: streams run in parallel, so two events guard the memory. The compute stream must wait
    for `filled` before it touches the tensor. Whoever takes the memory next must wait for both `filled` and `used`.
    An allocation stays valid after the schedule has released it, until another one overwrites it.
    """

    tensor: torch.Tensor
    span: range = range(0)
    filled: Event = None
    used: Event = None
    awaited: bool = False
    exposed: bool = False  # Its address was handed out, so there may be uses that `used` does not cover.
    is_overflow: bool = False  # It has memory of its own, outside the pool.
    loans: "weakref.WeakSet[torch.UntypedStorage]" = field(default_factory=weakref.WeakSet)
    recall: Callable[["Allocation"], None] | None = None

    def lend(self, start_byte: int, stop_byte: int, recall: Callable[["Allocation"], None]) -> torch.UntypedStorage:
        """A storage of its own over these bytes. While it lives, nothing overwrites them with another chunk.

        When the pool wants the memory, it first calls `recall`, which must drop the loans that are not in use.
        """
        base = int(self.tensor.storage_offset()) * self.tensor.element_size()
        loan: torch.UntypedStorage = self.tensor.untyped_storage()[base + start_byte : base + stop_byte]
        self.exposed, self.recall = True, recall
        self.loans.add(loan)
        return loan

    def ready(self, compute: Stream) -> torch.Tensor:
        """The tensor, once `compute` has been told to wait for its contents."""
        if not self.awaited:
            compute.wait([self.filled])
            self.awaited = True
        return self.tensor


class BufferPool:
    def __init__(self, compute: Stream) -> None:
        self._memory, self._compute = torch.empty(0, dtype=torch.uint8, device=compute.device), compute
        self.allocations: dict[int, Allocation] = {}  # By chunk, least recently taken first.
        self._earlier: list[Allocation] = []  # Every allocation of which some byte has not been taken over.
        self.evictions = self.overflows = 0

    def allocate(self, memory: Allocator, size_bytes: int) -> None:
        self._memory = memory.zeros("device", size_bytes, torch.uint8)

    def close(self) -> None:
        self._memory, self.allocations, self._earlier = self._memory.new_empty(0), {}, []

    def take(self, flat_param: FlatParam, offset_bytes: int, dtype: torch.dtype) -> tuple[Allocation, list[Event]]:
        """Evict whatever lies at the offset. Returns the new allocation, and the events to wait for before writing
        it.
        """
        span = range(offset_bytes, offset_bytes + flat_param.chunk.numel * dtype.itemsize)
        hit = [old for old in self._earlier if old.span.start < span.stop and span.start < old.span.stop]
        for old in hit:
            if old.recall is not None:
                old.recall(old)
        for old in [old for old in hit if old.is_overflow]:
            self._compute.wait([old.filled])  # Its memory goes back to the compute stream.
            self._earlier.remove(old)
        if any(old.loans and not old.is_overflow for old in hit):
            return self._overflow(flat_param, dtype, span, hit)
        after = [
            done for old in hit for done in (old.filled, self._compute.record_event() if old.exposed else old.used)
        ]
        self.allocations.pop(flat_param.index, None)
        for index in [index for index, allocation in self.allocations.items() if allocation in hit]:
            del self.allocations[index]
            self.evictions += 1
        self._earlier = [old for old in self._earlier if old not in hit]
        for old in (old for old in hit if not old.is_overflow):
            for rest in (range(old.span.start, span.start), range(span.stop, old.span.stop)):
                if rest:
                    self._earlier.append(Allocation(old.tensor, rest, old.filled, old.used, exposed=old.exposed))
        allocation = self.allocations[flat_param.index] = Allocation(
            self._memory[span.start : span.stop].view(dtype), span
        )
        self._earlier.append(allocation)
        return allocation, after

    def _overflow(
        self, flat_param: FlatParam, dtype: torch.dtype, span: range, hit: list[Allocation]
    ) -> tuple[Allocation, list[Event]]:
        """New memory, in place of a span that is under a loan. It counts as lying there, and so is evicted as usual."""
        self.overflows += 1
        self.allocations = {index: old for index, old in self.allocations.items() if old not in hit}
        tensor = torch.empty(flat_param.chunk.numel, dtype=dtype, device=self._memory.device)
        allocation = self.allocations[flat_param.index] = Allocation(tensor, span, is_overflow=True)
        self._earlier.append(allocation)
        return allocation, [self._compute.record_event()]

    def find_room(self, flat_param: FlatParam, avoid: set[int]) -> int:
        """An offset for a fetch outside the schedule.

        It evicts as few as it can of the chunks in `avoid`, and after that spares those that were fetched last.
        """
        size = flat_param.chunk.size_bytes
        starts = {0} | {round_up(allocation.span.stop, ALIGN_BYTES) for allocation in self.allocations.values()}

        def harm(start: int) -> tuple[int, int]:
            hit = [
                (index in avoid, age)
                for age, (index, allocation) in enumerate(self.allocations.items(), 1)
                if allocation.span.start < start + size and start < allocation.span.stop
            ]
            return sum(spared for spared, _ in hit), max((age for _, age in hit), default=0)

        return min(sorted(start for start in starts if start + size <= len(self._memory)), key=harm)
