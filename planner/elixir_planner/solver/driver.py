"""Tries chunk sizes and prefetch depths, lets the solvers propose for each, and keeps the simulator's favourite."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from elixir_planner.errors import InfeasibleError
from elixir_planner.plan import Plan
from elixir_planner.plan.placement import Placement
from elixir_planner.plan.schema import Baseline, Chunk
from elixir_planner.utils.units import MIB, format_bytes

from .budget import Budget, missing_units
from .candidates import candidates
from .chunking import cut_chunks
from .greedy import solve_greedy
from .ilp import FastestProgram, is_small, solve_smallest
from .space import Assignment, Options, SearchSpace
from .workload import TracedWorkload

_CHUNK_COUNTS = (8, 32, 128)
_RESIDENT_CHUNK_BYTES = 256 * MIB
_DEPTHS = (1, 2, 0)
_MAX_LARGE_PROGRAMS = 2  # Each takes seconds, and the later ones rarely win.
_UNLIMITED = 2**62
_CLASSICS = {
    "DDP": Placement(0),
    "ZeRO-2": Placement(2),
    "ZeRO-3": Placement(3),
    "full offload": Placement(3, "host", "host", "host", "host"),
}


class Proposal(NamedTuple):
    seconds: float
    problem: SearchSpace
    choice: Assignment


def layouts(job: TracedWorkload) -> Iterator[list[Chunk]]:
    seen: list[list[Chunk]] = []
    for count in _CHUNK_COUNTS:
        chunks = cut_chunks(job.trace.weights, job.segments, job.cluster.nproc, job.weight_bytes // count)
        if chunks not in seen:
            seen.append(chunks)
            yield chunks


def pinned(placement: Placement) -> Options:
    """Every chunk placed alike. A frozen chunk has only its weights to place."""
    return lambda chunk: [placement if chunk.trainable else Placement(placement.zero, placement.weights)]


def _propose(problem: SearchSpace, choice: Assignment | None) -> list[Proposal]:
    return [Proposal(problem.seconds(choice), problem, choice)] if choice else []


def _fastest(proposals: list[Proposal]) -> Proposal:
    return min(proposals, key=lambda proposal: proposal.seconds)


def _smallest(problems: list[SearchSpace], host_bytes: int) -> Proposal | None:
    """Prefetching only ever adds memory, so the least is found without it."""
    least = min(problem.depth for problem in problems)
    found = [p for each in problems if each.depth == least for p in _propose(each, solve_smallest(each, host_bytes))]
    return min(found, key=lambda p: p.problem.memory(p.choice).needed_bytes, default=None)


def _improve(problems: list[SearchSpace], budget: Budget, best: Proposal, time_limit: float) -> Proposal:
    """Solve the ILPs in the order of their bounds, while one could still win."""
    deadline = time.monotonic() + time_limit
    programs = []
    for problem in problems:
        if time.monotonic() < deadline:
            program = FastestProgram(problem, budget)
            programs.append((program.bound_seconds(deadline - time.monotonic()), program))
    large = 0
    for bound, program in sorted(programs, key=lambda entry: float(f"{entry[0]:.6g}")):
        large += not program.is_exact
        if large > _MAX_LARGE_PROGRAMS and not program.is_exact:
            continue
        if bound < best.seconds * (1 - program.gap - 1e-9) and time.monotonic() < deadline:
            choice = program.solve(deadline - time.monotonic(), best.seconds * (1 - program.gap))
            best = _fastest([best, *_propose(program.problem, choice)])
    return best


def best_plan(job: TracedWorkload, budget: Budget, zero: int | None, use_ilp: bool, time_limit: float) -> Plan:
    nproc = job.cluster.nproc

    def options(chunk: Chunk) -> list[Placement]:
        return candidates(chunk.trainable, nproc, zero)

    problems = [SearchSpace(job, chunks, depth, options) for chunks in layouts(job) for depth in _DEPTHS]
    if nproc == 1 and job.weight_bytes // _CHUNK_COUNTS[0] < _RESIDENT_CHUNK_BYTES:
        # Where nothing moves, chunks only cost launches, so a small model may want fewer still.
        problems.append(
            SearchSpace(job, cut_chunks(job.trace.weights, job.segments, 1, _RESIDENT_CHUNK_BYTES), 1, options)
        )
    best = fit(problems, budget, zero)
    if nproc == 1 and not any(best.choice.options) and set(best.choice.modes.values()) <= {"keep"}:
        # All that is left to gain is a part of the device's update, which is not worth a large program's seconds.
        problems = list(filter(is_small, problems))
    if use_ilp:
        best = _improve(problems, budget, best, time_limit)
    return replace(best.problem.plan(best.choice, budget), baselines=_baselines(job, budget))


def fit(problems: list[SearchSpace], budget: Budget, zero: int | None) -> Proposal:
    """The greedy search's best, or else the smallest plan there is, or else the reason that there is none."""
    proposals = [proposal for problem in problems for proposal in _propose(problem, solve_greedy(problem, budget))]
    if proposals:
        return _fastest(proposals)
    smallest = _smallest(problems, budget.host_bytes)
    if smallest is None or not smallest.problem.memory(smallest.choice).fits(budget):
        raise _infeasible(problems, budget, smallest, zero)
    return smallest


def _infeasible(
    problems: list[SearchSpace], budget: Budget, within: Proposal | None, zero: int | None
) -> InfeasibleError:
    free = _smallest(problems, _UNLIMITED)
    assert free is not None, "without a host limit every choice is allowed"
    problem, choice = (within or free)[1:]
    job, least, least_free = problem.job, problem.memory(choice), free.problem.memory(free.choice)
    activations = max(job.activations.curve(choice.modes))
    if within is None:
        lines = [f"no plan fits: it needs {format_bytes(least.host_bytes)} of host memory, and the budget is "
                 f"{format_bytes(budget.host_bytes)}."]  # fmt: skip
    else:
        lines = [
            f"no plan fits: the smallest needs {format_bytes(least.needed_bytes)} ({least.needed_bytes:,} bytes) per "
            f"device, {format_bytes(least.needed_bytes - budget.device_bytes)} more than the budget of "
            f"{format_bytes(budget.device_bytes)}."
        ]
    lines.append("What would help:")
    lines += [f"- a unit: {hint}" for hint in missing_units(budget)]
    if budget.capacity_bytes is not None and least.needed_bytes > budget.capacity_bytes:
        lines.append(
            f"- a larger card: {job.cluster.hardware.name} has {format_bytes(budget.capacity_bytes)} beside the CUDA "
            "context, whatever device_memory says"
        )
    elif within is not None:
        lines.append(f"- device_memory of at least {least.needed_bytes:,} bytes")
    if within is None or least_free.needed_bytes < least.needed_bytes:
        lines.append(
            f"- more host_memory: with {format_bytes(least_free.host_bytes)}, "
            f"{format_bytes(least_free.needed_bytes)} per device is enough"
        )
    if activations * 4 > least.needed_bytes:
        lines.append(f"- a smaller batch, with accumulation: activations take {format_bytes(activations)}")
    if job.precision is None and any(weight.dtype.itemsize > 2 for weight in job.trace.weights):
        lines.append('- precision="bf16", which halves weights and activations')
    if "recompute" not in job.modes:
        lines.append("- allowing recomputation")
    if zero is not None and zero < 3:
        lines.append(f"- dropping zero={zero}, which keeps whole weights on every device")
    return InfeasibleError("\n".join(lines), least.needed_bytes)


def _baselines(job: TracedWorkload, budget: Budget) -> tuple[Baseline, ...]:
    """The classic placements, each with recomputation added as far as it needs."""
    chunks = list(layouts(job))[-1]
    baselines = []
    for name, placement in _CLASSICS.items():
        problem = SearchSpace(job, chunks, 1, pinned(placement))
        choice = solve_greedy(problem, budget)
        modes = {block: "recompute" if "recompute" in modes else "keep" for block, modes in problem.modes.items()}
        shown = choice or Assignment((0,) * len(chunks), modes)  # type: ignore[arg-type]
        memory = problem.memory(shown)
        baselines.append(
            Baseline(name, memory.fits(budget), memory.needed_bytes, memory.host_bytes, problem.seconds(shown))
        )
    return tuple(baselines)
