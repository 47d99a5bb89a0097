"""One rank's part of a tensor, read and written in tiles so that no whole copy is ever needed."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from ..core.access import WEIGHT
from ..core.engine import Engine
from ..core.store import Slot

TILE_NUMEL = 2**20


class Box(NamedTuple):
    """A block of a tensor that is also one stretch of its memory."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    span: slice


class Part(NamedTuple):
    """`span` and the functions count elements in memory order, which the strides of `meta` give."""

    meta: torch.Tensor
    span: slice
    read: Callable[[slice], torch.Tensor]
    write: Callable[[slice, torch.Tensor], object]

    def boxes(self) -> Iterator[Box]:
        shape, strides = self.meta.shape, self.meta.stride()
        inner_first = sorted((dim for dim, size in enumerate(shape) if size > 1), key=strides.__getitem__)
        start = self.span.start
        while start < self.span.stop:
            room, numel = min(self.span.stop - start, TILE_NUMEL), 1
            offsets = [start // stride % size if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
            sizes = [1] * len(shape)
            for dim in inner_first:
                sizes[dim] = min(shape[dim] - offsets[dim], room // numel)
                numel *= sizes[dim]
                if sizes[dim] < shape[dim]:
                    break
            yield Box(tuple(offsets), tuple(sizes), slice(start, start + numel))
            start += numel

    def shaped(self, box: Box, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(box.sizes, self.meta.stride())


def tiles(span: slice) -> Iterator[slice]:
    return (slice(start, min(start + TILE_NUMEL, span.stop)) for start in range(span.start, span.stop, TILE_NUMEL))


def narrow(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))]


def whole_part(tensor: torch.Tensor) -> Part:
    """All of an ordinary tensor. Writes reach it only if it is contiguous."""
    flat = tensor.detach().reshape(-1)
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return Part(meta, slice(0, len(flat)), lambda span: flat[span].to("cpu", copy=True), flat.__setitem__)


def _window(slot: Slot, span: slice) -> Slot:
    """A stretch of a parameter, posing as a parameter."""
    meta = torch.empty(span.stop - span.start, dtype=slot.meta.dtype, device="meta")
    window = dataclasses.replace(slot, offset=slot.offset + span.start, meta=meta, is_bound=False, short=None)
    if slot.has_strayed():
        window.is_bound, window.parameter = True, slot.flattened(slot.parameter.detach())[span]
    return window


def read_span(engine: Engine, slot: Slot, what: int, span: slice) -> torch.Tensor:
    """A copy of elements that this rank owns."""
    window = _window(slot, span)
    if slot.short is not None:
        short = slot.short - (span.start - slot.part.start)
        window.short = short[(short >= 0) & (short < span.stop - span.start)]
    flat = torch.empty(span.stop - span.start, dtype=engine.access.dtype(slot, what), device="cpu")
    engine.access.read_piece(window, what, flat)
    return flat


def _write_span(engine: Engine, slot: Slot, what: int, span: slice, flat: torch.Tensor) -> None:
    window = _window(slot, span)
    engine.access.put(window, what, flat)
    if window.short is not None:
        short = window.short + (span.start - slot.part.start)
        slot.short = short if slot.short is None else torch.cat([slot.short, short])


def _part(engine: Engine, slot: Slot, what: int, span: slice) -> Part:
    meta = torch.empty_like(slot.meta, dtype=engine.access.dtype(slot, what))
    return Part(meta, span, partial(read_span, engine, slot, what), partial(_write_span, engine, slot, what))


def part_to_save(engine: Engine, slot: Slot, what: int) -> Part:
    """Ranks that all hold a chunk share the work of writing it."""
    share, rank = slot.store.chunk.numel // engine.peers.size, engine.peers.rank
    return _part(engine, slot, what, slot.overlap(slice(rank * share, (rank + 1) * share))[1])


def part_to_load(engine: Engine, slot: Slot, what: int) -> Part:
    """Call `outdate` before writing a weight's part."""
    replicated = what == WEIGHT and slot.store.is_plain  # No fetch will ever bring the other ranks' pieces.
    return _part(engine, slot, what, slice(0, slot.meta.numel()) if replicated else slot.part)


def outdate(engine: Engine, slot: Slot) -> None:
    """A weight is about to be replaced. Ranks that own none of it must know that too."""
    slot.store.settle()
    slot.reclaim()
    slot.short = None
    engine.weights.outdate(slot.store)
    torch.autograd.graph.increment_version(slot.parameter)
