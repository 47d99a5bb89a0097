"""What people ask before they train: the largest batch that fits, and step time against budget and device count."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from . import machine
from .budgets import Size, ranks_per_host, resolve_budget
from .cli_options import DEFAULT_TIME_LIMIT
from .errors import ElixirError, InfeasibleError
from .hardware import Hardware
from .job import Budget, Job
from .plan import Plan
from .searching import prepare
from .solve import best_plan
from .structures import tensors_in
from .units import parse_choice


@dataclass(frozen=True)
class Trial:
    """One job under one budget: its plan, or the reason that it has none."""

    hardware: Hardware
    nproc: int
    budget: Budget
    result: Plan | InfeasibleError


class Searcher:
    """`search` taken apart, so that one trace can be solved many times. It takes the same keywords."""

    def __init__(
        self,
        *,
        solver: str = "ilp",
        time_limit: float = DEFAULT_TIME_LIMIT,
        zero: int | None = None,
        recompute: bool | None = None,
        **job_keywords: Any,
    ) -> None:
        self.use_ilp = parse_choice(solver, "solver", {"ilp": True, "greedy": False})
        self.time_limit, self.zero = time_limit, zero
        self.keywords: dict[str, Any] = job_keywords | ({"modes": ("keep", "offload")} if recompute is False else {})

    def solve(self, job: Job, budget: Budget, quickly: bool = False) -> Trial:
        """The solvers agree on what fits, so `quickly` changes only the step time."""
        try:
            plan = best_plan(job, budget, self.zero, self.use_ilp and not quickly, self.time_limit)
        except InfeasibleError as error:
            return Trial(job.cluster.hardware, job.cluster.nproc, budget, error.with_traceback(None))
        return Trial(job.cluster.hardware, job.cluster.nproc, budget, plan)


def sweep(
    model: nn.Module, inp: Any, nprocs: Sequence[int], device_memories: Sequence[Size], searcher: Searcher
) -> Iterator[Trial]:
    """Every device count under every budget, from one trace: a rank's step does not depend on either."""
    keywords: dict[str, Any] = {**searcher.keywords, "nproc": nprocs[0], "device_memory": None}
    traced, _ = prepare(model, inp, **keywords)
    hardware, is_local = traced.cluster.hardware, keywords.get("hardware") is None
    budgets = {  # All are read before the first is solved, so that a slip in the last costs no time.
        nproc: dict.fromkeys(
            resolve_budget(hardware, is_local, nproc, size, keywords.get("host_memory"), []) for size in device_memories
        )
        for nproc in nprocs
    }
    for nproc in budgets:
        cluster = replace(traced.cluster, nproc=nproc, ranks_per_host=ranks_per_host(hardware, nproc))
        job = Job(traced.trace, cluster, traced.optimizer, traced.precision, traced.accumulation, traced.modes)
        for budget in budgets[nproc]:
            yield searcher.solve(job, budget)


@dataclass(frozen=True)
class LargestBatch:
    """`limit` says why a larger batch was not tried, or is None if the next one does not fit."""

    batch: int
    plan: Plan
    limit: str | None


def max_batch(
    load: Callable[[int], tuple[nn.Module, Any]],
    start: int,
    most: int,
    searcher: Searcher,
    on_trial: Callable[[int, Trial], None],
) -> LargestBatch:
    """Double the batch until it fails, then close in. `load(batch)` gives the model and its input."""
    needs: dict[int, int] = {}  # The least device budget of each batch that failed.
    best: tuple[Job, Budget, Plan] | None = None
    fitting, failing, batch, limit = 0, most + 1, min(start, most), None
    while failing - fitting > 1:
        model, inp = load(batch)
        job, budget = prepare(model, inp, **searcher.keywords)
        if best and best[0].trace.input_shapes == job.trace.input_shapes:
            raise ElixirError("the model's input has the same shapes for every batch. Make its function use `batch`")
        on_trial(batch, trial := searcher.solve(job, budget, quickly=True))
        if isinstance(trial.result, Plan):
            fitting, best = batch, (job, budget, trial.result)
        elif batch == 1:
            raise InfeasibleError(f"even for a batch of 1, {trial.result}", trial.result.min_device_bytes)
        else:
            failing, needs[batch] = batch, trial.result.min_device_bytes
        if needs:
            batch = _next_guess(fitting, failing, needs, budget.device_bytes)
        elif 4 * sum(tensor.nbytes for tensor in tensors_in(inp) if not tensor.is_meta) > machine.host_memory()[0]:
            limit = "this machine has too little memory to build a larger sample batch"
            break
        else:
            batch = min(2 * batch, most)
    assert best is not None, "a batch of 1 either fits or raises"
    job, budget, plan = best
    if searcher.use_ilp and isinstance(improved := searcher.solve(job, budget).result, Plan):
        plan = improved
    return LargestBatch(fitting, plan, "no larger one was asked for" if fitting == most else limit)


def _next_guess(fitting: int, failing: int, needs: dict[int, int], budget_bytes: int) -> int:
    """Memory grows almost linearly with the batch, so the two nearest failures point at the answer."""
    guess = (fitting + failing) // 2
    nearest = sorted(needs.items())[:2]
    # Each failure costs a trace, so after a few the line is no longer trusted.
    if len(nearest) == 2 and len(needs) <= 4 and budget_bytes < nearest[0][1] < nearest[1][1]:
        (low, low_bytes), (high, high_bytes) = nearest
        crossing = low + (budget_bytes - low_bytes) * (high - low) // (high_bytes - low_bytes)
        if crossing >= fitting:
            guess = crossing
    return min(max(guess, fitting + 1), failing - 1)
