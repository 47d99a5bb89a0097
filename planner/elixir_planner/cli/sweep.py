"""What people ask before they train: the largest batch that fits, and step time against budget and device count."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from elixir_planner.api import read_config
from elixir_planner.autoparallel.driver import MeshSearch
from elixir_planner.errors import ElixirError, InfeasibleError
from elixir_planner.plan import Plan
from elixir_planner.plan.hardware import Hardware
from elixir_planner.solver.budget import Budget, Size
from elixir_planner.utils import system
from elixir_planner.utils.pytree import tensors_in


@dataclass(frozen=True)
class Trial:
    """One workload under one budget: its plan, or the reason that it has none."""

    hardware: Hardware
    nproc: int
    budget: Budget
    result: Plan | InfeasibleError


def _try(search: MeshSearch, nproc: int, budget: Budget, quickly: bool = False) -> Trial:
    """The solvers agree on what fits, so `quickly` changes only the step time."""
    config = search.config
    try:
        return Trial(config.hardware, nproc, budget, search.best_plan(nproc, budget, config.use_ilp and not quickly))
    except InfeasibleError as error:
        return Trial(config.hardware, nproc, budget, error.with_traceback(None))


def sweep(
    model: nn.Module, inp: Any, nprocs: Sequence[int], device_memories: Sequence[Size], options: dict[str, Any]
) -> Iterator[Trial]:
    """Every device count under every budget, from the same traces: a rank's step does not depend on either."""
    search = MeshSearch(config := read_config(model, inp, nprocs[0], **options))
    # All are read before the first is solved, so that a slip in the last costs no time.
    budgets = {nproc: dict.fromkeys(config.budget_for(nproc, size) for size in device_memories) for nproc in nprocs}
    for nproc in budgets:
        config.mesh.grids(nproc, 1)
    for nproc in budgets:
        for budget in budgets[nproc]:
            yield _try(search, nproc, budget)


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
    options: dict[str, Any],
    on_trial: Callable[[int, Trial], None],
) -> LargestBatch:
    """Double the batch until it fails, then close in. `load(batch)` gives the model and its input."""
    unit = options.get("microbatches", 1)  # All counts below are in these, so that every batch divides.
    start, most = -(-start // unit), max(most // unit, 1)
    needs: dict[int, int] = {}  # The least device budget of each batch that failed.
    best: tuple[MeshSearch, Plan] | None = None
    fitting, failing, batch, limit = 0, most + 1, min(start, most), None
    while failing - fitting > 1:
        model, inp = load(batch * unit)
        search = MeshSearch(config := read_config(model, inp, **options))
        if best and best[0].config.input_shapes == config.input_shapes:
            raise ElixirError("the model's input has the same shapes for every batch. Make its function use `batch`")
        on_trial(batch * unit, trial := _try(search, config.nproc, config.budget, quickly=True))
        if isinstance(trial.result, Plan):
            fitting, best = batch, (search, trial.result)
        elif batch == 1:
            trial.result.args = (f"even for a batch of {unit}, {trial.result}",)
            raise trial.result
        else:
            failing, needs[batch] = batch, trial.result.min_device_bytes
        if needs:
            batch = _next_guess(fitting, failing, needs, config.budget.device_bytes)
        elif 4 * sum(tensor.nbytes for tensor in tensors_in(inp) if not tensor.is_meta) > system.host_memory()[0]:
            limit = "this machine has too little memory to build a larger sample batch"
            break
        else:
            batch = min(2 * batch, most)
    assert best is not None, "a batch of 1 either fits or raises"
    search, plan = best
    if search.config.use_ilp:
        plan = search.best_plan(plan.nproc, search.config.budget, True)
    return LargestBatch(fitting * unit, plan, "no larger one was asked for" if fitting == most else limit)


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
