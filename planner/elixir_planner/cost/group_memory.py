"""The memory that a group of micro-batches takes beyond one of them.

A turn is what one micro-batch runs before the next takes over: a block, or the stretch between two blocks. While one
has its turn, each of the others waits at the start or at the end of the same turn, and holds what is alive there.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from elixir_planner.modeling.weights import Weight
from elixir_planner.tiling.weight_copies import padded_shape
from elixir_planner.tracing.ir import Trace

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
        self._own_storages = trace.storages
        keys = [(owners[trace.ops[tick].call], tick >= turn) for tick in starts]
        self._starts = [tick for at, tick in enumerate(starts) if at == 0 or keys[at] != keys[at - 1]]
        self._turn_of_interval = [self._turn_at(tick) for tick in starts]
        self._deposits = {index: tick for tick, op in enumerate(trace.ops) for index in op.grads}
        self._partial_sums = self._find_partial_sums()
        self._first_gradients = dict(self._deposits)  # The tick at which each weight first has one.
        for number, index in self._partial_sums.items():
            self._first_gradients[index] = min(self._first_gradients[index], storages[number].born)
        self._copies = self._find_weight_copies()
        self._shared = self._copies | self._partial_sums.keys()

    def _turn_at(self, tick: int) -> int:
        return bisect.bisect_right(self._starts, tick) - 1

    def _find_weight_copies(self) -> set[int]:
        """The storages in which a tiled head keeps its weights."""
        trace, heads = self.trace, {each.name for each in self.trace.tiled if each.kind == "head"}
        ops = [(tick, op) for tick, op in enumerate(trace.ops) if trace.calls[op.call].name in heads]
        copying = {tick for tick, op in ops if op.name == "_to_copy" and op.uses}
        copying |= {tick for tick, op in ops if op.name == "constant_pad_nd" and tick - 1 in copying}
        return {number for number, storage in enumerate(trace.storages) if storage.born in copying}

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
            shapes = shape, shape[::-1], padded_shape(shape), padded_shape(shape[::-1])
            for number, storage in waiting:
                is_alike = storage.shape in shapes and number not in found
                if is_alike and self._turn_at(storage.born) >= free_from:
                    found[number], free_from = index, self._turn_at(storage.died - 1)
        return found

    def held_bytes(self, spans: list[Span]) -> np.ndarray:
        """The most that the others hold of these spans: all at the start of a turn, or all at its end."""
        at_starts = self._held_at_starts(spans)
        return (self._group.size - 1) * np.maximum(at_starts[:-1], at_starts[1:])[self._turn_of_interval]

    def _held_at_starts(self, spans: list[Span]) -> np.ndarray:
        """By one of the others, at the start of each turn and after the last."""
        changes = np.zeros(len(self._starts) + 1, dtype=np.int64)
        for start, stop, size_bytes, what in spans:
            first, last = self._turn_at(start), self._turn_at(stop - 1)
            if first < last and what not in self._shared:
                changes[first + 1] += size_bytes
                changes[last + 1] -= size_bytes
        return np.cumsum(changes)

    def gradient_bytes(self) -> np.ndarray:
        """The sums of the weights' gradients over the group, which last through their turns."""
        changes, weights = np.zeros(len(self._starts) + 1, dtype=np.int64), self.trace.weights
        for index, tick in self._deposits.items():
            first, last = self._turn_at(self._first_gradients[index]), self._turn_at(tick)
            # Between its first turn and its last, the sum is the storage that the trace has, or twice that in fp32.
            whole, beyond = self._sum_bytes(weights[index]), self._sum_bytes(weights[index]) - weights[index].size_bytes
            changes[first] += beyond
            changes[last + 1] -= beyond
            for turn in {first, last}:
                changes[turn] += whole - beyond
                changes[turn + 1] -= whole - beyond
        return np.cumsum(changes)[self._turn_of_interval]

    def brief_spans(self, base: list[Span]) -> list[Span]:
        """What only the group has, and only for a part of a turn. The others hold `base` under any modes."""
        return [*self._second_sums(base), *self._lasting_copies()]

    def _second_sums(self, base: list[Span]) -> Iterator[Span]:
        """Autograd does not add in place to a view, as a linear layer's gradient is. So the sum briefly exists twice.

        By then another micro-batch has ended its turn, and what that has freed makes up for some of it. Sums in fp32
        are the runtime's own.
        """
        trace, freed = self.trace, -np.diff(self._held_at_starts(base)).clip(max=0)
        without_views = self._weights_without_views()
        for index, tick in self._first_gradients.items():
            weight = trace.weights[index]
            if index not in without_views and self._sum_bytes(weight) == weight.size_bytes:
                size_bytes = max(weight.size_bytes - int(freed[self._turn_at(tick)]), 0)
                yield Span(tick, tick + 1, size_bytes, "a second sum of a gradient")

    def _weights_without_views(self) -> set[int]:
        """Those whose first gradient is known to be no view: from a lookup, or a tiled head that does not transpose."""
        trace = self.trace
        last_uses = {index: tick for tick, op in enumerate(trace.ops[: trace.backward_start]) for index in op.uses}
        copied = {trace.storages[number].born: trace.storages[number].shape for number in self._copies}
        return {
            index
            for index, tick in last_uses.items()
            if trace.ops[tick].name == "embedding" or copied.get(tick) == trace.weights[index].shape
        }

    def _lasting_copies(self) -> Iterator[Span]:
        """A micro-batch that is done with a head's copy of its weight leaves it to those that follow."""
        stops = [*self._starts[1:], len(self.trace.ops)]
        for number in self._copies:
            storage = self._own_storages[number]
            done = max([storage.died, *(save.released for save in self.trace.saves if save.storage == number)])
            if self.trace.backward_start < done < stops[-1]:
                yield Span(done, stops[self._turn_at(done - 1)], storage.size_bytes, number)

    def _sum_bytes(self, weight: Weight) -> int:
        return max(weight.size_bytes, 4 * weight.numel if self._group.fp32_gradients else 0)
