"""Tensors that have a shape but no memory, and get their data from the engine when an operator uses them.

They take the place of weights that are not always on the device, of gradients, and of the optimizer's state. Every
operator reaches `__torch_dispatch__`, wherever it is called from: a layer, a loss, autograd or the user's loop.
There are three main cases:

- A view is another lazy tensor, so what autograd saves for backward holds no memory either.
- An operator that only reads weights runs on them where they lie on the device. Training uses only these two cases.
- Any other operator runs on full copies, and what it changed is written back to the shards.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.utils.torch_compat import (
    is_idle_set,
    no_torch_function,
    shares_memory,
    tensors_of,
    tree_leaves,
    tree_map_only,
    write_targets,
)
from elixir_runtime.memory.flat_param import changed_in_kind
from elixir_runtime.utils.torch_compat import is_being_compiled, is_composite, wait_for_collective, wrapper_like

from .lazy_source import Source
from .param_io import GRAD

_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_SHAPE_ONLY |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
_SCALINGS = ("mul_", "div_", "zero_")


class LazyTensor(torch.Tensor):
    is_lazy_tensor = True  # How `utils.serde`, which is below this layer, recognises one.
    source: Source
    geometry: torch.Tensor  # A meta tensor that views the parameter as this one does.
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, source: Source, geometry: torch.Tensor) -> "LazyTensor":
        self: LazyTensor = wrapper_like(cls, geometry, source.device)
        self.source, self.geometry = source, geometry
        return self

    def over(self, flat: torch.Tensor) -> torch.Tensor:
        """The real tensor that views `flat`, all of the parameter's elements, as this one views the parameter."""
        geometry = self.geometry
        flat = flat if flat.dtype == geometry.dtype else _reinterpret(flat, geometry.dtype)
        return flat.as_strided(geometry.shape, geometry.stride(), flat.storage_offset() + geometry.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if (func.is_view or name in _UNMARKED_VIEWS) and isinstance(args[0], LazyTensor):
            if torch.is_inference_mode_enabled() and is_composite(func):
                return func.decompose(*args, **kwargs)  # `reshape` and `to` may or may not copy.
            if name not in ("_conj", "_neg_view"):
                return _view(func, args, kwargs)
        if name in _SHAPE_ONLY:
            return func(args[0].geometry, *args[1:], **{**kwargs, "device": kwargs.get("device") or args[0].device})
        lazy_tensors = [tensor for tensor in tensors_of(*args, *kwargs.values()) if isinstance(tensor, LazyTensor)]
        written = [tensor for tensor in write_targets(func, args, kwargs) if isinstance(tensor, LazyTensor)]
        if func.namespace == "c10d":
            return run_on_copies(func, args, kwargs, lazy_tensors, written)
        if len(lazy_tensors) > 1 and name.startswith("_foreach_") and (parts := one_by_one(args)):
            results = [func(*part, **kwargs) for part in parts]  # Together they may be the whole model.
            return results[0] and [result[0] for result in results]
        elif not written and all(tensor.source.is_fetched for tensor in lazy_tensors):
            return _run_in_place(func, args, kwargs, lazy_tensors)
        elif is_idle_set(func, args):
            return args[0]
        elif func is torch.ops.aten.set_.source_Tensor and written:  # As a parametrization's `right_inverse` does.
            args[0].data = args[1]
            return args[0]
        elif written and torch.Tag.inplace_view in func.tags:
            raise changed_in_kind(written[0].source.name)
        elif name in _SCALINGS and not kwargs and _scale_gradient(func, args, lazy_tensors):
            return args[0]
        return run_on_copies(func, args, kwargs, lazy_tensors, written)

    @staticmethod
    def as_one_operator(function: Callable[..., torch.Tensor], *args: Any) -> Any:
        """Call a function that only reads its tensors, without autograd, on the real ones behind the lazy ones.

        Its own views and operators then run at a plain tensor's speed. It must keep no view of its arguments.
        """
        lazy_tensors = [arg for arg in args if isinstance(arg, LazyTensor)]
        if all(tensor.source.is_fetched for tensor in lazy_tensors):
            return _run_in_place(function, args, {}, lazy_tensors)
        return run_on_copies(function, args, {}, lazy_tensors, [])

    def _is_full(self) -> bool:
        meta, geometry = self.source.slot.meta, self.geometry
        return (geometry.shape, geometry.stride(), geometry.dtype) == (meta.shape, meta.stride(), meta.dtype)

    def _values(self) -> torch.Tensor:
        return self.detach().clone()

    def _plain(self) -> torch.Tensor:
        values = self._values()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain().detach(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only copy, since a write to it could not last."""
        array = self._values().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._values().__dlpack__(*args, **kwargs)

    def data_ptr(self) -> int:
        """For kernels that read through a pointer. It is valid until a later segment's weights are used."""
        source = self.source
        if not source.is_fetched:
            raise ElixirError(f"this tensor of {source.name} has no address of its own. Use a .clone() of it")
        with source.provider.lock:
            slot = source.provider.slots[source.index]
            allocation = source.provider.use(slot.flat_param)
            allocation.exposed = True
            return self.over(allocation.tensor[slot.span]).data_ptr()

    def untyped_storage(self) -> Any:
        if self.source.what == GRAD and is_being_compiled():  # Dynamo describes each input's `.grad`, even if unused.
            return self.geometry.untyped_storage()
        raise ElixirError(
            f"{self.source.name} is placed by a plan and has no storage of its own. To save it, use the ElixirModule's "
            "state_dict() or save_pretrained(). For a plain model, call unwrap(). For one tensor, use .clone()"
        )

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise changed_in_kind(self.source.name)
        if isinstance(value, LazyTensor) and value.source is self.source and value.stride() == self.stride():
            return
        slot = self.source.slot
        if self.source.kept is not None or not (self is slot.parameter or self is slot.parameter.grad):
            raise self.source.cannot_repoint()
        self.renew()
        if isinstance(value, LazyTensor) and (kept := value.source.kept) is not None and value._is_full():
            self.source.provider.access.write(
                slot, self.source.what, value.source.slot.shaped(kept)
            )  # Its masters too.
        else:
            self.data.copy_(value.detach())

    def renew(self) -> None:
        """Take a new source, and retire the old one if it is still held. See Note [Retired sources]."""
        old, self.source = weakref.ref(self.source), self.source.successor()
        if (held := old()) is not None:
            held.retire()


def one_by_one(args: Any) -> list[list[Any]]:
    """The arguments of a `_foreach_` operator, for each of its tensors alone. Empty if they cannot be split."""
    lists = [arg for arg in args if isinstance(arg, list | tuple)]
    if len(lists[0]) < 2 or any(isinstance(arg, torch.Tensor) and arg.dim() for arg in args):
        return []
    return [[[arg[at]] if isinstance(arg, list | tuple) else arg for arg in args] for at in range(len(lists[0]))]


def _scale_gradient(func: Any, args: Any, lazy_tensors: list[LazyTensor]) -> bool:
    """Multiply, divide or zero a gradient in its shards, as clipping does, without gathering it.

    Returns False, and does nothing, unless the target is all of one gradient and the factor is a single number.
    """
    target, *factor = args
    if (
        len(lazy_tensors) > 1
        or target is not lazy_tensors[0]
        or target.source.what != GRAD
        or target.source.kept is not None
    ):
        return False
    if not target._is_full() or any(isinstance(value, torch.Tensor) and value.dim() for value in factor):
        return False
    target.source.provider.access.scale_gradient(target.source.slot, func, factor)
    return True


def _reinterpret(flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    raw = flat.view(torch.uint8)
    return raw[: len(raw) // dtype.itemsize * dtype.itemsize].view(dtype)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base = args[0]
    if torch.is_inference_mode_enabled():  # A view of an ordinary tensor is an ordinary tensor.
        with torch.inference_mode(False):
            return _view(func, args, kwargs)
    result = func(base.geometry, *args[1:], **kwargs)
    if isinstance(result, torch.Tensor):
        return LazyTensor(base.source, result)
    return [LazyTensor(base.source, part) for part in result]


def _run_in_place(func: Any, args: Any, kwargs: Any, lazy_tensors: list[LazyTensor]) -> Any:
    """The usual case: the operator reads weights where they lie."""
    provider = lazy_tensors[0].source.provider
    if any(tensor.source.provider is not provider for tensor in lazy_tensors[1:]):
        return run_on_copies(func, args, kwargs, lazy_tensors, [])
    with provider.lock:
        slots = [provider.slots[tensor.source.index] for tensor in lazy_tensors]
        allocations = {
            flat_param: provider.use(flat_param)
            for flat_param in sorted({slot.flat_param for slot in slots}, key=lambda s: s.index)
        }
        if len(allocations) > 1 and any(
            not provider.holds(flat_param, allocation) for flat_param, allocation in allocations.items()
        ):
            return run_on_copies(func, args, kwargs, lazy_tensors, [])  # They do not fit the buffer pool together.
        real = {
            id(t): t.over(allocations[s.flat_param].tensor[s.span]) for t, s in zip(lazy_tensors, slots, strict=True)
        }
        result = call(func, args, kwargs, real)
        for flat_param, allocation in allocations.items():
            if any(shares_memory(tensor, allocation.tensor) for tensor in tensors_of(result)):
                result = tree_map_only(torch.Tensor, torch.clone, result)
            if flat_param.full is None:
                allocation.used = provider.streams.compute.record_event()
        return result


def _substitute(value: Any, real: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [real.get(id(item), item) for item in value]
    return real.get(id(value), value)


def call(func: Any, args: Any, kwargs: Any, real: dict[int, torch.Tensor]) -> Any:
    """Run an operator with each lazy tensor replaced by the tensor that `real` has for its id."""
    return func(*(_substitute(a, real) for a in args), **{key: _substitute(a, real) for key, a in kwargs.items()})


def run_on_copies(func: Any, args: Any, kwargs: Any, lazy_tensors: list[LazyTensor], written: list[LazyTensor]) -> Any:
    """Run the operator on full copies, and write back those that it changed."""
    copies = {source: source.copy() for source in dict.fromkeys(tensor.source for tensor in lazy_tensors)}
    before = {tensor.source: copies[tensor.source].clone() for tensor in written}
    real = {id(tensor): tensor.over(copies[tensor.source]) for tensor in lazy_tensors}
    result = call(func, args, kwargs, real)
    if written and func.namespace == "c10d":  # A collective fills its tensors after it has returned.
        for work in tree_leaves(result):
            wait_for_collective(work)
    for source, old in before.items():
        source.write_back(old, copies[source])
    originals = {id(real[id(tensor)]): tensor for tensor in written}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
