"""What a stand-in stands for, and how operators that cannot run on the cache run on whole copies of it."""

import weakref
from typing import TYPE_CHECKING

import torch

from elixir_planner.errors import ElixirError
from elixir_runtime.memory.flat_param import ParamSlot

from .param_io import GRAD, WEIGHT

if TYPE_CHECKING:
    from .engine import Engine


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
