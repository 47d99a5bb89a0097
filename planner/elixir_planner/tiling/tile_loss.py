"""The cross-entropy of one token tile and its gradient, as a pure function that torch.compile can fuse.

A step is something element-wise that the model does to its logits before the loss, such as a cast or a soft cap. The
derivatives are written out, because `autograd.grad` ends a compiled graph and `torch.func` refuses to run under hooks
on saved tensors.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import functional


class Step(NamedTuple):
    """`operand` is a dtype for "cast", and the bounds of the classes that stay for "slice".

    For "add", "mul" and "div", it is a number, or a tensor that is the same for every token and needs no gradient.
    """

    kind: Literal["cast", "slice", "add", "mul", "div", "tanh"]
    operand: Any = None


def _transform(step: Step, logits: torch.Tensor) -> torch.Tensor:
    if step.kind == "cast":
        return logits.to(step.operand)
    if step.kind == "slice":
        return logits[:, step.operand[0] : step.operand[1]]
    if step.kind == "add":
        return torch.add(logits, step.operand)
    if step.kind == "mul":
        return torch.mul(logits, step.operand)
    if step.kind == "div":
        return torch.div(logits, step.operand)
    return logits.tanh()


def _differentiate(step: Step, grad: torch.Tensor, classes: int, result: torch.Tensor | None) -> torch.Tensor:
    """The gradient of a step's input, which had `classes` columns. Only "tanh" needs its `result`."""
    if step.kind == "slice":
        return functional.pad(grad, (step.operand[0], classes - step.operand[1]))
    if step.kind == "tanh":
        return torch.ops.aten.tanh_backward(grad, result)  # type: ignore[no-any-return]
    return _transform(step, grad) if step.kind in ("mul", "div") else grad


def tile_loss(
    logits: torch.Tensor, labels: torch.Tensor, scales: torch.Tensor | None, steps: tuple[Step, ...], smoothing: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The loss of each row of `logits` after `steps`, and the gradient of those losses' sum, weighted by `scales`.

    Every label is a class. Without `scales`, there is no gradient.
    """
    history = []
    for step in steps:
        dtype, classes = logits.dtype, logits.shape[1]
        logits = _transform(step, logits)
        history.append((step, dtype, classes, logits if step.kind == "tanh" else None))
    loss_dtype, index = logits.dtype, labels[:, None]
    logits = logits.contiguous()  # log_softmax would copy a slice itself, and hold the whole meanwhile.
    logits = logits.log_softmax(1, dtype=torch.promote_types(loss_dtype, torch.float32))
    losses = -logits.gather(1, index)[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logits.mean(1)
    if scales is None:
        return losses, None
    grad = logits.exp_()
    del logits
    if torch.compiler.is_compiling():  # A comparison fuses with its neighbours, and a scatter does not.
        grad = torch.where(torch.arange(grad.shape[1], device=grad.device) == index, grad - (1 - smoothing), grad)
    else:
        grad.scatter_(1, index, grad.gather(1, index) - (1 - smoothing))
    if smoothing:
        grad.sub_(smoothing / grad.shape[1])
    grad = grad.mul_(scales[:, None]).to(loss_dtype)
    for step, dtype, classes, result in reversed(history):
        grad = _differentiate(step, grad, classes, result).to(dtype)
    return losses, grad


TileLoss = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor | None, tuple[Step, ...], float], tuple[torch.Tensor, torch.Tensor | None]
]
