"""Rules for the operators that are element-wise, or that work along a dimension that is not sharded."""

from typing import Any

import torch

from .rule_helpers import broadcast, cuts_any, recut, rule, unary
from .tensor import SplitTensor, cuts_of, edited, name_of

_ARITHMETIC = "add sub mul div truediv true_divide pow and or xor".split()
_ELEMENT_WISE = """neg __neg__ __invert__ abs exp log log1p sqrt rsqrt square reciprocal sin cos tanh erf sigmoid relu
relu6 gelu silu mish elu selu celu softplus leaky_relu hardtanh hardswish hardsigmoid clamp clip clamp_min clamp_max
where masked_fill maximum minimum addcmul addcdiv lerp rsub gt ge lt le eq ne __gt__ __ge__ __lt__ __le__ __eq__ __ne__
isinf isnan isfinite nan_to_num sign clone detach contiguous float double half bfloat16 zeros_like ones_like empty_like
full_like zero fill copy""".split()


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
