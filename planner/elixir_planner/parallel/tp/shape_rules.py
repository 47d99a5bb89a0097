"""Rules for the operators that rearrange a split tensor: reshapes, permutations, slices and joins.

They move no data between ranks. Each works out where the sharded dimensions end up.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from elixir_planner.plan.mesh import Cut, local_shape
from elixir_planner.utils.torch_compat import without_dispatch_modes

from .rule_helpers import cuts_any, leader, recut, rule, unary
from .tensor import RULES, SplitTensor, local_shard, name_of


@functools.lru_cache(4096)
def _shape_after(func: Any, shape: tuple[int, ...], args: Any, kwargs: Any) -> tuple[int, ...]:
    with without_dispatch_modes():
        return tuple(func(torch.empty(shape, device="meta"), *args, **dict(kwargs)).shape)


def shape_after(func: Any, shape: Sequence[int], args: Any, kwargs: Any) -> tuple[int, ...]:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

    return _shape_after(func, tuple(shape), frozen(args), frozen(list(kwargs.items())))


@unary("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(func: Any, x: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    """A cut keeps its place among the flat elements. It needs a new dimension that has that place inside it."""
    if any(isinstance(value, torch.dtype | torch.Tensor) for value in (*args, *kwargs.values())) or not x.numel():
        return NotImplemented
    shape = shape_after(func, x.shape, args, kwargs)
    cuts: list[Cut | None] = [None] * len(x.cuts)
    for axis, cut in ((axis, cut) for axis, cut in enumerate(x.cuts) if cut):
        before = math.prod(x.shape[: cut.dim]) * cut.groups
        for dim, outer in enumerate(itertools.accumulate((1, *shape[:-1]), lambda a, b: a * b)):
            if before % outer == 0 and outer * shape[dim] % (before * x.collectives.sizes[axis]) == 0:
                cuts[axis] = Cut(dim, before // outer)
    if len({cut.dim for cut in cuts if cut}) < sum(map(bool, x.cuts)):
        return NotImplemented
    return x.like(x.local.reshape(local_shape(shape, tuple(cuts), x.collectives.sizes)), tuple(cuts))


@unary("view_as", "reshape_as")
def _reshape_as(func: Any, x: SplitTensor, other: torch.Tensor) -> Any:
    return x.reshape(other.shape)


@unary("transpose", "permute", "t", "T", "mT", "swapaxes", "swapdims", "movedim", "moveaxis")
def _permute(func: Any, x: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    order = shape_after(func, range(x.dim()), args, kwargs)
    return x.like(x.local.permute(order), recut(x.cuts, order.index))


@unary("expand")
def _expand(func: Any, x: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    shape = shape_after(func, x.shape, args, kwargs)
    cuts = recut(x.cuts, lambda dim: dim + len(shape) - x.dim())
    return x.like(x.local.expand(local_shape(shape, cuts, x.collectives.sizes)), cuts)


@unary("repeat_interleave")
def _repeat(func: Any, x: SplitTensor, repeats: Any, dim: int | None = None, **_: Any) -> Any:
    return (
        x.like(func(x.local, repeats, dim), x.cuts) if isinstance(repeats, int) and dim is not None else NotImplemented
    )


@unary("narrow")
def _narrow(func: Any, x: SplitTensor, dim: int, start: int, length: int) -> Any:
    """Along a cut dimension, only whole groups can be taken."""
    dim, cuts = dim % x.dim(), list(x.cuts)
    for axis, cut in enumerate(cuts):
        if cut and cut.dim == dim:
            group, size = x.shape[dim] // cut.groups, x.collectives.sizes[axis]
            if start % group or length % group or not length:
                return NotImplemented
            cuts[axis], start, length = Cut(dim, length // group), start // size, length // size
    return x.like(x.local.narrow(dim, start, length), tuple(cuts))


@unary("split", "chunk", "split_with_sizes")
def _pieces(func: Any, x: SplitTensor, *args: Any, **kwargs: Any) -> Any:
    dim = kwargs.pop("dim") if "dim" in kwargs else args[1] if len(args) > 1 else 0
    sizes = args[0] if args else next(iter(kwargs.values()))
    if not cuts_any(x, [dim]):
        return tuple(x.like(piece, x.cuts) for piece in func(x.local, sizes, dim))
    with without_dispatch_modes():
        lengths = [len(piece) for piece in func(torch.empty(x.shape[dim], device="meta"), sizes, 0)]
    starts = itertools.accumulate(lengths, initial=0)
    pieces = tuple(RULES["narrow"](None, (x, dim, *span), {}) for span in zip(starts, lengths, strict=False))
    return NotImplemented if any(piece is NotImplemented for piece in pieces) else pieces


@unary("unbind")
def _unbind(func: Any, x: SplitTensor, dim: int = 0) -> Any:
    if cuts_any(x, [dim]):
        return NotImplemented
    return tuple(x.like(part, recut(x.cuts, lambda old: old - (dim % x.dim() < old))) for part in x.local.unbind(dim))


@unary("__getitem__")
def _index(func: Any, x: Any, index: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return NotImplemented
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (x.dim() - sum(type(item) in (int, slice) for item in items))
    new_dims = {}
    for dim, position in enumerate(position for position, item in enumerate(items) if item is not None):
        new_dims[dim] = sum(type(item) is not int for item in items[:position])
        if dim < x.dim() and cuts_any(x, [dim]) and items[position] != slice(None):
            if type(items[position]) is int or items[position].step not in (None, 1):
                return NotImplemented
            start, stop, _ = items[position].indices(x.shape[dim])
            if (x := RULES["narrow"](None, (x, dim, start, max(stop - start, 0)), {})) is NotImplemented:
                return x
            items[position] = slice(None)
    return x.like(x.local[tuple(items)], recut(x.cuts, new_dims.__getitem__))


@rule("cat", "concat", "stack")
def _join(func: Any, args: Any, kwargs: Any) -> Any:
    if not args or (lead := leader(args, kwargs)) is None or kwargs.keys() - {"dim"}:
        return NotImplemented
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    parts = [part.unsqueeze(dim) for part in args[0]] if name_of(func) == "stack" else args[0]
    lead = leader(parts, {})
    if cuts_any(lead, [dim]):
        return NotImplemented
    shards = [part if part.shape == (0,) else local_shard(part, lead.collectives, lead.cuts) for part in parts]
    return lead.like(torch.cat(shards, dim), lead.cuts)
