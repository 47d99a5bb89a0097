"""Offers each update on the CPU with its moments deferred, which takes the same memory.

The second sweep adds traffic, so it pays only for as many chunks as backward leaves time for. Memory is settled without
these options, and they come last in a chunk's list, so an assignment of the narrower space holds in the wider one.
"""

from dataclasses import replace

from elixir_planner.plan.placement import Placement
from elixir_planner.plan.schema import Chunk

from .space import Assignment, SearchSpace

_KERNEL_DTYPES = ("bfloat16", "float32")  # Those for which the CPU has a kernel of its own.
_MAX_TRIALS = 64


def with_deferral(space: SearchSpace) -> SearchSpace:
    def deferred(chunk: Chunk, placement: Placement) -> list[Placement]:
        is_possible = placement.can_defer_moments and chunk.dtype in _KERNEL_DTYPES
        return [replace(placement, defers_moments=True)] if is_possible else []

    def placements(chunk: Chunk) -> list[Placement]:
        plain = space.placements(chunk)
        return [*plain, *(each for placement in plain for each in deferred(chunk, placement))]

    return SearchSpace(space.workload, space.chunks, space.depth, placements)


def defer_greedily(space: SearchSpace, assignment: Assignment) -> Assignment:
    """`space` has the deferring options. The first layers' gradients come last, so those chunks have the most time."""
    changes = []
    for index, (options, number) in enumerate(zip(space.options, assignment.options, strict=True)):
        chosen = options[number].chunk.placement
        twins = (n for n, each in enumerate(options) if replace(each.chunk.placement, defers_moments=False) == chosen)
        changes += [(index, twin) for twin in twins if twin != number]
    seconds, stride = space.seconds(assignment), max(-(-len(changes) // _MAX_TRIALS), 1)
    for start in range(0, len(changes), stride):
        numbers = dict(enumerate(assignment.options)) | dict(changes[start : start + stride])
        trial = replace(assignment, options=tuple(numbers.values()))
        if (trial_seconds := space.seconds(trial)) < seconds:
            assignment, seconds = trial, trial_seconds
    return assignment
