"""Rules for autograd's own functions and attributes, such as `backward`, `.grad` and hooks.

The autograd graph runs through the shards, so these pass each call on from the wrapper to its shard.
"""

from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils.torch_compat import tree_map_only

from .rule_helpers import rule, unary
from .tensor import SplitTensor, full_tensor, local_shard, name_of


@rule("requires_grad", "requires_grad_")
def _trainable(func: Any, args: Any, kwargs: Any) -> Any:
    result = func(args[0].held, *args[1:], **kwargs)
    return args[0] if result is args[0].held else result


@rule("backward")
def _differentiate(func: Any, args: Any, kwargs: Any) -> Any:
    """The graph runs through the shards, not through their wrappers."""
    inputs = args[1] if func is torch.autograd.grad else kwargs.pop("inputs", None)
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    with torch.enable_grad():
        shards = inputs and [x.local if isinstance(x, SplitTensor) else x for x in inputs]
        outputs, kwargs = tree_map_only(SplitTensor, full_tensor, (args[0], kwargs))
    if func is not torch.autograd.grad:
        return func(outputs, *args[1:], inputs=shards, **kwargs)
    found = zip(inputs, func(outputs, shards, **kwargs), strict=True)
    return tuple(x.like(grad, x.cuts) if isinstance(x, SplitTensor) and grad is not None else grad for x, grad in found)


@rule("grad", "data")
def _part(func: Any, args: Any, kwargs: Any) -> Any:
    if func is torch.autograd.grad:
        return _differentiate(func, args, kwargs)
    x, *assigned = args
    if not isinstance(x, SplitTensor):
        return NotImplemented
    if not assigned:
        found = getattr(x.held, name_of(func))
        return None if found is None else x.like(found, x.cuts)
    # By name, since `func` is torch's own setter, which would pass over that of a shard that is offloaded.
    (value,) = assigned
    setattr(
        x.held,
        name_of(func),
        None if value is None else local_shard(value.detach(), x.collectives, x.cuts).contiguous(),
    )
    return None


@unary("register_hook")
def _hook(func: Any, x: SplitTensor, hook: Any) -> Any:
    cuts, collectives = x.cuts, x.collectives

    def on_shard(grad: torch.Tensor) -> torch.Tensor | None:
        result = hook(SplitTensor(grad, cuts, collectives))
        return result if result is None else local_shard(result, collectives, cuts)

    return x.local.register_hook(on_shard)


@unary("retain_grad", "register_post_accumulate_grad_hook")
def _unsupported(func: Any, x: SplitTensor, *args: Any) -> Any:
    raise ElixirError(f"{name_of(func)}() does not work on a split tensor. Use register_hook(), or model.gradients()")
