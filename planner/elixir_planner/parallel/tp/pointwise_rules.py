"""Rules for the operators that lie between a column split and a row split: element-wise ones and rearrangements."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.plan.mesh import Cut, Cuts, local_shape
from elixir_planner.utils.torch_compat import tensors_of, tree_map_only, without_dispatch_modes

from .tensor import RULES, Rule, SplitTensor, cuts_of, edited, full_tensor, local_shard, name_of

_ARITHMETIC = "add sub mul div truediv true_divide pow and or xor".split()
_ELEMENT_WISE = """neg __neg__ __invert__ abs exp log log1p sqrt rsqrt square reciprocal sin cos tanh erf sigmoid relu
relu6 gelu silu mish elu selu celu softplus leaky_relu hardtanh hardswish hardsigmoid clamp clip clamp_min clamp_max
where masked_fill maximum minimum addcmul addcdiv lerp rsub gt ge lt le eq ne __gt__ __ge__ __lt__ __le__ __eq__ __ne__
isinf isnan isfinite nan_to_num sign clone detach contiguous float double half bfloat16 zeros_like ones_like empty_like
full_like zero fill copy""".split()


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def unary(*names: str) -> Callable[[Callable[..., Any]], Rule]:
    """The rule is given the function and its arguments, of which the first is a tensor with cuts."""

    def register(function: Callable[..., Any]) -> Rule:
        def run(func: Any, args: Any, kwargs: Any) -> Any:
            return function(func, *args, **kwargs) if args and any(cuts_of(args[0])) else NotImplemented

        return rule(*names)(run)

    return register


def recut(cuts: Cuts, change: Callable[[int], int]) -> Cuts:
    return tuple(cut and Cut(change(cut.dim), cut.groups) for cut in cuts)


def cuts_any(x: SplitTensor, dims: Sequence[int]) -> bool:
    return any(cut and cut.dim in [dim % x.dim() for dim in dims] for cut in x.cuts)


def leader(args: Any, kwargs: Any) -> Any:
    return next((tensor for tensor in tensors_of(*args, *kwargs.values()) if any(cuts_of(tensor))), None)


def broadcast(func: Any, args: Any, kwargs: Any, kept: int = 0) -> Any:
    """Give every operand the first split one's cuts, counted from the end. The last `kept` dimensions have none."""
    lead = leader(args, kwargs)
    if lead is None or cuts_any(lead, range(-min(kept, lead.dim()), 0)):
        return NotImplemented
    ends = recut(lead.cuts, lambda dim: dim - lead.dim())

    def align(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        shape = value.shape
        cuts = tuple(cut if cut and len(shape) >= -cut.dim and shape[cut.dim] > 1 else None for cut in ends)
        spread = [axis for axis, cut in enumerate(ends) if cut and not cuts[axis]]
        return local_shard(value, lead.collectives, recut(cuts, lambda dim: dim + len(shape)), spread)

    result = func(*map(align, args), **{key: align(value) for key, value in kwargs.items()})
    return lead.like(result, recut(ends, lambda dim: dim + result.dim()))


@rule(*_ELEMENT_WISE, *_ARITHMETIC, *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")))
def _element_wise(func: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("inplace"):
        return _in_place(func, args, kwargs)
    return NotImplemented if name_of(func) == "where" and len(args) < 2 else broadcast(func, args, kwargs)


@rule(*(f"{name}_" for name in _ELEMENT_WISE + _ARITHMETIC), *(f"__i{name}__" for name in _ARITHMETIC))
def _in_place(func: Any, args: Any, kwargs: Any) -> Any:
    if not (args and any(cuts_of(args[0]))):
        return NotImplemented
    return edited(args[0], broadcast(func, args, kwargs).held)


@unary("dropout")
def _dropout(
    func: Any, x: SplitTensor, p: float = 0.5, training: bool = True, inplace: bool = False, **rest: Any
) -> Any:
    if not (p and rest.get("train", training)):
        return x
    with x.collectives.own_randomness(x.cuts):
        local = torch.nn.functional.dropout(x.local, p, True, inplace)
    return edited(x, local) if inplace else x.like(local, x.cuts)


@rule("to", "type_as", "type")
def _convert(func: Any, args: Any, kwargs: Any) -> Any:
    """Another tensor only lends its dtype and device."""
    x, *rest = args
    rest = [value.held if isinstance(value, SplitTensor) else value for value in rest]
    if not isinstance(x, SplitTensor):
        return func(x, *rest, **kwargs)
    result = func(local := x.local, *rest, **kwargs)
    return x if result is local else x.like(result, x.cuts) if isinstance(result, torch.Tensor) else result


@unary("softmax", "log_softmax", "cumsum")
def _along(func: Any, x: SplitTensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(dim, int) or cuts_any(x, [dim]):
        return NotImplemented
    return x.like(func(x.local, dim, *args, **kwargs), x.cuts)


@unary("sum", "mean", "amax", "amin")
def _reduce(func: Any, x: SplitTensor, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
    dims = [dim] if isinstance(dim, int) else dim
    if not dims or cuts_any(x, dims):
        return NotImplemented
    result = func(x.local, dim, *args, **kwargs)
    gone = [each % x.dim() for each in dims] if result.dim() < x.dim() else []
    return x.like(result, recut(x.cuts, lambda old: old - sum(each < old for each in gone)))


@rule("layer_norm", "rms_norm")
def _normalise(func: Any, args: Any, kwargs: Any) -> Any:
    return broadcast(func, args, kwargs, len(args[1])) if len(args) > 1 and any(cuts_of(args[0])) else NotImplemented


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
    shares = [part if part.shape == (0,) else local_shard(part, lead.collectives, lead.cuts) for part in parts]
    return lead.like(torch.cat(shares, dim), lead.cuts)


@rule("requires_grad", "requires_grad_")
def _trainable(func: Any, args: Any, kwargs: Any) -> Any:
    result = func(args[0].held, *args[1:], **kwargs)
    return args[0] if result is args[0].held else result


@rule("backward")
def _differentiate(func: Any, args: Any, kwargs: Any) -> Any:
    """The graph runs through the shares, not through their wrappers."""
    inputs = args[1] if func is torch.autograd.grad else kwargs.pop("inputs", None)
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    with torch.enable_grad():
        shares = inputs and [x.local if isinstance(x, SplitTensor) else x for x in inputs]
        outputs, kwargs = tree_map_only(SplitTensor, full_tensor, (args[0], kwargs))
    if func is not torch.autograd.grad:
        return func(outputs, *args[1:], inputs=shares, **kwargs)
    found = zip(inputs, func(outputs, shares, **kwargs), strict=True)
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
    # By name, since `func` is torch's own setter, which would pass over that of a share that is offloaded.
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

    def on_share(grad: torch.Tensor) -> torch.Tensor | None:
        result = hook(SplitTensor(grad, cuts, collectives))
        return result if result is None else local_shard(result, collectives, cuts)

    return x.local.register_hook(on_share)


@unary("retain_grad", "register_post_accumulate_grad_hook")
def _unsupported(func: Any, x: SplitTensor, *args: Any) -> Any:
    raise ElixirError(f"{name_of(func)}() does not work on a split tensor. Use register_hook(), or model.gradients()")
