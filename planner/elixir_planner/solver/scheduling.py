"""Turns segments into actions: when each chunk is fetched, opened, reduced and released, and where in the pools.

There is one buffer pool for full weights and one for full gradients. The schedule is laid out as if every chunk went
through them, so it is valid for every placement. A pool then needs to reach only as far as the chunks that really use
it.
"""

from collections import defaultdict
from dataclasses import dataclass

from elixir_planner.plan.placement import ALIGN_BYTES
from elixir_planner.plan.schema import Action, ActionKind, Chunk, Pass, Phase, Segment
from elixir_planner.utils.units import round_up

from .op_ranges import OpRange


@dataclass
class _Allocation:
    """A chunk's place in a pool. It is requested before segment `first`, and used from `needed` through `last`."""

    chunk: int
    first: int
    needed: int
    last: int
    offset_bytes: int = 0


def build_schedule(
    passes: list[tuple[Phase, bool, list[OpRange]]], chunks: list[Chunk], depth: int
) -> tuple[Pass, ...]:
    """`depth` is how many segments ahead transfers are issued. A pass issues nothing for the next one."""
    weights: list[_Allocation] = []
    grads: list[_Allocation] = []
    latest: dict[int, _Allocation] = {}
    position = 0
    for _, _, segments in passes:
        start, opened = position, dict[int, _Allocation]()
        for segment in segments:
            issued = max(position - depth, start)
            for chunk in sorted(segment.uses):
                # Staying put beats leaving only to be fetched straight back.
                if chunk not in latest or position - latest[chunk].last > 2 * depth + 1:
                    latest[chunk] = _Allocation(chunk, issued, position, position)
                    weights.append(latest[chunk])
                latest[chunk].last = position
            for chunk in sorted(segment.grads):
                if chunk not in opened:
                    opened[chunk] = _Allocation(chunk, issued, position, position)
                    grads.append(opened[chunk])
                opened[chunk].last = position
            position += 1
    before: dict[int, list[tuple[int, Action]]] = defaultdict(list)
    after: dict[int, list[Action]] = defaultdict(list)
    pools: list[tuple[list[_Allocation], list[int], ActionKind, ActionKind]] = [
        (weights, [chunk.size_bytes for chunk in chunks], "fetch", "release"),
        (grads, [chunk.grad_bytes for chunk in chunks], "open", "reduce"),
    ]
    for allocations, chunk_bytes, begin, end in pools:
        _pack(allocations, chunk_bytes)
        for allocation in allocations:
            action = Action(begin, allocation.chunk, allocation.offset_bytes)
            before[allocation.first].append((allocation.needed, action))
            after[allocation.last].append(Action(end, allocation.chunk))
    result, position = [], 0
    for phase, loose, segments in passes:
        actions: list[Action] = []
        for index in range(len(segments)):
            actions += [action for _, action in sorted(before[position], key=lambda entry: entry[0])]
            actions += [Action("compute", index), *after[position]]
            position += 1
        listed = tuple(
            Segment(tuple(sorted(each.uses)), tuple(sorted(each.grads)), first_block=each.block or "")
            for each in segments
        )
        result.append(Pass(phase, loose, listed, tuple(actions)))
    return tuple(result)


def _pack(allocations: list[_Allocation], chunk_bytes: list[int]) -> None:
    """First fit, smallest first: one huge embedding then sits above the blocks, and costs nothing if it is resident."""
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    sizes = [round_up(size_bytes, ALIGN_BYTES) for size_bytes in chunk_bytes]
    for allocation in sorted(allocations, key=lambda allocation: (sizes[allocation.chunk], allocation.first)):
        stay, size = range(allocation.first, allocation.last + 1), sizes[allocation.chunk]
        for start, stop in sorted({span for position in stay for span in taken[position]}):
            if allocation.offset_bytes + size <= start:
                break
            allocation.offset_bytes = max(allocation.offset_bytes, stop)
        for position in stay:
            taken[position].append((allocation.offset_bytes, allocation.offset_bytes + size))
