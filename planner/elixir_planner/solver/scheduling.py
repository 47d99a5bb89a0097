"""Lowers stages to actions: when each chunk is fetched, opened, reduced and released, and where in the caches.

The schedule is laid out as if every chunk went through the caches, so it is valid for every placement, and the
caches need only reach as far as the chunks that really use them.
"""

from collections import defaultdict
from dataclasses import dataclass

from elixir_planner.plan.placement import ALIGN_BYTES
from elixir_planner.plan.schema import Action, Chunk, Pass, Phase, Stage
from elixir_planner.utils.units import round_up

from .op_ranges import Segment


@dataclass
class _Lease:
    """A chunk's stay in a cache, from the stage before which it is issued through the last that needs it."""

    chunk: int
    first: int
    needed: int
    last: int
    offset_bytes: int = 0


def build_schedule(
    passes: list[tuple[Phase, bool, list[Segment]]], chunks: list[Chunk], depth: int
) -> tuple[Pass, ...]:
    """`depth` is how many stages ahead transfers are issued. A pass issues nothing for the next one."""
    weights: list[_Lease] = []
    grads: list[_Lease] = []
    latest: dict[int, _Lease] = {}
    position = 0
    for _, _, stages in passes:
        start, opened = position, dict[int, _Lease]()
        for stage in stages:
            issued = max(position - depth, start)
            for chunk in sorted(stage.uses):
                # Staying put beats leaving only to be fetched straight back.
                if chunk not in latest or position - latest[chunk].last > 2 * depth + 1:
                    latest[chunk] = _Lease(chunk, issued, position, position)
                    weights.append(latest[chunk])
                latest[chunk].last = position
            for chunk in sorted(stage.grads):
                if chunk not in opened:
                    opened[chunk] = _Lease(chunk, issued, position, position)
                    grads.append(opened[chunk])
                opened[chunk].last = position
            position += 1
    before: dict[int, list[tuple[int, Action]]] = defaultdict(list)
    after: dict[int, list[Action]] = defaultdict(list)
    for leases, begin, end in ((weights, "fetch", "release"), (grads, "open", "reduce")):
        _pack(leases, chunks)
        for lease in leases:
            before[lease.first].append((lease.needed, Action(begin, lease.chunk, lease.offset_bytes)))  # type: ignore[arg-type]
            after[lease.last].append(Action(end, lease.chunk))  # type: ignore[arg-type]
    result, position = [], 0
    for phase, loose, stages in passes:
        actions: list[Action] = []
        for index in range(len(stages)):
            actions += [action for _, action in sorted(before[position], key=lambda entry: entry[0])]
            actions += [Action("compute", index), *after[position]]
            position += 1
        listed = tuple(Stage(tuple(sorted(stage.uses)), tuple(sorted(stage.grads))) for stage in stages)
        result.append(Pass(phase, loose, listed, tuple(actions)))
    return tuple(result)


def _pack(leases: list[_Lease], chunks: list[Chunk]) -> None:
    """First fit, smallest first: one huge embedding then sits above the blocks, and costs nothing if it is resident."""
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    sizes = [round_up(chunk.size_bytes, ALIGN_BYTES) for chunk in chunks]
    for lease in sorted(leases, key=lambda lease: (sizes[lease.chunk], lease.first)):
        stay, size = range(lease.first, lease.last + 1), sizes[lease.chunk]
        for start, stop in sorted({span for position in stay for span in taken[position]}):
            if lease.offset_bytes + size <= start:
                break
            lease.offset_bytes = max(lease.offset_bytes, stop)
        for position in stay:
            taken[position].append((lease.offset_bytes, lease.offset_bytes + size))
