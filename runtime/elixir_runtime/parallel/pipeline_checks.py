"""Finds results that leave a stage by another way than its boundary, where a loss on the last stage would miss them."""

import gc
import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.pp.remote_tensor import RemoteTensor
from elixir_planner.plan.mesh import Mesh
from elixir_planner.utils.pytree import tensors_in


class _Mark:
    """It lives as long as the autograd node that holds it."""

    def __init__(self, module_name: str) -> None:
        self.module_name = module_name


def side_values(model: nn.Module) -> dict[tuple[str, str], torch.Tensor]:
    """Results that modules keep in attributes, such as a router's auxiliary loss."""
    held = ((name, key, value) for name, module in model.named_modules() for key, value in vars(module).items())
    tensors = ((name, key, value) for name, key, value in held if torch.is_tensor(value))
    return {
        (name, key): tensor for name, key, tensor in tensors if not isinstance(tensor, RemoteTensor) and tensor.grad_fn
    }


def watch_hooks(model: nn.Module, mesh: Mesh) -> "weakref.WeakSet[_Mark]":
    """Mark the graph behind each forward hook inside a unit. Later stages never call those. The caller unhooks."""
    marks: weakref.WeakSet[_Mark] = weakref.WeakSet()

    def mark(name: str, module: nn.Module, args: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            node: Any = getattr(tensor, "held", tensor).grad_fn
            if node:
                marks.add(node.metadata.setdefault("elixir", _Mark(name)))

    for unit in mesh.units:
        for name, module in model.get_submodule(unit.name).named_modules(prefix=unit.name):
            if name != unit.name and module._forward_hooks:
                module.register_forward_hook(partial(mark, name))
    return marks


def refuse_kept(marks: "weakref.WeakSet[_Mark]") -> None:
    """Call this when all that the run returned is gone."""
    if marks:
        gc.collect()
    if names := sorted(mark.module_name for mark in marks):
        raise ElixirError(
            f"the forward hook on {names[-1]} keeps a result that needs a gradient, and the loss is on a later "
            "pipeline stage. Return it from the block if the loss uses it, or else keep a .detach() of it"
        )
