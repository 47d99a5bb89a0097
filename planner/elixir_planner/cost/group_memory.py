"""The memory that a group of micro-batches takes beyond one of them.

A turn is what one micro-batch runs before the next takes over: a block, or the stretch between two blocks. While one
has its turn, each of the others waits at the start or at the end of the same turn, and holds what is alive there.
"""

import bisect
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from elixir_planner.modeling.weights import Weight
from elixir_planner.tiling.weight_copies import padded_shape
from elixir_planner.tracing.ir import Op, Storage, Trace

from .spans import Span


class Group(NamedTuple):
    size: int
    fp32_gradients: bool


class OtherMicroBatches:
    """Its results have one number for each interval of the activation curve. `starts` has their first ticks.

    `trace` is the step of one of the others. `train_step` drops the model's output once it has the loss.
    """

    def __init__(self, trace: Trace, owners: list[str | None], starts: list[int], group: Group) -> None:
        end, turn, self._group = len(trace.ops), trace.backward_start, group
        storages = [replace(s, died=turn) if s.born < turn and s.died >= end else s for s in trace.storages]
        self.trace = replace(trace, storages=storages, last_output_bytes=0)
        keys = [(owners[trace.ops[tick].call], tick >= turn) for tick in starts]
        self._starts = [tick for at, tick in enumerate(starts) if at == 0 or keys[at] != keys[at - 1]]
        self._turn_of_interval = [self._turn_at(tick) for tick in starts]
        self._deposits = {index: self._turn_at(tick) for tick, op in enumerate(trace.ops) for index in op.grads}
        self._partial_sums = self._find_partial_sums()
        self._shared = self._weight_copies() | self._partial_sums.keys()

    def _turn_at(self, tick: int) -> int:
        return bisect.bisect_right(self._starts, tick) - 1

    def _weight_copies(self) -> set[int]:
        """The storages in which a tiled head keeps its weights."""
        trace, heads = self.trace, {each.name for each in self.trace.tiled if each.kind == "head"}
        padded = {padded_shape(shape) for each in trace.weights for shape in (each.shape, each.shape[::-1]) if shape}

        def is_copy(storage: Storage, op: Op) -> bool:
            is_padded = op.name == "constant_pad_nd" and storage.shape in padded
            return (is_padded or (op.name == "_to_copy" and bool(op.uses))) and trace.calls[op.call].name in heads

        made = (entry for entry in enumerate(trace.storages) if entry[1].born < trace.backward_start)
        return {number for number, storage in made if is_copy(storage, trace.ops[storage.born])}

    def _find_partial_sums(self) -> dict[int, int]:
        """The storages in which the gradient of a weight that several turns use waits for the last, and the weights.

        Autograd keeps one such sum for the whole group.
        """
        trace, turn, using = self.trace, self.trace.backward_start, defaultdict[int, set[int]](set)
        for tick, op in enumerate(trace.ops[:turn]):
            for index in op.uses:
                using[index].add(self._turn_at(tick))
        waiting = [
            (number, storage)
            for number, storage in enumerate(trace.storages)
            if storage.born >= turn and self._turn_at(storage.born) < self._turn_at(storage.died - 1)
        ]
        found: dict[int, int] = {}
        for index in (index for index in self._deposits if len(using[index]) > 1):
            shape, free_from = trace.weights[index].shape, 0
            for number, storage in waiting:
                is_alike = storage.shape in (shape, shape[::-1]) and number not in found
                if is_alike and self._turn_at(storage.born) >= free_from:
                    found[number], free_from = index, self._turn_at(storage.died - 1)
        return found

    def held_bytes(self, spans: list[Span]) -> np.ndarray:
        """The most that the others hold of these spans: all at the start of a turn, or all at its end."""
        changes = np.zeros(len(self._starts) + 1, dtype=np.int64)
        for start, stop, size_bytes, what in spans:
            first, last = self._turn_at(start), self._turn_at(stop - 1)
            if first < last and what not in self._shared:
                changes[first + 1] += size_bytes
                changes[last + 1] -= size_bytes
        at_starts = np.cumsum(changes)
        return (self._group.size - 1) * np.maximum(at_starts[:-1], at_starts[1:])[self._turn_of_interval]

    def gradient_bytes(self) -> np.ndarray:
        """The sums of the weights' gradients over the group, which last through their turns."""
        changes, weights = np.zeros(len(self._starts) + 1, dtype=np.int64), self.trace.weights
        firsts = dict(self._deposits)
        for number, index in self._partial_sums.items():
            firsts[index] = min(firsts[index], self._turn_at(self.trace.storages[number].born))
        for index, last in self._deposits.items():
            # Between its first turn and its last, the sum is the storage that the trace has, or twice that in fp32.
            whole, beyond = self._sum_bytes(weights[index]), self._sum_bytes(weights[index]) - weights[index].size_bytes
            changes[firsts[index]] += beyond
            changes[last + 1] -= beyond
            for turn in {firsts[index], last}:
                changes[turn] += whole - beyond
                changes[turn + 1] -= whole - beyond
        return np.cumsum(changes)[self._turn_of_interval]

    def _sum_bytes(self, weight: Weight) -> int:
        return max(weight.size_bytes, 4 * weight.numel if self._group.fp32_gradients else 0)
