"""Rules for the operators that use split weights, and for attention over split heads."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from elixir_planner.plan.mesh import Cut, Cuts
from elixir_planner.utils.torch_compat import multi_head_attention

from .redistribute import TensorCollectives, all_reduce, redistribute
from .rule_helpers import broadcast, leader, rule
from .tensor import cuts_of, local_shard, name_of, wrap

PRODUCTS = ("linear", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm")
_OUTPUTS, _INPUTS = 0, 1


class Linear(NamedTuple):
    """`weight` is outputs by inputs."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None


def as_linear(func: Any, args: Any, kwargs: Any) -> Linear | None:
    """The operands of a product with a matrix, however it is written."""
    name = name_of(func)
    if name == "linear":
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        x, weight, bias = given["input"], given["weight"], given.get("bias")
    elif kwargs or not all(isinstance(value, torch.Tensor) for value in args) or args[-1].dim() != 2:
        return None
    elif name == "__rmatmul__":
        return as_linear(torch.matmul, args[::-1], kwargs)
    else:
        x, weight, bias = args[-2], args[-1].t(), args[0] if name == "addmm" else None
    fits = weight.dim() == 2 and x.dim() and (bias is None or bias.shape == weight.shape[:1])
    return Linear(x, weight, bias) if fits else None


def _finish(local: torch.Tensor, collectives: TensorCollectives, cuts: Cuts, gathers: bool) -> torch.Tensor:
    """Results stay split along the first axis only, which is where the next layer's row split wants them."""
    kept = (None if gathers else cuts[0], None)
    local = redistribute(local, collectives, cuts, kept)
    return wrap(local, kept, collectives) if any(kept) else local


@rule(*PRODUCTS)
def _product(func: Any, args: Any, kwargs: Any) -> Any:
    if (linear := as_linear(func, args, kwargs)) is None:
        return _batched(func, args, kwargs) if "matmul" in name_of(func) else NotImplemented
    x, weight, bias = linear
    last, cuts = x.dim() - 1, cuts_of(weight)
    if not any(cuts):  # An unsharded weight can still spare a split input its gathering.
        cuts = tuple(Cut(_INPUTS, cut.groups) if cut and cut.dim == last else None for cut in cuts_of(x))
    if not any(cuts):
        return NotImplemented
    collectives = leader(linear, {}).collectives

    def along(side: int, dim: int) -> Cuts:
        return tuple(Cut(dim, cut.groups) if cut and cut.dim == side else None for cut in cuts)

    spread, summed = ([axis for axis, cut in enumerate(along(side, 0)) if cut] for side in (_OUTPUTS, _INPUTS))
    x, own = local_shard(x, collectives, along(_INPUTS, last), spread), local_shard(weight, collectives, cuts)
    bias = bias if bias is None else local_shard(bias, collectives, along(_OUTPUTS, 0))
    result = all_reduce(functional.linear(x, own, None if summed else bias), collectives, summed)
    if summed and bias is not None:
        result = result + bias.to(result.dtype)
    return _finish(result, collectives, along(_OUTPUTS, last), getattr(weight, "gathers", False))


@rule("bmm", "baddbmm")
def _batched(func: Any, args: Any, kwargs: Any) -> Any:
    return (
        broadcast(func, args, kwargs, kept=2)
        if len(args) > 1 and min(t.dim() for t in args[-2:]) > 1
        else NotImplemented
    )


@rule("embedding")
def _look_up(func: Any, args: Any, kwargs: Any) -> Any:
    """Each rank looks up the rows that it has, and gives zeros for the others."""
    if func is not functional.embedding:
        return NotImplemented
    (ids, weight), cuts, padding = args, cuts_of(args[1]), kwargs["padding_idx"]
    if kwargs["max_norm"] or kwargs["scale_grad_by_freq"] or not any(cuts) or any(c and c.groups > 1 for c in cuts):
        return NotImplemented
    collectives, count = weight.collectives, len(weight.held)
    summed = [axis for axis, cut in enumerate(cuts) if cut and cut.dim == 0]
    start = sum(collectives.places[axis] for axis in summed) * count
    # An id that no rank has is left to fail, as on the full table.
    elsewhere = ((ids < start) & (ids >= 0)) | ((ids >= start + count) & (ids < len(weight)))
    own_padding = None if padding is None else padding % len(weight) - start
    own_padding = own_padding if own_padding in range(count) else None
    found = functional.embedding((ids - start).masked_fill(elsewhere, 0), weight.local, own_padding)
    result = all_reduce(found.masked_fill(elsewhere.unsqueeze(-1), 0), collectives, summed)
    return _finish(result, collectives, tuple(Cut(ids.dim()) if cut and cut.dim else None for cut in cuts), True)


@rule("scaled_dot_product_attention")
def _attend(func: Any, args: Any, kwargs: Any) -> Any:
    given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
    query, key, value = (given.pop(name) for name in ("query", "key", "value"))
    if (lead := leader((query, key, value), {})) is None or not query.dim() == key.dim() == value.dim() > 2:
        return NotImplemented
    for cut, size in zip(lead.cuts, lead.collectives.sizes, strict=True):
        if (
            cut and cut.dim == query.dim() - 3 and key.shape[-3] % (cut.groups * size)
        ):  # Too few heads to give each rank one.
            key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    with lead.collectives.own_randomness(lead.cuts) if given.get("dropout_p") else nullcontext():
        return broadcast(func, (query, key, value), given, kept=2)


@rule("multi_head_attention_forward")
def _multi_head(func: Any, args: Any, kwargs: Any) -> Any:
    return multi_head_attention(*args, **kwargs)
