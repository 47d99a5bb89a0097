"""Packs the tensors that cross a pipeline boundary into one buffer, and their gradients likewise."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from elixir_planner.utils.dtypes import dtype_named
from elixir_planner.utils.units import round_up

from .remote_tensor import TensorMeta

BufferLayout = list[tuple[TensorMeta, bool]]  # The tensors that cross a boundary, and whether each needs a gradient.
ALIGN_BYTES = 16


@dataclass
class Graded:
    """Which tensors of a buffer have a gradient in this backward pass.

    Zeros cannot stand for a missing gradient, since an optimizer skips a weight that has none.
    """

    flags: list[bool] | None = None


def buffer_numel(layout: BufferLayout) -> int:
    sizes = (math.prod(shape) * dtype_named(dtype).itemsize for (shape, _, dtype), _ in layout)
    return max(sum(round_up(size, ALIGN_BYTES) for size in sizes), ALIGN_BYTES) // 4


def _views(packed: torch.Tensor, layout: BufferLayout) -> list[torch.Tensor]:
    views, start = [], 0
    for (shape, strides, name), _ in layout:
        size = math.prod(shape) * dtype_named(name).itemsize
        views.append(packed.view(torch.uint8)[start : start + size].view(dtype_named(name)).as_strided(shape, strides))
        start += round_up(size, ALIGN_BYTES)
    return views


def _packed(tensors: Any, layout: BufferLayout, device: torch.device) -> torch.Tensor:
    packed = torch.zeros(buffer_numel(layout), dtype=torch.float32, device=device)
    for view, tensor in zip(_views(packed, layout), tensors, strict=True):
        if tensor is not None:
            view.copy_(tensor)
    return packed


class Pack(torch.autograd.Function):
    """One buffer of raw bytes goes each way, whatever the tensors' number and dtypes. It always needs a gradient."""

    @staticmethod
    def forward(ctx: Any, layout: BufferLayout, graded: Graded, received: torch.Tensor, *tensors: torch.Tensor) -> Any:
        ctx.layout, ctx.graded = layout, graded
        return _packed(tensors, layout, received.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        views = zip(_views(grad, ctx.layout), ctx.graded.flags or [needed for _, needed in ctx.layout], strict=True)
        return None, None, None, *(view.clone() if has_grad else None for view, has_grad in views)


class Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: BufferLayout, graded: Graded, packed: torch.Tensor) -> Any:
        ctx.layout, ctx.graded, ctx.device = layout, graded, packed.device
        ctx.set_materialize_grads(False)
        tensors = [view.clone() for view in _views(packed, layout)]
        ctx.mark_non_differentiable(*(t for t, (_, needed) in zip(tensors, layout, strict=True) if not needed))
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        ctx.graded.flags = [grad is not None for grad in grads]
        return None, None, _packed(grads, ctx.layout, ctx.device)
