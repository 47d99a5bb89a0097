"""The data-parallel search: finds the fastest plan for a workload within a budget.

It builds a search space for each of a few chunk sizes and prefetch depths. The greedy solver proposes an assignment
in each, and the ILP then tries to improve on the best. The simulator's step time decides between proposals.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from elixir_planner.plan import Plan
from elixir_planner.plan.placement import Placement
from elixir_planner.plan.schema import Baseline, Chunk, Mode
from elixir_planner.utils.log import log_time, logger
from elixir_planner.utils.units import MIB

from .budget import UNLIMITED, Budget
from .candidates import candidates_for
from .chunking import cut_chunks
from .deferral import defer_greedily, with_deferral
from .greedy import solve_greedy, speed_up
from .ilp import FastestProgram, is_small, solve_least_host, solve_smallest
from .refusal import refusal
from .space import Assignment, MemoryUse, Options, SearchSpace
from .workload import TracedWorkload

_CHUNK_COUNTS = (8, 32, 128)
_RESIDENT_CHUNK_BYTES = 256 * MIB
_DEPTHS = (1, 2, 0)
_MAX_LARGE_PROGRAMS = 2  # Each takes seconds, and the later ones rarely win.
_CLASSICS = {
    "DDP": Placement(0),
    "ZeRO-2": Placement(2),
    "ZeRO-3": Placement(3),
    "full offload": Placement(3, "host", "host", "host", "host"),
}


class Proposal(NamedTuple):
    seconds: float
    space: SearchSpace
    assignment: Assignment

    @property
    def memory(self) -> MemoryUse:
        return self.space.memory(self.assignment)


def layouts(workload: TracedWorkload) -> Iterator[list[Chunk]]:
    """The ways to cut the weights into chunks that the search tries, from a few large chunks to many small ones."""
    seen: list[list[Chunk]] = []
    for count in _CHUNK_COUNTS:
        chunks = cut_chunks(workload, workload.weight_bytes // count)
        if chunks not in seen:
            seen.append(chunks)
            yield chunks


def fixed_placement(placement: Placement) -> Options:
    """Every chunk placed alike. A frozen chunk has only its weights to place."""
    return lambda chunk: [placement if chunk.trainable else Placement(placement.zero, placement.weights)]


def _propose(space: SearchSpace, assignment: Assignment | None) -> list[Proposal]:
    return [Proposal(space.seconds(assignment), space, assignment)] if assignment else []


def _fastest(proposals: list[Proposal]) -> Proposal:
    return min(proposals, key=lambda proposal: proposal.seconds)


@log_time("finding the smallest plan")
def _smallest(spaces: list[SearchSpace], budget: Budget) -> Proposal | None:
    """Prefetching only ever adds memory, so the least is found without it."""
    least = min(space.depth for space in spaces)
    limits = budget.host_bytes, budget.disk_bytes
    found = [p for each in spaces if each.depth == least for p in _propose(each, solve_smallest(each, *limits))]
    return min(found, key=lambda p: p.memory.needed_bytes, default=None)


@log_time("the ILP")
def _improve(spaces: list[SearchSpace], budget: Budget, best: Proposal, time_limit: float) -> Proposal:
    """Solve the ILPs in the order of their bounds, while one could still win."""
    deadline = time.monotonic() + time_limit
    programs = []
    for space in spaces:
        if time.monotonic() < deadline:
            program = FastestProgram(space, budget)
            bound = program.bound_seconds(deadline - time.monotonic())
            logger.debug("ILP for %s: no step is shorter than %.6g s", space, bound)
            programs.append((bound, program))
    large = 0
    for bound, program in sorted(programs, key=lambda entry: float(f"{entry[0]:.6g}")):
        if not program.is_exact:
            large += 1
            if large > _MAX_LARGE_PROGRAMS:
                continue
        if bound < best.seconds * (1 - program.gap - 1e-9) and time.monotonic() < deadline:
            assignment = program.solve(deadline - time.monotonic(), best.seconds * (1 - program.gap))
            best = _fastest([best, *_propose(program.space, assignment)])
            logger.debug("ILP for %s: solved, and the best step so far takes %.6g s", program.space, best.seconds)
    return best


def _spaces(workload: TracedWorkload, budget: Budget, zero: int | None) -> list[SearchSpace]:
    nproc = workload.cluster.nproc

    def options(chunk: Chunk) -> list[Placement]:
        return candidates_for(chunk, nproc, zero, budget.disk_bytes > 0)

    spaces = [SearchSpace(workload, chunks, depth, options) for chunks in layouts(workload) for depth in _DEPTHS]
    if nproc == 1 and workload.weight_bytes // _CHUNK_COUNTS[0] < _RESIDENT_CHUNK_BYTES:
        # Where nothing moves, chunks only cost launches, so a small model may want fewer still.
        chunks = cut_chunks(workload, _RESIDENT_CHUNK_BYTES)
        spaces.append(SearchSpace(workload, chunks, 1, options))
    return spaces


def greedy_seconds(workload: TracedWorkload, budget: Budget, zero: int | None) -> float:
    """The step of the greedy solver's best plan, or infinity if it finds none."""
    spaces = _spaces(workload, budget, zero)
    proposals = [proposal for space in spaces for proposal in _propose(space, solve_greedy(space, budget))]
    return min((proposal.seconds for proposal in proposals), default=math.inf)


def best_plan(workload: TracedWorkload, budget: Budget, zero: int | None, use_ilp: bool, time_limit: float) -> Plan:
    """`zero` fixes the ZeRO stage, and `time_limit` is for the ILP. Raises `InfeasibleError` if no plan fits."""
    nproc, spaces = workload.cluster.nproc, _spaces(workload, budget, zero)
    best = fit(spaces, budget, zero)
    if nproc == 1 and not any(best.assignment.options) and set(best.assignment.modes.values()) <= {"keep"}:
        # All that is left to gain is a part of the device's update, which is not worth a large program's seconds.
        spaces = list(filter(is_small, spaces))
    elif workload.may_defer_moments:
        spaces, wider = list(map(with_deferral, spaces)) if use_ilp else [], with_deferral(best.space)
        (best,) = _propose(wider, defer_greedily(wider, best.assignment))
    if use_ilp:
        best = _improve(spaces, budget, best, time_limit)
    return replace(best.space.plan(best.assignment, budget), baselines=_baselines(workload, budget))


def fit(spaces: list[SearchSpace], budget: Budget, zero: int | None) -> Proposal:
    """The greedy search's best, or else the smallest plan there is, or else the reason that there is none."""
    with log_time("the greedy solver"):
        proposals = [proposal for space in spaces for proposal in _propose(space, solve_greedy(space, budget))]
    if proposals:
        return _fastest(proposals)
    smallest = _smallest(spaces, budget)
    if smallest is None or not smallest.memory.fits(budget):
        smallest = _last_resort(spaces, budget, smallest, zero)
    return _propose(smallest.space, speed_up(smallest.space, budget, smallest.assignment))[0]


def _last_resort(spaces: list[SearchSpace], budget: Budget, within: Proposal | None, zero: int | None) -> Proposal:
    """The proposal that needs the least host memory. If it does not fit, the error asks for that amount.

    `within` is the smallest proposal that was found to keep to the host budget, if any was.
    """
    free = _smallest(spaces, replace(budget, host_bytes=UNLIMITED))
    assert free is not None, "without a host limit every assignment is allowed"
    host_bytes = None
    if free.memory.needed_bytes <= budget.device_bytes:
        least = _least_host(spaces, budget, free)
        if least.memory.fits(budget):
            return least
        host_bytes = least.memory.host_bytes
    raise refusal(*(within or free)[1:], budget, free.memory, host_bytes, zero)


@log_time("finding the least host memory")
def _least_host(spaces: list[SearchSpace], budget: Budget, fitting: Proposal) -> Proposal:
    """`fitting` keeps to the device's budget. The most chunks, with the least prefetching, pack the device best."""
    space = min(spaces, key=lambda space: (space.depth, -len(space.chunks)))
    return min([fitting, *_propose(space, solve_least_host(space, budget))], key=lambda p: p.memory.host_bytes)


@log_time("simulating the classic placements")
def _baselines(workload: TracedWorkload, budget: Budget) -> tuple[Baseline, ...]:
    """The classic placements, each with recomputation added as far as it needs."""
    chunks = list(layouts(workload))[-1]
    baselines = []
    for name, placement in _CLASSICS.items():
        space = SearchSpace(workload, chunks, 1, fixed_placement(placement))
        assignment = solve_greedy(space, budget)
        modes: dict[str, Mode] = {
            block: "recompute" if "recompute" in offered else "keep" for block, offered in space.modes.items()
        }
        shown = assignment or Assignment((0,) * len(chunks), modes)
        memory = space.memory(shown)
        baselines.append(
            Baseline(name, memory.fits(budget), memory.needed_bytes, memory.host_bytes, space.seconds(shown))
        )
    return tuple(baselines)
