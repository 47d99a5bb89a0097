"""Chooses, among the possible boundaries, those that balance the pipeline's stages.

A partition is such a choice, together with the units, weights and incoming tensors of each stage.
"""

import bisect
import itertools
import math
from dataclasses import dataclass, field

import numpy as np
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.pp.p2p_buffer import BufferLayout
from elixir_planner.parallel.pp.stage import OutputSpecs, call_key
from elixir_planner.plan.hardware import Hardware
from elixir_planner.plan.mesh import Boundary, Unit
from elixir_planner.tracing.blocks import find_blocks
from elixir_planner.tracing.op_cost import seconds_of

from .dataflow import Dataflow, UnitCall
from .pp_boundaries import Units

_UNITS_PER_STAGE = 4  # A mere container of submodules is opened if it is more than such a part of a stage.
_STATE_BYTES = 16  # For each trained element: its weight, its gradient and Adam's moments.
_NORM = 8  # Minimising the sum of this power minimises the largest stage, and evens out the others.


@dataclass(frozen=True)
class Partition:
    units: tuple[Unit, ...]
    boundaries: tuple[Boundary, ...]
    weights: tuple[frozenset[str], ...]  # Those of each stage.
    buffer_layouts: tuple[BufferLayout, ...] = field(compare=False)  # What each stage receives.
    output_specs: OutputSpecs = field(compare=False)


class Partitioner:
    def __init__(self, model: nn.Module, flow: Dataflow, hardware: Hardware) -> None:
        if flow.model_calls != 1:
            raise ElixirError(
                f"a pipeline runs one call of the model for each micro-batch, and this step makes {flow.model_calls}. "
                "Wrap them in one module whose forward makes them all, or search without pipeline="
            )
        self._model, self._flow, self._hardware = model, flow, hardware
        events, weights = flow.events, flow.trace.weights
        state = [w.size_bytes // w.dtype.itemsize * _STATE_BYTES if w.trainable else w.size_bytes for w in weights]
        self._seconds = np.cumsum([0, *(sum(seconds_of(op, hardware) for op in event.ops) for event in events)])
        self._state_bytes = np.cumsum([0, *(sum(state[i] for op in e.ops for i in op.uses) for e in events)])
        # Element-wise results are freed at once about as often as they are saved.
        made = (0.0 if e.ops[0].kind == "view" else sum(node.size_bytes for node in e.made) / 2 for e in events)
        self._activation_bytes = np.cumsum([0, *made])

    def _units(self, stages: int) -> Units:
        """The blocks, or what is inside them if they leave too few boundaries."""
        flow, inner = self._flow, dict[UnitCall | None, float]()
        for unit_call in flow.unit_calls:
            inner[unit_call.parent] = inner.get(unit_call.parent, 0.0) + self._spent(unit_call)
        opened = {call.name for call, block in zip(flow.trace.calls, find_blocks(flow.trace), strict=True) if not block}
        large = self._seconds[-1] / (_UNITS_PER_STAGE * stages)
        for unit_call in flow.unit_calls:
            is_container = unit_call in inner and math.isclose(inner[unit_call], self._spent(unit_call))
            if not unit_call.is_plain or (is_container and self._spent(unit_call) > large):
                opened.add(unit_call.name)
        while True:
            units = Units(flow, opened)
            closed = {unit_call.name for unit_call, _ in units.calls if unit_call in inner}
            if self._most_stages(units) >= stages:
                return units
            if not closed:
                most = self._most_stages(units)
                cause = units.obstacle or "each stage needs a submodule with weights"
                advice = f"Give pipeline={most}, or use" if most > 1 else "Use"
                raise ElixirError(
                    f"the model cannot be cut into {stages} pipeline stages, only into {most}: {cause}. "
                    f"{advice} tensor= or ZeRO instead"
                )
            opened = opened | closed

    def _spent(self, unit_call: UnitCall) -> float:
        return float(self._seconds[unit_call.stop] - self._seconds[unit_call.start])

    def _most_stages(self, units: Units) -> int:
        return max(len(set(self._state_bytes[[0, *units.boundaries, -1]])) - 1, 1)

    def partitions(self, in_flight: list[int], weight_fraction: float) -> list[Partition]:
        """The partition that evens out time, then the one that weighs memory as much as time, if that is another.

        `in_flight` has the number of micro-batches whose activations each stage holds at once. A rank holds
        `weight_fraction` of its stage's weights and state.
        """
        units = self._units(len(in_flight))
        times = np.array([0, *sorted(units.boundaries), len(self._flow.events)])

        def between(totals: np.ndarray) -> np.ndarray:
            return totals[times][None, :] - totals[times][:, None]  # type: ignore[no-any-return]

        sent = np.array([0, *(units.boundaries[time].size_bytes for time in times[1:-1]), 0])
        # Backward takes about twice as long as forward, and sends as much.
        seconds = 3 * between(self._seconds) + (sent[None, :] + sent[:, None]) / self._hardware.link_bandwidth
        state, activations = between(self._state_bytes), between(self._activation_bytes)
        total_bytes = weight_fraction * state[0, -1] + np.mean(in_flight) * activations[0, -1]
        found = []
        for memory_weight in (0.0, 1.0):
            costs = []
            for count in in_flight:
                memory = (weight_fraction * state + count * activations) / total_bytes
                cost = (seconds / max(seconds[0, -1], 1e-30) + memory_weight * memory) ** _NORM
                costs.append(np.where(state > 0, cost, np.inf))
            found.append(self._partition(units, [int(times[index]) for index in _cheapest_path(costs)]))
        return list(dict.fromkeys(found))

    def _partition(self, units: Units, starts: list[int]) -> Partition:
        flow, first_names = self._flow, {id(p): name for name, p in self._model.named_parameters()}
        held: list[set[str]] = [set() for _ in range(len(starts) + 1)]
        for time, event in enumerate(flow.events):
            held[bisect.bisect_right(starts, time)].update(flow.trace.weights[index].name for index in event.weights)
        stages = {}
        for unit_call, _ in units.calls:
            stages[unit_call.name] = stage = bisect.bisect_right(starts, unit_call.start)
            held[stage].update(first_names[id(p)] for p in self._model.get_submodule(unit_call.name).parameters())
        neighbour = held[0]
        for name in first_names.values():  # A weight that the step never met goes with the one before it.
            (neighbour := next((names for names in reversed(held) if name in names), neighbour)).add(name)
        return Partition(
            tuple(itertools.starmap(Unit, stages.items())),
            tuple(units.boundaries[start] for start in starts),
            tuple(map(frozenset, held)),
            ([], *(units.buffer_layouts[start] for start in starts)),
            {call_key(unit_call.name, call): unit_call.output_spec for unit_call, call in units.calls},
        )


def _cheapest_path(costs: list[np.ndarray]) -> list[int]:
    """The inner points of the best way from the first point to the last, where step `s` costs `costs[s][from, to]`."""
    best, choices = costs[0][0], []
    for cost in costs[1:]:
        totals = best[:, None] + cost
        choices.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    path = [len(best) - 1]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return path[:0:-1]
