"""Stretches of a parameter's elements, for work that goes through a large parameter one tile at a time."""

import dataclasses
import functools

import torch

from elixir_runtime.memory.flat_param import ParamSlot

from .engine import Engine


@functools.lru_cache(256)
def meta_tensor(shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: torch.dtype) -> torch.Tensor:
    """Shared by all who ask for the same. Without strides it is contiguous."""
    if strides is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def window_of(slot: ParamSlot, span: slice) -> ParamSlot:
    """A stretch of a parameter, posing as a parameter."""
    meta = meta_tensor((span.stop - span.start,), None, slot.meta.dtype)
    window = dataclasses.replace(slot, offset=slot.offset + span.start, meta=meta, is_bound=False, clamped=None)
    if slot.is_repointed():
        window.is_bound, window.parameter = True, slot.flattened(slot.parameter.detach())[span]
    return window


def own_span(engine: Engine, slot: ParamSlot) -> slice:
    """Data ranks that all hold a chunk share the work on it."""
    numel, rank = slot.flat_param.chunk.numel // engine.comm.size, engine.comm.rank
    return slot.overlap(slice(rank * numel, (rank + 1) * numel))[1]
