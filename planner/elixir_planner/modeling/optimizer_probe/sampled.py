"""Tensors of any shape that hold only a few values, for watching an optimizer at a model's real sizes.

An element-wise operator treats every element alike, so it can run on the few. Any other operator is refused.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from elixir_planner.utils.torch_compat import (
    TorchDispatchMode,
    new_wrapper_tensor,
    no_torch_function,
    overload_name,
    tree_map_only,
)

SAMPLE_NUMEL = 16
DRAWS = "it draws random numbers, which would differ with the way that a weight is sliced"
_MAX_REAL_NUMEL = 1024

_FILLED_LIKE = {"zeros_like", "ones_like", "full_like", "empty_like"}
_UNTAGGED = {"copy", "_to_copy", "clone", "fill", "zero", "masked_fill", "where", "floor_divide", "detach", "alias"}
_UNTAGGED |= {"_conj", "_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad", *_FILLED_LIKE}
_FACTORIES = {"zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty"}
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "slice", "expand"}
_POINTERS = {"data_ptr", "untyped_storage", "storage", "numpy", "tolist", "__array__", "__dlpack__"}
_GEOMETRY = {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "nbytes", "stride", "__len__"}


class NotShardable(Exception):
    """Its text is the reason, as in "it draws random numbers"."""


class Sampled(torch.Tensor):
    sample: torch.Tensor
    _shape: Sequence[int]  # Reading `shape` would count as the optimizer's asking for it.
    was_asked_for_attribute = False  # One that tensors do not have.
    was_repointed = False  # By `tensor.data = other`.
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], sample: torch.Tensor) -> "Sampled":
        self: Sampled = new_wrapper_tensor(cls, shape, sample.dtype, sample.device)
        self.sample, self._shape = sample, shape
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_on_samples(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            self.was_asked_for_attribute = True
        raise AttributeError(f"a slice has no attribute {name!r}")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sampled({tuple(self.shape)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    @property
    def data(self) -> torch.Tensor:
        return Sampled(self._shape, self.sample)

    @data.setter
    def data(self, value: Any) -> None:
        self.sample, self.was_repointed = value.sample, True


def _name_of(func: Any) -> str:
    """The same for an operator and its in-place form."""
    name = func.overloadpacket.__name__.removesuffix("_")
    return name if not name.startswith("__i") else name.replace("__i", "bitwise_").rstrip("_")


@functools.cache
def _is_element_wise(func: Any) -> bool:
    name = _name_of(func)
    if torch.Tag.pointwise in func.tags:
        return True
    if func.namespace != "aten":
        return False
    if name.startswith("_foreach_"):
        return hasattr(torch.ops.aten, f"{name}_")  # Reductions have no in-place form.
    out_of_place = getattr(getattr(torch.ops.aten, name, None), overload_name(func), func)
    return name in _UNTAGGED or torch.Tag.pointwise in out_of_place.tags


def _not_element_wise(func: Any) -> NotShardable:
    return NotShardable(f"its step calls {func}, which is not known to treat each element on its own")


def _run_on_samples(func: Any, args: Any, kwargs: Any) -> Any:
    name, first = _name_of(func), args[0]
    if name in ("view_as_real", "view_as_complex"):
        return Sampled((*first.shape, 2) if name == "view_as_real" else first.shape[:-1], func(first.sample))
    if name in _RESHAPES:
        shape = func(torch.empty(first.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs).shape
        if shape.numel() != first.numel() or func is torch.ops.aten.view.dtype:
            raise _not_element_wise(func)
        return Sampled(shape, first.sample)
    if name in ("index", "index_put") and [index.dtype for index in args[1] if index is not None] == [torch.bool]:
        if args[1][0] is None or args[1][0].shape != first.shape:
            raise _not_element_wise(func)
        selected = func(first.sample, [args[1][0].sample], *map(_sample_of, args[2:]), **kwargs)
        if name == "index":
            return Sampled(selected.shape, selected)
        return first if selected is first.sample else Sampled(first.shape, selected)
    is_bitsandbytes_32_bit = (func.namespace, name) == ("bitsandbytes", "optimizer_update_32bit")
    if not (_is_element_wise(func) or (is_bitsandbytes_32_bit and args[5] is None)):  # The sixth is for a norm.
        raise _not_element_wise(func)
    result = func(*map(_sample_of, args), **{key: _sample_of(value) for key, value in kwargs.items()})
    if isinstance(first, list | tuple):  # One operator for each position in the lists.
        if result is None:
            return None
        return [Sampled(t.shape, r) if isinstance(t, Sampled) else r for t, r in zip(first, result, strict=True)]
    operands = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    sampled = [operand for operand in operands if isinstance(operand, Sampled)]
    shape = sampled[0].shape
    if any(operand.shape != shape if isinstance(operand, Sampled) else operand.numel() > 1 for operand in operands):
        raise NotShardable(f"its step calls {func} on tensors of different shapes")
    written = next((operand for operand in sampled if operand.sample is result), None)
    return written if written is not None else tree_map_only(torch.Tensor, lambda r: Sampled(shape, r), result)


def _sample_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_sample_of(item) for item in value]
    return value.sample if isinstance(value, Sampled) else value


def _has_sampled(value: Any) -> bool:
    return any(map(_has_sampled, value)) if isinstance(value, list | tuple) else isinstance(value, Sampled)


class OperatorWatch(TorchDispatchMode):
    """Refuses random draws, and makes a new tensor sampled if it is large or the size of a parameter."""

    def __init__(self, parameter_numels: Collection[int]) -> None:
        super().__init__()
        self._parameter_numels = parameter_numels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise NotShardable(DRAWS)
        if name in _FACTORIES:
            args, at = _sample_of(args), 1 if name.startswith("new_") else 0
            shape, numel = args[at], math.prod(args[at])
            if numel > _MAX_REAL_NUMEL or (numel > 1 and numel in self._parameter_numels):
                return Sampled(shape, func(*args[:at], [SAMPLE_NUMEL], *args[at + 1 :], **kwargs))
        elif _has_sampled([*args, *kwargs.values()]):
            return _run_on_samples(func, args, kwargs)
        elif name in ("eye", "arange", "linspace", "empty_strided"):
            raise _not_element_wise(func)
        return func(*args, **kwargs)


class CallWatch(TorchFunctionMode):
    """Redirects every call on a parameter to its twin, so that an optimizer can be shown the model's own objects.

    Attributes:
        saw_geometry_read: Whether any code asked a sampled tensor for its shape or size.
    """

    def __init__(self, twins: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._twins = twins
        self.saw_geometry_read = False

    def _redirect(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._redirect(item) for item in value)
        return self._twins.get(id(value), value)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._redirect(args), {key: self._redirect(value) for key, value in (kwargs or {}).items()}
        name = getattr(func, "__name__", "")
        if args and isinstance(args[0], Sampled):
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            if name in _POINTERS:
                raise NotShardable(f"it reaches a tensor's memory through {name}(), where its work cannot be checked")
            self.saw_geometry_read |= name in _GEOMETRY or attribute in _GEOMETRY
            if attribute == "data":  # The descriptor of plain tensors knows nothing of samples.
                return setattr(args[0], "data", args[1]) if name == "__set__" else args[0].data
        return func(*args, **kwargs)
