"""Writes one rank's parts of tensors as boxes in a safetensors file, and fills other parts from such boxes.

The cost of each box is kept low, since a model may have tens of thousands of small tensors. That is why
torch.distributed.checkpoint plans neither direction, although it can read the result.
"""

import functools
import math
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from elixir_planner.errors import ElixirError
from elixir_planner.utils.dtypes import dtype_named
from elixir_runtime.engine.spans import meta_tensor

from . import manifest
from .paths import folder_named
from .safetensors_io import TensorFile, write_file
from .shard_io import Box, Part, Piece, narrow

_KEPT_BYTES = 2**25  # Of small boxes that have been verified, so that they need not be read again.
_SMALL_BYTES = 2**14


def _entry_name(key: str, offsets: Sequence[int]) -> str:
    return f"{key}@{','.join(map(str, offsets))}"


def _checksum(tile: torch.Tensor) -> int:
    """Of the bytes of a contiguous tensor."""
    flat = tile.resolve_conj().resolve_neg().as_strided((tile.numel(),), (1,))
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


class Writer:
    """Writes one rank's file."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts = parts
        self._copies: list[torch.Tensor] = []  # Last first.

    def copy_all(self) -> None:
        """Take every tile now, so that training may go on. Each is freed once it is written."""
        self._copies = list(self._read_tiles())[::-1]

    def drop_copies(self) -> None:
        self._copies = []

    def _read_tiles(self) -> Iterator[torch.Tensor]:
        for part in self._parts.values():
            for box, pieces in part.tiling():
                tile = part.shaped(box, part.read(box.span))
                for piece in pieces:
                    yield tile if piece.sizes == box.sizes else narrow(tile, piece.within, piece.sizes).clone()

    def save(self, data: Path, rank: int) -> dict[str, list[Any]]:
        """Returns the boxes of each tensor, as the manifest lists them."""
        entries = [(key, piece) for key, part in self._parts.items() for _, cut in part.tiling() for piece in cut]
        metas = {
            _entry_name(key, p.offsets): meta_tensor(p.sizes, None, self._parts[key].meta.dtype) for key, p in entries
        }
        tiles = (self._copies.pop() for _ in entries) if self._copies else self._read_tiles()
        boxes: dict[str, list[Any]] = {}

        def contents() -> Iterator[list[torch.Tensor]]:
            for (key, piece), tile in zip(entries, tiles, strict=True):
                tile = tile.contiguous()
                boxes.setdefault(key, []).append((piece.offsets, piece.sizes, rank, _checksum(tile)))
                yield [tile]

        data.mkdir(parents=True, exist_ok=True)
        write_file(manifest.rank_file(data, rank), metas, contents())
        return boxes


class Overlap(NamedTuple):
    """A block that lies at `source` in the stored box number `stored`, and at `target` in the box to be filled."""

    stored: int
    source: tuple[int, ...]
    target: tuple[int, ...]
    sizes: tuple[int, ...]


def _overlaps(piece: Piece, stored_boxes: list[Any]) -> Iterator[Overlap]:
    for number, (offsets, sizes, _, _) in enumerate(stored_boxes):
        source, target, shared = [], [], []
        for start, size, stored_start, stored_size, within in zip(
            piece.offsets, piece.sizes, offsets, sizes, piece.within, strict=True
        ):
            first = max(start, stored_start)
            if (length := min(start + size, stored_start + stored_size) - first) <= 0:
                break
            source.append(first - stored_start)
            target.append(first - start + within)
            shared.append(length)
        else:
            yield Overlap(number, tuple(source), tuple(target), tuple(shared))


Reads = list[tuple[str, Part, Box, list[Overlap]]]


class CheckpointReader(dcp.StorageReader):
    """Reads what `save_checkpoint` wrote. It also works with `torch.distributed.checkpoint.load` and plain tensors."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = folder_named(path)
        self.manifest = manifest.read(folder)
        self._data, self._tensors = folder / self.manifest["data"], self.manifest["tensors"]
        self._files: dict[int, TensorFile] = {}
        self._verified: dict[tuple[str, int], torch.Tensor | None] = {}
        self._kept_bytes = 0
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _read(self, key: str, number: int) -> torch.Tensor:
        """A stored box, until the next is read. A new tensor for each would fragment the heap, and so make it grow."""
        if (kept := self._verified.get((key, number))) is not None:
            return kept
        offsets, sizes, rank, checksum = self._tensors[key]["boxes"][number]
        if rank not in self._files:
            if not (path := manifest.rank_file(self._data, rank)).exists():
                raise ElixirError(f"the checkpoint is damaged: {path} is missing. {manifest.REMEDY}")
            self._files[rank] = TensorFile(path, manifest.REMEDY)
        file, name = self._files[rank], _entry_name(key, offsets)
        if name not in file.entries or file.entries[name][:2] != (dtype_named(self._tensors[key]["dtype"]), (*sizes,)):
            raise file.damaged(f"it lacks its part of {key}")
        if len(self._buffer) < file.entries[name].nbytes:
            self._buffer = self._buffer.new_empty(file.entries[name].nbytes)
        tile = file.read_into(name, self._buffer)
        if (key, number) not in self._verified:
            if _checksum(tile) != checksum:
                raise file.damaged(f"{key} does not match its checksum")
            is_kept = tile.nbytes <= _SMALL_BYTES and self._kept_bytes < _KEPT_BYTES
            self._verified[key, number] = tile.clone() if is_kept else None
            self._kept_bytes += tile.nbytes if is_kept else 0
        return tile

    def verify(self, parts: Mapping[str, Part]) -> Reads:
        """Check all that `load` will read for these. The files stay open, so deleting them cannot spoil it."""
        reads = []
        for key, part in parts.items():
            for box, pieces in part.tiling():
                overlaps = [overlap for piece in pieces for overlap in _overlaps(piece, self._tensors[key]["boxes"])]
                if sum(math.prod(overlap.sizes) for overlap in overlaps) != math.prod(box.sizes):
                    raise ElixirError(f"the checkpoint is damaged: it has only a part of {key}. {manifest.REMEDY}")
                for overlap in overlaps:
                    if (key, overlap.stored) not in self._verified:
                        self._read(key, overlap.stored)
                reads.append((key, part, box, overlaps))
        return reads

    def load(self, reads: Reads) -> None:
        """Fills one box at a time, from the stored boxes that overlap it."""
        read = functools.lru_cache(1)(self._read)  # Neighbouring boxes often come from the same stored one.
        for key, part, box, overlaps in reads:
            flat = torch.empty(box.span.stop - box.span.start, dtype=part.meta.dtype, device="cpu")
            tile = part.shaped(box, flat)
            for stored, source, target, sizes in overlaps:
                narrow(tile, target, sizes).copy_(narrow(read(key, stored), source, sizes))
            part.write(box.span, flat)

    def close(self) -> None:
        self._verified, self._kept_bytes, self._buffer = {}, 0, self._buffer.new_empty(0)
        while self._files:
            self._files.popitem()[1].close()

    # The rest serves torch.distributed.checkpoint.

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        metadata = dcp.Metadata({})
        for key, listed in self._tensors.items():
            chunks = [dcp.ChunkStorageMetadata(torch.Size(box[0]), torch.Size(box[1])) for box in listed["boxes"]]
            properties, shape = TensorProperties(dtype_named(listed["dtype"])), torch.Size(listed["shape"])
            metadata.state_dict_metadata[key] = dcp.TensorStorageMetadata(properties, shape, chunks)
        return metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        try:
            for item in plan.items:
                key, offsets = item.storage_index.fqn, list(item.storage_index.offset or ())
                stored = self._read(key, [box[0] for box in self._tensors[key]["boxes"]].index(offsets))
                target = planner.resolve_tensor(item).detach()
                target.copy_(narrow(stored, item.storage_offsets, item.lengths))
                planner.commit_tensor(item, target)
        finally:
            self.close()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
