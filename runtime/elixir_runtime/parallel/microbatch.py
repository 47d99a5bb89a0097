"""Accumulates the gradients of micro-batches that run one after the other."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

RunForward = Callable[[Any], torch.Tensor]  # It calls the model on a micro-batch, and returns the loss.


def accumulate(model: Any, batches: list[Any], run_forward: RunForward) -> torch.Tensor:
    """Add the gradient of the micro-batches' mean loss, and return that loss."""
    losses: list[torch.Tensor] = []
    for batch in batches:
        with nullcontext() if len(losses) == len(batches) - 1 else model.no_sync():
            loss = run_forward(batch)
            if torch.is_grad_enabled():
                model.backward(loss if len(batches) == 1 else loss / len(batches))
        losses.append(loss.detach())
    return losses[0] if len(losses) == 1 else torch.stack(losses).mean()
