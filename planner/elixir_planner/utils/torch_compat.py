"""Every call of the planner into torch's private interfaces."""

from typing import Any

import torch
from torch.utils import _pytree as pytree


def tensors_of(*values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, which nest one level at most."""
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operator changes in place."""
    if not func._schema.is_mutable:
        return []
    return tensors_of(
        *(
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(func._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        )
    )


def is_idle_set(func: Any, args: tuple[Any, ...]) -> bool:
    """`tensor.set_(tensor)`, which registering a parametrization does to the weight."""
    return func is torch.ops.aten.set_.source_Tensor and args[0] is args[1]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


_STATISTICS = ("running_mean", "running_var")


def shares_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(tensor, other))  # type: ignore[attr-defined]


def write_targets(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """`written_by`, with what the schemas of collectives and of batch normalisation do not declare."""
    name = func.overloadpacket.__name__
    if func.namespace == "c10d":
        return [leaf for leaf in pytree.tree_leaves(args[0]) if isinstance(leaf, torch.Tensor) and name.endswith("_")]
    targets = written_by(func, args, kwargs)
    if "batch_norm" in name and not any(word in name for word in ("backward", "no_training", "no_update")):
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
        if given.get("training", True):
            targets += tensors_of(*map(given.get, _STATISTICS))
    return targets


def swap_identity(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange two tensors, so that whoever holds the one now holds the other."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
