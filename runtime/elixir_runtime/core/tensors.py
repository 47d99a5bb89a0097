"""Stand-ins for tensors that are not always on the device. They hold a shape, and get their data when used.

Every operator reaches `__torch_dispatch__`, wherever it is called from: a layer, a loss, autograd or the user's
loop. Views stay stand-ins, so what autograd saves for backward holds no memory either.
"""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from elixir_planner.errors import ElixirError
from elixir_planner.tracing.fakes import tensors_of, written_by

from .access import GRAD, WEIGHT

if TYPE_CHECKING:
    from .engine import Engine

_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_SHAPE_ONLY = {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
_SHAPE_ONLY |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Source:
    """The weight or the gradient of one parameter."""

    def __init__(self, engine: "Engine", index: int, name: str, what: int) -> None:
        self._engine, self.index, self.name, self.what = weakref.ref(engine), index, name, what
        self.device = engine.device

    @property
    def engine(self) -> "Engine":
        engine = self._engine()
        if engine is None or engine.closed:
            raise ElixirError(f"{self.name} has no data: its ElixirModule is closed. Take state_dict() before close()")
        return engine


class StandIn(torch.Tensor):
    source: Source
    geometry: torch.Tensor  # A meta tensor that views the parameter as this one does.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, source: Source, geometry: torch.Tensor) -> "StandIn":
        self: StandIn = torch.Tensor._make_wrapper_subclass(
            cls,
            geometry.shape,
            geometry.stride(),
            geometry.storage_offset(),
            dtype=geometry.dtype,
            device=source.device,
        )
        self.source, self.geometry = source, geometry
        return self

    def over(self, flat: torch.Tensor) -> torch.Tensor:
        """This view of the parameter's elements."""
        geometry = self.geometry
        flat = flat if flat.dtype == geometry.dtype else _reinterpret(flat, geometry.dtype)
        return flat.as_strided(geometry.shape, geometry.stride(), flat.storage_offset() + geometry.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if (func.is_view or name in _UNMARKED_VIEWS) and isinstance(args[0], StandIn):
            if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
                return func.decompose(*args, **kwargs)  # `reshape` and `to` may or may not copy.
            if name not in ("_conj", "_neg_view"):
                return _view(func, args, kwargs)
        if name in _SHAPE_ONLY:
            return func(args[0].geometry, *args[1:], **{**kwargs, "device": kwargs.get("device") or args[0].device})
        stand_ins = [tensor for tensor in tensors_of(*args, *kwargs.values()) if isinstance(tensor, StandIn)]
        written = [tensor for tensor in written_by(func, args, kwargs) if isinstance(tensor, StandIn)]
        if written or any(tensor.source.what == GRAD for tensor in stand_ins):
            return _run_on_copies(func, args, kwargs, stand_ins, written)
        return _run_in_place(func, args, kwargs, stand_ins)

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
        """For kernels that read through a pointer. It is valid until a later stage's weights are used."""
        source = self.source
        if source.what == GRAD:
            raise ElixirError(f"the gradient of {source.name} is sharded and has no address. Use a .clone() of it")
        with source.engine.agreement.lock:
            slot = source.engine.slots[source.index]
            lease = source.engine.use(slot.store)
            lease.exposed = True
            return self.over(lease.tensor[slot.span]).data_ptr()

    def untyped_storage(self) -> Any:
        raise ElixirError(f"{self.source.name} has no storage of its own. Use a .clone() of it, or model.state_dict()")

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise changed_in_kind(self.source.name)
        if value is not self:
            self.data.copy_(value.detach())


def changed_in_kind(name: str) -> ElixirError:
    return ElixirError(
        f"the shape, dtype and device of {name} are fixed by the plan. Change the model before search() and wrapping"
    )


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
        return StandIn(base.source, result)
    return [StandIn(base.source, part) for part in result]


def _substitute(value: Any, real: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [real.get(id(item), item) for item in value]
    return real.get(id(value), value)


def _call(func: Any, args: Any, kwargs: Any, real: dict[int, torch.Tensor]) -> Any:
    return func(*(_substitute(a, real) for a in args), **{key: _substitute(a, real) for key, a in kwargs.items()})


def _run_in_place(func: Any, args: Any, kwargs: Any, stand_ins: list[StandIn]) -> Any:
    """The usual case: the operator reads weights where they lie."""
    engine = stand_ins[0].source.engine
    if any(tensor.source.engine is not engine for tensor in stand_ins[1:]):
        return _run_on_copies(func, args, kwargs, stand_ins, [])
    with engine.agreement.lock:
        slots = [engine.slots[tensor.source.index] for tensor in stand_ins]
        leases = {store: engine.use(store) for store in sorted({slot.store for slot in slots}, key=lambda s: s.index)}
        if len(leases) > 1 and any(engine.weights.present(store) is not lease for store, lease in leases.items()):
            return _run_on_copies(func, args, kwargs, stand_ins, [])  # They do not fit the cache together.
        real = {id(t): t.over(leases[s.store].tensor[s.span]) for t, s in zip(stand_ins, slots, strict=True)}
        result = _call(func, args, kwargs, real)
        for store, lease in leases.items():
            if any(torch._C._is_alias_of(tensor, lease.tensor) for tensor in tensors_of(result)):  # type: ignore[attr-defined]
                result = pytree.tree_map_only(torch.Tensor, torch.clone, result)
            if store.whole is None:
                lease.used = engine.lanes.compute.mark()
        return result


def _copy_of(source: Source) -> torch.Tensor:
    engine = source.engine
    slot = engine.slots[source.index]
    with engine.agreement.lock:
        if source.what == GRAD:
            return slot.flattened(engine.access.read(slot, GRAD, engine.device)).to(slot.store.dtype)
        lease = engine.use(slot.store)
        flat = lease.tensor[slot.span].clone()
        lease.used = engine.lanes.compute.mark()
        return flat


def _run_on_copies(func: Any, args: Any, kwargs: Any, stand_ins: list[StandIn], written: list[StandIn]) -> Any:
    """Run the operator on whole copies, and write back those that it changed."""
    if written and torch.Tag.inplace_view in func.tags:
        raise changed_in_kind(written[0].source.name)
    copies = {source: _copy_of(source) for source in dict.fromkeys(tensor.source for tensor in stand_ins)}
    before = {tensor.source: copies[tensor.source].clone() for tensor in written}
    real = {id(tensor): tensor.over(copies[tensor.source]) for tensor in stand_ins}
    result = _call(func, args, kwargs, real)
    for source, old in before.items():
        engine, new = source.engine, copies[source]
        slot = engine.slots[source.index]
        if source.what == WEIGHT and slot.store.extra is not None and (kept := new == old).any():
            # Elements that the edit left alone keep their masters.
            new = torch.where(kept, slot.flattened(engine.access.read(slot, WEIGHT, engine.device)), new)
        engine.access.write(slot, source.what, slot.shaped(new))
    originals = {id(real[id(tensor)]): tensor for tensor in written}
    return pytree.tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
