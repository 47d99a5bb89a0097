"""Finds out, by running it on a few numbers, how much state an optimizer keeps and whether it can be sharded."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from .errors import ElixirError
from .units import parse_choice

_BY_NAME = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}


@dataclass(frozen=True)
class OptimizerSpec:
    """`state_slots` counts the tensors, each the size of a parameter, that the optimizer keeps for it."""

    name: str
    state_slots: int


def describe(optimizer: str | type[Optimizer] | Optimizer) -> OptimizerSpec:
    if isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        groups = optimizer.param_groups
    elif isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
        kind, groups = optimizer, [{}]
    else:
        kind, groups = parse_choice(optimizer, "optimizer", _BY_NAME), [{}]
    if groups == [{}] and "momentum" in inspect.signature(kind).parameters:
        groups = [{"momentum": 0.9}]  # Only a name or a class is known, so leave room for momentum.
    return OptimizerSpec(kind.__name__, max(len(state_keys(kind, group)) for group in groups))


def build(kind: type[Optimizer], tensors: list[torch.Tensor], options: dict[str, Any]) -> Optimizer:
    """A new optimizer over `tensors` with the hyperparameters of one parameter group."""
    options = {key: value for key, value in options.items() if key not in ("params", "param_names")}
    options.update({key: False for key in ("capturable", "differentiable") if key in options})
    options.update({key: None for key in ("fused", "foreach") if key in options})
    accepted = inspect.signature(kind).parameters
    return kind([{**options, "params": tensors}], **{k: v for k, v in options.items() if k in accepted})  # type: ignore[call-arg]


def check_settings(optimizer: Optimizer) -> None:
    """Refuse an optimizer with a setting that `build` cannot reproduce from its groups."""
    kind = type(optimizer)
    rebuilt = build(kind, [torch.zeros(1, device="cpu", requires_grad=True)], optimizer.defaults)
    for name, value in vars(rebuilt).items():
        is_setting = isinstance(value, int | float | str | tuple | None) and not name.startswith("_warned")
        if is_setting and vars(optimizer).get(name, value) != value:
            raise _refusal(kind, f"it keeps {name!r} as an attribute, and not in its parameter groups")


def state_keys(kind: type[Optimizer], options: dict[str, Any]) -> tuple[str, ...]:
    """The names of the per-element state. Refuses an optimizer whose result changes when a weight is sliced."""
    if "lr" in options:
        options = {**options, "lr": 0.1}  # A warm-up may start at 0, where every optimizer looks alike.
    with torch.device("cpu"), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = torch.randn(4, 4, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        try:
            whole, state = _run(kind, options, [values], rebuild=False)
            sliced, _ = _run(kind, options, list(values.flatten(1).split([7, 17], dim=1)), rebuild=True)
        except Exception as error:
            raise _refusal(kind, f"it fails on a slice of a weight ({error})") from error
    if not torch.allclose(whole - values[0].flatten(), sliced - values[0].flatten(), rtol=1e-3, atol=1e-6):
        raise _refusal(kind, "its update of one element depends on the others, or on state outside optimizer.state")
    return tuple(key for key, value in state.items() if torch.is_tensor(value) and value.shape == (4, 6))


def _run(
    kind: type[Optimizer], options: dict[str, Any], parts: list[torch.Tensor], rebuild: bool
) -> tuple[torch.Tensor, Any]:
    """Each part holds a starting value and then three gradients. The runtime rebuilds the optimizer for every step."""
    weights = [part[0].clone().requires_grad_() for part in parts]
    optimizer = build(kind, weights, options)
    for step in range(1, 4):
        if rebuild and step > 1:
            state, optimizer = optimizer.state, build(kind, weights, options)
            optimizer.state = state
        for weight, part in zip(weights, parts, strict=True):
            weight.grad = part[step].clone()
        optimizer.step()
    return torch.cat([weight.detach().flatten() for weight in weights]), optimizer.state[weights[0]]


def _refusal(kind: type[Optimizer], reason: str) -> ElixirError:
    return ElixirError(
        f"{kind.__name__} cannot be sharded: {reason}. "
        "Use an element-wise optimizer, such as AdamW, Adam, SGD or RMSprop"
    )
