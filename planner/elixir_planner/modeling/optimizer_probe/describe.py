"""Finds out how much state an optimizer keeps, and whether it can be sharded."""

import inspect

import torch
from torch.optim import Optimizer

from elixir_planner.plan.schema import OptimizerSpec
from elixir_planner.utils.units import parse_choice

from .dry_runs import check_optimizer, refusing, state_after_first_steps

OptimizerLike = str | type[Optimizer] | Optimizer
BY_NAME = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}


def describe(optimizer: OptimizerLike) -> OptimizerSpec:
    """Refuses an optimizer that cannot be sharded."""
    if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
        optimizer = _example(optimizer)
    elif not isinstance(optimizer, Optimizer):
        optimizer = _example(parse_choice(optimizer, "optimizer", BY_NAME))
    check_optimizer(optimizer)
    slots = max(len(state_after_first_steps(optimizer, group).keys) for group in optimizer.param_groups)
    return OptimizerSpec(type(optimizer).__name__, slots)


def _example(kind: type[Optimizer]) -> Optimizer:
    """Only the class is known, so this leaves room for momentum."""
    options = {"momentum": 0.9} if "momentum" in inspect.signature(kind).parameters else {}
    with refusing(kind):
        return kind([torch.zeros(4, 6, device="cpu", requires_grad=True)], **options)  # type: ignore[arg-type]
