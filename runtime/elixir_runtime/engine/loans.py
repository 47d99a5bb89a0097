"""Makes ordinary tensors of lazy weights, as torch.compile and kernels with pointers need.

A loan is a storage of its own over one weight's bytes, where they lie on the device. It lives as long as any tensor
that views it, and the buffer pool overwrites nothing under a living loan. So a loan is never wrong, however far the
step strays from the schedule.

Loans are normally in use only during the block's call. What autograd saves of one is only its place in the weight, and
backward borrows again, wherever the chunk lies by then.

The micro-batches of a group ask for the same loans one after the other, so the lender holds on to idle ones. The
buffer pool recalls those before it takes their memory, and so they never stand in the way of a fetch.
"""

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from elixir_planner.utils.torch_compat import in_backward, storage_id
from elixir_runtime.memory.buffer_pool import Allocation
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot, changed_in_kind
from elixir_runtime.utils.observability import logger
from elixir_runtime.utils.torch_compat import has_grad_hooks, outside_modes, run_first_in_backward

from .lazy_source import ParamProvider

_LAZY_ATTRIBUTES = ("source", "geometry", "_is_planned")
_DATA: Any = torch.Tensor.data


class Place(NamedTuple):
    """A view of a weight, without its memory."""

    slot: ParamSlot
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, slot: ParamSlot, view: torch.Tensor) -> "Place":
        return cls(slot, view.dtype, int(view.storage_offset()), view.shape, view.stride())

    def over(self, loan: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device=loan.device).set_(loan, self.offset, self.shape, self.stride)


class LentParameter(nn.Parameter):
    """An edit through a loan's `data` counts as an edit, and so is noticed.

    A persistent weight may have this class too. It was lent from nothing, and its `data` is any parameter's.
    """

    @property
    def data(self) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling() or hasattr(self, "lent_from"):  # Dynamo detaches any parameter so.
            return self.detach()
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _repoint(self, value)


@torch.compiler.disable
def _repoint(weight: torch.Tensor, value: torch.Tensor) -> None:
    """A copy into the weight would overwrite what `backup = weight.data` still shows."""
    if (value.shape, value.dtype, value.device) != (weight.shape, weight.dtype, weight.device):
        raise changed_in_kind("a block's weight")
    _DATA.__set__(weight, value)


class _Lend(torch.autograd.Function):
    """Has the loan's values, and passes its gradient on to the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, view: Callable[[], torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return view()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return grad, None


def is_shared_loan(node: Any) -> bool:
    """Whether this autograd node only passes on to a parameter the sum of what several calls give one loan."""
    return hasattr(node, "is_shared_loan")


class Lease:
    """The loans of one block's weights, as parameters. It serves calls of that block that follow each other."""

    def __init__(self, block: str, terms: object) -> None:
        self.block, self.terms = block, terms  # A call with other terms needs another lease.
        self.parameters: dict[ParamSlot, torch.Tensor] = {}
        self.slots: dict[int, ParamSlot] = {}  # By the id of the loan.
        self.allocations: list[Allocation] = []  # One for each chunk, in the order of their use.
        self.has_raised = False  # Then a traceback may hold its loans for a while.
        self._states: list[tuple[int, int]] = []

    def add(self, slot: ParamSlot, lent: torch.Tensor) -> None:
        loan_id = storage_id(lent)
        self.parameters[slot], self.slots[loan_id] = lent, slot
        self._states.append((lent._version, loan_id))

    def copy_attributes(self) -> None:
        """Those that the user gave the real parameters."""
        for slot, lent in self.parameters.items():
            lent.__dict__ = {key: value for key, value in vars(slot.parameter).items() if key not in _LAZY_ATTRIBUTES}
            lent.lent_from = slot.parameter  # type: ignore[attr-defined]  # For a part that runs in token tiles.

    def edited(self) -> ParamSlot | None:
        for (slot, lent), state in zip(self.parameters.items(), self._states, strict=True):
            if (lent._version, storage_id(lent)) != state:
                return slot
        return None

    def end(self) -> list[tuple[ParamSlot, "weakref.ref[torch.UntypedStorage]"]]:
        """Returns the loans that something else still holds."""
        loans = [(slot, weakref.ref(lent.untyped_storage())) for slot, lent in self.parameters.items()]
        self.parameters.clear()
        self.slots.clear()
        if not self.has_raised and any(loan() is not None for _, loan in loans):
            gc.collect()
        return [(slot, loan) for slot, loan in loans if loan() is not None]


class Lender:
    """Makes one engine's loans, holds the idle ones, and looks after those that a block has kept.

    Note [Shared gradients]: autograd adds up the gradients of a lease's calls before they reach the parameter. If the
    weight gets gradients from elsewhere too, that is a second sum, for which the plan has no room. So in the forward
    pass each call gets a lease of its own if a weight is `tied`, or has ever had two leases before one backward pass.
    """

    def __init__(self, provider: ParamProvider, tied: Iterable[ParamSlot]) -> None:
        self._provider = provider
        self._kept: list[tuple[ParamSlot, weakref.ref[torch.UntypedStorage]]] = []
        self._places: dict[ParamSlot, Place] = {}
        self._idle: Lease | None = None
        self._views: dict[Allocation, dict[Place, torch.Tensor]] = {}  # Those that backward has asked for.
        self._unshared = set(tied)
        self._leased_before_pass: dict[ParamSlot, int] = {}  # The number of backward passes at its last lease.
        self.is_lending = True
        self.count = 0

    @outside_modes
    def _borrow(self, allocation: Allocation, place: Place) -> torch.Tensor:
        span, size = place.slot.span, place.slot.meta.element_size()
        self.count += 1
        return place.over(allocation.lend(span.start * size, span.stop * size, self._recall))

    def view(self, place: Place) -> torch.Tensor:
        """For backward, which has no use for a parameter."""
        with self._provider.lock:
            allocation = self._provider.use(place.slot.flat_param)
            views = self._views.setdefault(allocation, {})
            if (view := views.get(place)) is None:
                view = views[place] = self._borrow(allocation, place)
            return view

    def lease(self, block: str, slots: list[ParamSlot]) -> Lease:
        """For one call, after which it must go to `take_back`."""
        is_forward = not in_backward()
        terms = (is_forward, self._provider.backward_passes, slots, [slot.parameter.requires_grad for slot in slots])
        with self._provider.lock:
            lease = self._renew(block, terms, slots) if not is_forward or self._unshared.isdisjoint(slots) else None
            if lease is None:
                self._end_idle()
                lease = self._new_lease(block, terms, slots)
                if is_forward and torch.is_grad_enabled():
                    self._note_forward_lease(slots)
        lease.copy_attributes()
        return lease

    def _renew(self, block: str, terms: object, slots: list[ParamSlot]) -> Lease | None:
        """The idle lease, if it suits. It stays idle during the fetches, any of which may recall it."""
        lease = self._idle
        if lease is None or lease.block != block or lease.terms != terms:
            return None
        chunks = dict.fromkeys(slot.flat_param for slot in slots)
        if list(map(self._provider.use, chunks)) != lease.allocations or self._idle is not lease:
            return None
        if any(map(has_grad_hooks, lease.parameters.values())):  # They are for the gradient of one call.
            return None
        self._idle = None
        for lent in lease.parameters.values():
            if (node := lent.grad_fn) is not None:
                node.is_shared_loan = True  # type: ignore[attr-defined]
        return lease

    def _new_lease(self, block: str, terms: object, slots: list[ParamSlot]) -> Lease:
        lease, allocations = Lease(block, terms), dict[FlatParam, Allocation]()
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad():
            for slot in slots:
                if slot.flat_param not in allocations:  # Its first loan then keeps the chunk where it is.
                    allocations[slot.flat_param] = self._provider.use(slot.flat_param)
                lease.add(slot, self._parameter(slot, allocations[slot.flat_param]))
        lease.allocations += allocations.values()
        return lease

    def _parameter(self, slot: ParamSlot, allocation: Allocation) -> torch.Tensor:
        place = self._places.get(slot) or self._places.setdefault(slot, Place.of(slot, slot.meta))
        lent = _Lend.apply(slot.parameter, lambda: self._borrow(allocation, place))
        if lent.grad_fn is not None:
            run_first_in_backward(lent.grad_fn)  # Else a block's gradients would all wait for its last.
        lent.__class__ = LentParameter
        return lent  # type: ignore[no-any-return]

    def _note_forward_lease(self, slots: list[ParamSlot]) -> None:
        """See Note [Shared gradients]."""
        passes = self._provider.backward_passes
        self._unshared.update(slot for slot in slots if self._leased_before_pass.get(slot) == passes)
        self._leased_before_pass.update(dict.fromkeys(slots, passes))

    def take_back(self, lease: Lease) -> ParamSlot | None:
        """After a call. Returns a weight whose loan has been edited, if there is one."""
        with self._provider.lock:
            self._end_idle()
            self._idle, edited = lease, lease.edited()
            if edited is not None:
                lease.has_raised = True
                self._end_idle()
        return edited

    def turn_to(self, block: str) -> None:
        """Before a block's call: `is_lending` then accounts for what other blocks have kept."""
        with self._provider.lock:
            if self._idle is not None and self._idle.block != block:
                self._end_idle()

    def _end_idle(self) -> None:
        """If the block has kept a loan, lending ends, since each would pin a chunk's memory."""
        lease, self._idle = self._idle, None
        if lease is None:
            return
        self._kept += (kept := lease.end())
        if kept and self.is_lending and not lease.has_raised:
            logger.warning(
                "%s keeps %s, or a view of it, beyond its own call. From now on blocks get lazy weights, which are "
                "slower and compile only in part. Keep a .clone() instead",
                lease.block,
                kept[0][0].name,
            )
            self.is_lending = False

    def _recall(self, allocation: Allocation) -> None:
        self._views.pop(allocation, None)
        if self._idle is not None and allocation in self._idle.allocations:
            self._end_idle()

    def release(self) -> None:
        """End all idle loans."""
        with self._provider.lock:
            self._views.clear()
            self._end_idle()

    def refresh(self) -> None:
        """Before a forward pass: a view that a block has kept must show the weight's present values."""
        self.release()
        self._kept = [(slot, loan) for slot, loan in self._kept if loan() is not None]
        for slot, loan in self._kept:
            if (storage := loan()) is not None:
                Place.of(slot, slot.meta).over(storage).copy_(slot.parameter.detach())
