"""What a stand-in stands for, and how operators that cannot run on the cache run on whole copies of it."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from elixir_planner.errors import ElixirError
from elixir_runtime.memory.flat_param import ParamSlot

from .param_io import GRAD, WEIGHT

if TYPE_CHECKING:
    from .engine import Engine
    from .lazy_tensor import LazyTensor


class Source:
    """The weight or the gradient of one parameter. It plays the part of a storage: all views share it.

    Note [Retired sources]: `p.data = x` and `p.grad = None` leave the old storage to whoever still holds it, as in
    `backup = p.data`. Here the parameter gets a new source, and the old one, if it is still held, keeps a copy.
    """

    def __init__(self, engine: "Engine", slot: ParamSlot, what: int) -> None:
        self._engine, self.index, self.name, self.what = weakref.ref(engine), slot.index, slot.name, what
        self.device, self.dtype = engine.device, slot.meta.dtype
        self.kept: torch.Tensor | None = None  # Flat and on the CPU. For weights, the masters.
        self.is_fetched = what == WEIGHT  # Operators can read it in the cache.

    @property
    def engine(self) -> "Engine":
        engine = self._engine()
        if engine is None or engine.closed:
            raise ElixirError(f"{self.name} has no data: its ElixirModule is closed. Call unwrap() in place of close()")
        return engine

    @property
    def slot(self) -> ParamSlot:
        return self.engine.slots[self.index]

    def successor(self) -> "Source":
        return Source(self.engine, self.slot, self.what)

    def retire(self) -> None:
        self.kept, self.is_fetched = self.slot.flattened(self.engine.access.read(self.slot, self.what)), False

    def copy(self) -> torch.Tensor:
        """All the elements, flat and on the device."""
        if self.kept is not None:
            return self.kept.to(self.device, self.dtype, copy=True)
        engine, slot = self.engine, self.slot
        with engine.negotiator.lock:
            if self.what == GRAD:
                return slot.flattened(engine.access.read(slot, GRAD, self.device)).to(self.dtype)
            allocation = engine.use(slot.flat_param)
            flat = allocation.tensor[slot.span].clone()
            allocation.used = engine.streams.compute.record_event()
            return flat

    def write_back(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Elements that an edit left alone keep their masters, or the precision that the loss scale gives them."""
        if self.kept is not None:
            self.kept = torch.where((new == old).cpu(), self.kept, new.cpu())
            return
        access, slot = self.engine.access, self.slot
        if access.dtype(slot, self.what) != self.dtype and (same := new == old).any():
            new = torch.where(same, slot.flattened(access.read(slot, self.what, self.device)), new)
        access.write(slot, self.what, slot.shaped(new))


def _substitute(value: Any, real: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [real.get(id(item), item) for item in value]
    return real.get(id(value), value)


def call(func: Any, args: Any, kwargs: Any, real: dict[int, torch.Tensor]) -> Any:
    """`real` has a tensor for the id of each stand-in."""
    return func(*(_substitute(a, real) for a in args), **{key: _substitute(a, real) for key, a in kwargs.items()})


def run_on_copies(
    func: Any, args: Any, kwargs: Any, lazy_tensors: list["LazyTensor"], written: list["LazyTensor"]
) -> Any:
    """Run the operator on whole copies, and write back those that it changed."""
    copies = {source: source.copy() for source in dict.fromkeys(tensor.source for tensor in lazy_tensors)}
    before = {tensor.source: copies[tensor.source].clone() for tensor in written}
    real = {id(tensor): tensor.over(copies[tensor.source]) for tensor in lazy_tensors}
    result = call(func, args, kwargs, real)
    if func.namespace == "c10d" and written:  # A collective fills its tensors after it has returned.
        for work in pytree.tree_leaves(result):
            if isinstance(work, torch.ScriptObject) and (pending := dist.Work.unbox(work)) is not None:
                pending.wait()
    for source, old in before.items():
        source.write_back(old, copies[source])
    originals = {id(real[id(tensor)]): tensor for tensor in written}
    return pytree.tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
