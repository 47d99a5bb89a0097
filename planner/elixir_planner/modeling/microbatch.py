"""Cuts a batch into micro-batches. The search and the runtime share this rule."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils.pytree import map_tensors, snapshot, tensors_in


def batch_size(batch: Any) -> int:
    """The first dimension of the first tensor. Tensors with a first dimension of 1 are passed over, if others exist."""
    lengths = [len(tensor) for tensor in tensors_in(batch) if tensor.dim()]
    return next((length for length in lengths if length != 1), min(len(lengths), 1))


def _listed_samples(value: Any, size: int) -> Any:
    """A list or an array that seems to have an entry for each sample, and is no tensor."""
    if isinstance(value, np.ndarray):
        return value if value.shape[:1] == (size,) else None
    if not isinstance(value, Mapping | list | tuple):
        return None
    if not isinstance(value, Mapping) and len(value) == size and not tensors_in(value):
        return value
    items = value.values() if isinstance(value, Mapping) else value
    return next((found for item in items if (found := _listed_samples(item, size)) is not None), None)


def microbatches_of(batch: Any, count: int) -> list[Any]:
    """Tensors whose first dimension is the batch's are cut along it. What samples share goes whole to every part."""
    if count == 1:
        return [batch]
    size = batch_size(batch)
    if not size:
        raise ElixirError(f"microbatches={count} needs a batch with a tensor to cut along its first dimension")
    for shape in (tuple(tensor.shape) for tensor in tensors_in(batch) if tensor.shape[:1] not in ((), (1,), (size,))):
        if shape != shape[:1] * 2:  # A square is an attention mask.
            raise ElixirError(
                f"microbatches={count} cuts a batch along its first dimension, of {size}, and it has a tensor of shape "
                f"{shape}. Stack the samples along that dimension, and give what they share a first dimension of 1"
            )
    if (listed := _listed_samples(batch, size)) is not None:
        raise ElixirError(
            f"microbatches={count} cuts tensors only, and the batch has a {type(listed).__name__} with an entry for "
            "each sample. Make it a tensor, or leave it out"
        )
    if size % count:
        raise ElixirError(
            f"a batch of {size} does not divide into microbatches={count} equal parts. "
            f"Give a batch that is a multiple of {count} along its first dimension, or another microbatches="
        )

    def part(tensor: torch.Tensor, number: int) -> torch.Tensor:
        if tensor.shape[:1] != (size,):
            return tensor
        view = tensor.narrow(0, number * size // count, size // count)
        return view if view.requires_grad else view.data  # An edit of one part must not count against the others.

    return [snapshot(map_tensors(batch, lambda tensor: part(tensor, number))) for number in range(count)]  # noqa: B023
