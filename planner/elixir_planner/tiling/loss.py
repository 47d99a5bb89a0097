"""A linear layer and its cross-entropy, computed one token tile at a time so that the logits never exist in full.

The gradient of a sum or a mean is known up to one factor, so it is made in the forward pass, and no matrix product is
repeated. Otherwise backward computes each tile's logits again. That is so for a loss for each token, for a second
backward pass, for fp16, where small gradients survive only if they carry the loss scale from the start, and where the
plan says so.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from .tile_loss import Step, TileLoss

_MAX_ROUNDINGS = 8  # Tiles whose gradients are added up in 16 bits, before that sum goes into one in fp32.


class Linear(NamedTuple):
    """The operands of a linear layer, or their gradients."""

    hidden: Any
    weight: Any
    bias: Any


class HeadTiling(NamedTuple):
    """The fields of a head's `TiledModule`, and its function for one tile."""

    tokens: int
    recomputes: bool
    tile_loss: TileLoss


@dataclass(frozen=True)
class LossSpec:
    """`is_watched` tells whether anyone has asked for the gradient of the logits themselves."""

    tiling: HeadTiling
    steps: tuple[Step, ...]
    ignore_index: int
    reduction: str
    smoothing: float
    is_watched: Callable[[], bool]


def even_tile_tokens(tokens: int, most: int) -> int:
    """The size of tiles that are as few and as even as they can be, so that the last is not a sliver."""
    count = -(-tokens // most)
    return min(-(-tokens // (8 * count)) * 8, most)  # Tensor cores are fastest on multiples of 8.


class _ProductSum:
    """A sum of matrix products, whose rounding error does not grow with their number."""

    def __init__(self) -> None:
        self._recent: Any = None
        self._earlier: torch.Tensor | None = None
        self._count = 0

    def add(self, left: torch.Tensor, right: torch.Tensor) -> None:
        if self._recent is None:
            self._recent = left @ right
        elif self._count % _MAX_ROUNDINGS or self._recent.element_size() > 2:
            torch.addmm(self._recent, left, right, out=self._recent)
        else:
            self._earlier = self._recent.float() if self._earlier is None else self._earlier.add_(self._recent)
            torch.mm(left, right, out=self._recent)
        self._count += 1

    def total(self) -> Any:
        return self._recent if self._earlier is None else self._recent.copy_(self._earlier.add_(self._recent))


def _run_tiles(
    spec: LossSpec, layer: Linear, labels: torch.Tensor, scales: torch.Tensor | None, needed: Linear
) -> tuple[torch.Tensor, Linear]:
    """Each token's loss, and the `needed` gradients of their sum weighted by `scales`."""
    counted = labels != spec.ignore_index
    labels = labels.where(counted, 0)
    scales = None if scales is None else scales.where(counted, 0)
    hidden_grad = layer.hidden.new_empty(layer.hidden.shape) if needed.hidden else None
    losses, weight_grad, bias_grads = [], _ProductSum(), []
    size = even_tile_tokens(len(labels), spec.tiling.tokens)
    with torch.autocast(labels.device.type, enabled=False):
        for start in range(0, len(labels), size):
            rows = slice(start, start + size)
            hidden, row_scales = layer.hidden[rows], None if scales is None else scales[rows]
            loss, grad = spec.tiling.tile_loss(
                functional.linear(hidden, layer.weight, layer.bias),
                labels[rows],
                row_scales,
                spec.steps,
                spec.smoothing,
            )
            losses.append(loss)
            if grad is None:
                continue
            if hidden_grad is not None:
                torch.mm(grad, layer.weight, out=hidden_grad[rows])
            if needed.weight:
                weight_grad.add(grad.t(), hidden)
            if needed.bias:
                bias_grads.append(grad.sum(0, dtype=loss.dtype))
            del grad
        bias_grad = torch.stack(bias_grads).sum(0).to(layer.bias.dtype) if bias_grads else None
        return torch.cat(losses).where(counted, 0), Linear(hidden_grad, weight_grad.total(), bias_grad)


def _token_scales(spec: LossSpec, labels: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """The gradient of each token's loss, given that of the reduced loss."""
    if spec.reduction == "mean":
        grad = grad / (labels != spec.ignore_index).sum()
    return grad.expand(labels.shape)


class _TiledLoss(torch.autograd.Function):
    """`logits` are the deferred result of the layer. They get a gradient only where one is asked for."""

    @staticmethod
    def forward(ctx: Any, spec: LossSpec, logits: torch.Tensor, labels: torch.Tensor, *operands: Any) -> torch.Tensor:
        layer, needed = Linear(*operands), Linear(*ctx.needs_input_grad[3:])
        dtypes = {layer.weight.dtype, logits.dtype, *(step.operand for step in spec.steps if step.kind == "cast")}
        scales = None
        if any(needed) and spec.reduction != "none" and torch.float16 not in dtypes and not spec.tiling.recomputes:
            one = labels.new_ones((), dtype=torch.promote_types(logits.dtype, torch.float32))
            scales = _token_scales(spec, labels, one)
        losses, grads = _run_tiles(
            spec, layer, labels, scales, Linear(False, False, False) if scales is None else needed
        )
        ctx.spec, ctx.grads = spec, None if scales is None else grads
        ctx.save_for_backward(logits, labels, *layer)
        if spec.reduction == "none":
            return losses
        return losses.sum() / (labels != spec.ignore_index).sum() if spec.reduction == "mean" else losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        spec, (logits, labels, *operands) = ctx.spec, ctx.saved_tensors
        grads, ctx.grads = ctx.grads, None
        if torch.is_grad_enabled() or spec.is_watched():
            return None, _logits_grad(spec, logits, labels, grad), None, None, None, None
        if grads is None:
            needed = Linear(*ctx.needs_input_grad[3:])
            _, grads = _run_tiles(spec, Linear(*operands), labels, _token_scales(spec, labels, grad), needed)
            return None, None, None, *grads
        # Without a dimension, a GPU rounds it to the gradients' 16 bits. With one, a CPU widens a copy of those.
        factor = grad if grad.is_cpu else grad.reshape(1)
        return None, None, None, *(None if each is None else each.mul_(factor) for each in grads)


def _logits_grad(spec: LossSpec, logits: torch.Tensor, labels: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """As without tiles, so that it reaches hooks on the logits, and can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        rows = logits.movedim(1, -1).reshape(len(labels), -1).to(grad.dtype)
        loss = functional.cross_entropy(
            rows, labels, ignore_index=spec.ignore_index, reduction=spec.reduction, label_smoothing=spec.smoothing
        )
        (rows_grad,) = torch.autograd.grad(loss, rows, grad, create_graph=create_graph)
    return rows_grad.reshape(logits.movedim(1, -1).shape).movedim(-1, 1).to(logits.dtype)


def tiled_cross_entropy(spec: LossSpec, logits: torch.Tensor, target: torch.Tensor, layer: Linear) -> torch.Tensor:
    """`cross_entropy(logits, target)`. `layer.hidden` has a row for each label, and gives `logits` by `spec.steps`."""
    if not (logits.requires_grad and torch.is_grad_enabled()):
        layer = Linear(*(None if each is None else each.detach() for each in layer))
    loss: torch.Tensor = _TiledLoss.apply(spec, logits, target.reshape(-1), *layer)
    is_widened = torch.is_autocast_enabled(target.device.type)
    loss = loss if is_widened else loss.to(logits.dtype)
    return loss.view(target.shape) if spec.reduction == "none" else loss
