"""`search_together`: one budget for a model that is trained and for the frozen models that its step runs.

Each model gets a plan of its own. The trained model's trace has the activations of all, so a frozen model takes only
its weights and its buffer pool out of the budget. A byte on the device saves a frozen model one upload in a step,
and the trained model at least two. So the frozen models first get no more than prefetching needs, and then whatever
the trained model leaves.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from elixir_planner.autoparallel.driver import MeshSearch
from elixir_planner.cost.activation_memory import model_activations
from elixir_planner.modeling.calls import ModuleCall
from elixir_planner.modeling.step import loss_of
from elixir_planner.solver.budget import Budget
from elixir_planner.solver.config import SearchConfig
from elixir_planner.tracing.frozen_models import SharedStep
from elixir_planner.tracing.ir import Trace
from elixir_planner.tracing.step_runner import Override
from elixir_planner.tracing.tracer import trace_step
from elixir_planner.utils.log import log_time
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.units import format_bytes

from .api import read_config, search
from .errors import ElixirError, InfeasibleError
from .plan import Plan

Phase = Callable[[nn.Module], Any]
_PREFETCH_FACTOR = 2  # A buffer pool that holds twice the least lets the next chunk arrive while one is in use.


def search_together(
    model: nn.Module,
    inp: Any,
    nproc: int = 1,
    *,
    frozen: Sequence[nn.Module] | Mapping[nn.Module, Plan] = (),
    phases: Sequence[Phase] = (),
    **options: Any,
) -> list[Plan]:
    """Like `search`, for a job that is more than one model's step. Returns `model`'s plan, then the frozen models'.

    Args:
        frozen: The other models that `step_fn` or the phases call. They keep their dtypes, and none of their weights
            may require a gradient. Given as a mapping, they keep the plans that it has for them.
        phases: What else runs between steps, such as evaluation or generation. `phase(model)` is traced under
            `no_grad()`, and the plan leaves room for it.
        **options: Those of `search`. The budgets are for all the models together.
    """
    if not frozen and not phases:
        return [search(model, inp, nproc, **options)]
    config, others = read_config(model, inp, nproc, **options), list(frozen)
    _check(config, others)
    with log_time("the search"):
        calls: dict[nn.Module, list[ModuleCall]] = {other: [] for other in others}
        room_bytes = max((_trace_phase(config, phase, calls) for phase in phases), default=0)
        step = SharedStep(config.step_fn, others, room_bytes)
        own = {each.name: getattr(config, each.name) for each in fields(config) if each.name != "step_fn"}
        trained = _Trained(_PhasedConfig(**own, step_fn=step, phases=phases))
        if isinstance(frozen, Mapping) or not others:
            plans = list(frozen.values()) if isinstance(frozen, Mapping) else []
        else:
            _ = trained.config.trace  # This notes the step's calls.
            plans = _share(trained, [_Frozen(config, other, calls[other] + step.calls[other]) for other in others])
        return [trained.plan_beside(plans, config.use_ilp), *plans]


def _check(config: SearchConfig, frozen: list[nn.Module]) -> None:
    if not config.mesh.is_plain:
        raise ElixirError(
            "frozen models and phases cannot be planned with tensor=, pipeline= or microbatches=. Drop those options"
        )
    if config.inp is None and config.step_fn is None:
        raise ElixirError("search needs a sample batch as inp, to know the size of the activations")
    seen = set(map(id, config.model.parameters()))
    for other in frozen:
        if not isinstance(other, nn.Module):
            raise ElixirError(f"frozen= takes a list of torch.nn.Module, and has a {type(other).__name__}")
        for name, parameter in other.named_parameters():
            what = f"{name} of the frozen {type(other).__name__}"
            if id(parameter) in seen:
                raise ElixirError(f"{what} belongs to another model too. List each model once, and share no weights")
            if parameter.requires_grad:
                raise ElixirError(f"{what} requires a gradient. Call requires_grad_(False) on that model")
            seen.add(id(parameter))


def _run_phase(phase: Phase, model: nn.Module, _: None) -> None:
    with torch.no_grad():
        phase(model)


def _trace_phase(
    config: SearchConfig, phase: Phase, calls: dict[nn.Module, list[ModuleCall]], overrides: Sequence[Override] = ()
) -> int:
    """Adds the phase's calls of frozen models to `calls`, and returns the peak of its activations."""
    step = SharedStep(partial(_run_phase, phase), list(calls))
    with _without_gradients(config.model):
        gpu = config.hardware.traced_capability
        trace = trace_step(config.model, None, step, config.precision, gpu, overrides=overrides)
    for other, made in step.calls.items():
        calls[other] += made
    return max(model_activations(trace, [None] * len(trace.calls), ("keep",)).curve({}))


@dataclass(eq=False, kw_only=True)
class _PhasedConfig(SearchConfig):
    """Token tiles run in the phases too, so each choice of tiles needs its own room for those."""

    step_fn: SharedStep
    phases: Sequence[Phase]

    def trace_with(self, overrides: Sequence[Override]) -> Trace:
        step, _ = self.step_fn, self.trace  # The plain trace has the plain room.
        plain_bytes = step.room_bytes
        try:
            if overrides and self.phases:
                calls: dict[nn.Module, list[ModuleCall]] = {other: [] for other in step.frozen}
                step.room_bytes = max(_trace_phase(self, phase, calls, overrides) for phase in self.phases)
            return super().trace_with(overrides)
        finally:
            step.room_bytes = plain_bytes


@contextlib.contextmanager
def _without_gradients(model: nn.Module) -> Iterator[None]:
    """The step of a model with trainable weights must give them gradients."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        model.requires_grad_(False)
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def held_bytes(plan: Plan) -> int:
    """The device memory that a plan holds all the time."""
    return plan.predicted.device_bytes - max(plan.predicted.activation_bytes, default=0)


def _needed_bytes(plan: Plan) -> int:
    return plan.predicted.device_bytes + plan.predicted.reserve_bytes


class _Trained:
    def __init__(self, config: SearchConfig) -> None:
        self.config, self._search = config, MeshSearch(config)

    def plan_beside(self, frozen: Sequence[Plan], use_ilp: bool) -> Plan:
        total = self.config.budget
        device_bytes, host_bytes = sum(map(held_bytes, frozen)), sum(plan.predicted.host_bytes for plan in frozen)
        left = replace(
            total,
            device_bytes=max(total.device_bytes - device_bytes, 0),
            host_bytes=max(total.host_bytes - host_bytes, 0),
        )
        taken = f"{format_bytes(device_bytes)} of each device and {format_bytes(host_bytes)} of each host"
        try:
            plan = self._search.best_plan(self.config.nproc, left, use_ilp)
        except InfeasibleError as refusal:
            if not frozen:
                raise
            least_bytes = refusal.min_device_bytes + device_bytes
            raise InfeasibleError(
                f"the models need a device_memory of at least {least_bytes:,} bytes together. The frozen ones take "
                f"{taken}, which the figures below leave out. For the trained one, {refusal}",
                least_bytes,
                refusal.fits_host,
                None if refusal.min_host_bytes is None else refusal.min_host_bytes + host_bytes,
            ) from None
        return replace(plan, notes=(*plan.notes, f"Frozen models take another {taken}.")) if frozen else plan


def _run_calls(calls: list[ModuleCall], model: nn.Module, arguments: Any) -> None:
    outputs = [call._replace(arguments=each).run(model) for call, each in zip(calls, arguments, strict=True)]
    if differentiable := [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]:
        loss_of(differentiable).backward()


class _Frozen:
    """Plans one frozen model. Its activations are as the trained model's trace has them: none is recomputed."""

    def __init__(self, config: SearchConfig, model: nn.Module, calls: list[ModuleCall]) -> None:
        if not calls:
            raise ElixirError(
                f"the step never calls the frozen {type(model).__name__}, so it cannot be planned. "
                "Call it in step_fn, or leave it out"
            )
        inp, step_fn = [call.arguments for call in calls], partial(_run_calls, calls)
        self._config = replace(
            config, model=model, inp=inp, step_fn=step_fn, precision=None, modes=("keep",), train_step=False
        )
        self._search = MeshSearch(self._config)

    def _plan(self, device_bytes: int, host_bytes: int) -> Plan:
        budget = Budget(device_bytes, host_bytes)
        return self._search.best_plan(self._config.nproc, budget, False)

    def smallest(self, host_bytes: int) -> Plan:
        try:
            return self._plan(0, host_bytes)
        except InfeasibleError as refusal:
            return self._plan(refusal.min_device_bytes, host_bytes)

    def grown(self, plan: Plan, more_bytes: int) -> Plan:
        """The fastest plan that holds at most this much more of the device, and no more of the host."""
        return self._plan(_needed_bytes(plan) + more_bytes, plan.predicted.host_bytes)


def _share(trained: _Trained, frozen: list[_Frozen]) -> list[Plan]:
    """The frozen models' plans. If the trained model fits beside none, they are the smallest."""
    budget = trained.config.budget
    smallest = [each.smallest(budget.host_bytes) for each in frozen]

    def offers() -> Iterator[list[Plan]]:
        pairs = zip(frozen, smallest, strict=True)
        yield [each.grown(plan, (_PREFETCH_FACTOR - 1) * held_bytes(plan)) for each, plan in pairs]
        yield smallest
        yield [each.smallest(0) for each in frozen]  # For a host that has room for the trained model alone.

    for plans in offers():
        with contextlib.suppress(InfeasibleError):
            own = trained.plan_beside(plans, use_ilp=False)
            break
    else:
        return smallest
    if any(chunk.placement.offloads for chunk in own.chunks):
        return plans
    for number, each in enumerate(frozen):
        spare_bytes = budget.device_bytes - _needed_bytes(own) - sum(map(held_bytes, plans))
        plans[number] = each.grown(plans[number], spare_bytes)
    return plans
