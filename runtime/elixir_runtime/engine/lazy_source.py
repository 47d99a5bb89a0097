"""What a lazy tensor stands for, and what it needs in order to get its data."""

import weakref
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from elixir_planner.errors import ElixirError
from elixir_runtime.memory.buffer_pool import Allocation
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot
from elixir_runtime.memory.streams import Streams

from .param_io import GRAD, WEIGHT, ParamIO


class ParamProvider(Protocol):
    """All that lazy tensors and loans use of the engine."""

    closed: bool
    device: torch.device
    slots: list[ParamSlot]
    streams: Streams
    access: ParamIO

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Must be held from `use` until the work on its result has been queued."""

    @property
    def backward_passes(self) -> int:
        """How many have started."""

    def use(self, flat_param: FlatParam) -> Allocation:
        """The chunk's full weights on the device, ready for the current stream."""

    def holds(self, flat_param: FlatParam, allocation: Allocation) -> bool:
        """Whether an earlier result of `use` still has that chunk's weights."""


class Source:
    """The weight or the gradient of one parameter. To lazy tensors it is what a storage is: all views share it.

    Note [Retired sources]: on a plain model, `p.data = x` and `p.grad = None` leave the old storage to whoever still
    holds it, as after `backup = p.data`. Here there is only one place for the values, in the shards. So the
    parameter gets a new source, and the old one, if anything still refers to it, is retired: it takes a copy of the
    values before they are overwritten.
    """

    def __init__(self, provider: ParamProvider, slot: ParamSlot, what: int) -> None:
        self._provider, self.index, self.name, self.what = weakref.ref(provider), slot.index, slot.name, what
        self.device, self.dtype = provider.device, slot.meta.dtype
        self.kept: torch.Tensor | None = None  # Flat and on the CPU. For weights, the masters.
        self.is_fetched = what == WEIGHT  # Operators can read it in the buffer pool.

    @property
    def provider(self) -> ParamProvider:
        provider = self._provider()
        if provider is None or provider.closed:
            raise ElixirError(f"{self.name} has no data: its ElixirModule is closed. Call unwrap() in place of close()")
        return provider

    @property
    def slot(self) -> ParamSlot:
        return self.provider.slots[self.index]

    def cannot_repoint(self) -> ElixirError:
        """For `tensor.data = x` on anything but the parameter itself or its gradient."""
        return ElixirError(f"a view of {self.name} cannot be pointed at other data. Use a .clone() of it")

    def successor(self) -> "Source":
        """A new source for the same tensor. Each step makes one for each gradient, so it skips the constructor."""
        successor = object.__new__(Source)
        successor.__dict__ = self.__dict__.copy()
        return successor

    def retire(self) -> None:
        self.kept, self.is_fetched = self.slot.flattened(self.provider.access.read(self.slot, self.what)), False

    def copy(self) -> torch.Tensor:
        """All the elements, flat and on the device."""
        if self.kept is not None:
            return self.kept.to(self.device, self.dtype, copy=True)
        provider, slot = self.provider, self.slot
        with provider.lock:
            if self.what == GRAD:
                return slot.flattened(provider.access.read(slot, GRAD, self.device)).to(self.dtype)
            allocation = provider.use(slot.flat_param)
            flat = allocation.tensor[slot.span].clone()
            allocation.used = provider.streams.compute.record_event()
            return flat

    def write_back(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Store `new`, an edited version of `old`, which came from `copy`.

        Elements that the edit left alone keep their master weights, or the precision that the loss scale gives them.
        """
        if self.kept is not None:
            self.kept = torch.where((new == old).cpu(), self.kept, new.cpu())
            return
        access, slot = self.provider.access, self.slot
        if access.dtype(slot, self.what) != self.dtype and (same := new == old).any():
            new = torch.where(same, slot.flattened(access.read(slot, self.what, self.device)), new)
        access.write(slot, self.what, slot.shaped(new))
