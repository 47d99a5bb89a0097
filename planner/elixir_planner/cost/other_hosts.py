"""How far a step's time may stray on a machine that was not measured, or that has no GPU."""

from dataclasses import replace

from elixir_planner.plan import Plan

from .simulator import StepCosts, Stopwatch, step_costs_of, step_seconds

_HOST_FACTOR = 2.0  # Rented hosts with the same card differ by this much in their CPU.
_DATASHEET_FACTOR = 1.25  # An allowance for the derating of a card's peak rates, which is a guess.


def step_range(plan: Plan) -> tuple[float, float]:
    """The step on a faster and on a slower machine with the same card. A mesh scales as its slowest stage does."""
    seconds, hardware = plan.predicted.step_seconds, plan.hardware
    if hardware.kind == "cpu":
        return seconds / _HOST_FACTOR, seconds * _HOST_FACTOR
    work = step_costs_of(max(plan.rank_plans, key=lambda local: local.predicted.step_seconds))
    card = _DATASHEET_FACTOR if hardware.source == "datasheet" else 1.0
    faster, slower = (
        _seconds(work.scaled(card**sign).with_slower_host((_HOST_FACTOR / card) ** sign)) for sign in (-1, 1)
    )
    return seconds * faster / _seconds(work), seconds * slower / _seconds(work)


def _seconds(work: StepCosts) -> float:
    return max(float(step_seconds(work, Stopwatch())), 1e-12)


def with_step_range(plan: Plan) -> Plan:
    """Add the range, unless the plan is for this machine's GPU. On a CPU, even measured rates predict only roughly."""
    if plan.hardware.kind == "cuda" and plan.hardware.is_measured_here():
        return plan
    return replace(plan, predicted=replace(plan.predicted, step_range_seconds=step_range(plan)))
