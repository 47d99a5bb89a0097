"""The copies that deferred logits keep of a head's weights. The micro-batches of a group share one.

A copy has rows of zeros after the head's own, up to a multiple of 8. Matrix products on an H100 are six times slower
without them, as for GPT-2's 50,257 classes or any vocabulary to which a padding token was added.
"""

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from elixir_planner.utils.torch_compat import FakeTensor
from elixir_planner.utils.units import round_up

_ALIGN_ROWS = 8
_shared = contextvars.ContextVar[dict[object, torch.Tensor] | None]("shared_copies", default=None)


class _Alias(torch.autograd.Function):
    """Has the values of a copy, and passes its gradient on to the weight."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.rows = len(weight)
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:  # type: ignore[override]
        if grad is None or len(grad) == ctx.rows:
            return grad, None
        # Autograd adds the other micro-batches' gradients in place only if this one is no view.
        return grad[: ctx.rows] if grad.requires_grad else grad[: ctx.rows].detach(), None


def padded_to(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """With rows of zeros after its own."""
    added = rows - len(tensor)
    return functional.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, added)) if added else tensor


def is_ordinary(tensor: torch.Tensor) -> bool:
    """A subclass may have a product of its own."""
    return type(tensor) in (torch.Tensor, FakeTensor)


def padded_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (round_up(shape[0], _ALIGN_ROWS), *shape[1:]) if shape else ()


@contextmanager
def sharing_copies() -> Iterator[None]:
    """No weight may change inside."""
    copies: dict[object, torch.Tensor] = {}
    token = _shared.set(copies)
    try:
        yield
    finally:
        copies.clear()
        _shared.reset(token)


def copy_of(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """It is of use only if it `is_ordinary`."""
    copies, base = _shared.get(), weight if weight._base is None else weight._base
    if copies is None or not (isinstance(base, nn.Parameter) and base.is_leaf):
        copies = {}
    key = id(base), weight.shape, weight.stride(), weight.storage_offset(), dtype
    if key not in copies:
        copy = weight.detach().to(dtype, copy=True)
        if not is_ordinary(copy):
            return copy
        copies[key] = padded_to(copy, padded_shape(copy.shape)[0])
    return _Alias.apply(weight, copies[key])  # type: ignore[no-any-return]
