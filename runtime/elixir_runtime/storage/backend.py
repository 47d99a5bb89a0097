"""Planners and storage for torch.distributed.checkpoint, over safetensors and JSON.

Its own file storage unpickles what it reads. Each rank runs it alone, on its own parts, since its collectives would
use the user's process group and could pair up with training's during a background save.
"""

import functools
import math
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

# The public `save` and `load` only add a warning, which a thread cannot silence, that they are run by one rank.
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.checkpoint.state_dict_saver import _save_state_dict
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from elixir_planner.errors import ElixirError
from elixir_planner.placement import dtype_named

from . import manifest
from .parts import Box, Part, Piece, narrow
from .tensor_files import TensorFile, raw, write_file
from .together import folder_named


def _entry_name(index: MetadataIndex) -> str:
    return f"{index.fqn}@{','.join(map(str, index.offset or ()))}"


def _chunk(offsets: Any, sizes: Any) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def _done(value: Any) -> Any:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


def _run(function: Callable[..., Any], *args: Any, planner: Any) -> None:
    try:
        function({}, *args, no_dist=True, planner=planner)
    except dcp.CheckpointException as error:
        cause = error.failures[0][0]
        raise cause from cause.__cause__


def _pieces(key: str, part: Part) -> dict[MetadataIndex, tuple[Box, Piece]]:
    return {MetadataIndex(key, piece.offsets): (box, piece) for box in part.boxes() for piece in part.pieces(box)}


class _Alone:
    """The steps that have nothing to do when a rank plans for itself."""

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        return None

    def _keep(self, plan: Any) -> Any:
        return plan

    reset = set_up_storage_writer = set_up_storage_reader = load_bytes = finish = _skip
    prepare_local_plan = prepare_global_plan = finish_plan = _keep

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class SavePlanner(_Alone, dcp.SavePlanner):  # type: ignore[misc]
    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts = parts
        self._pieces = {index: found for key, part in parts.items() for index, found in _pieces(key, part).items()}
        self._copies: dict[MetadataIndex, torch.Tensor] = {}

    def copy_all(self) -> None:
        """Take every tile now, so that training may go on. Each is freed once it is written."""
        self._copies = {index: self._read(index) for index in self._pieces}

    def drop_copies(self) -> None:
        self._copies = {}

    def _read(self, index: MetadataIndex) -> torch.Tensor:
        part, (box, piece) = self._parts[index.fqn], self._pieces[index]
        tile = part.shaped(box, part.read(box.span))
        return tile if piece.sizes == box.sizes else narrow(tile, piece.within, piece.sizes).clone()

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, (_, piece) in self._pieces.items():
            part = self._parts[index.fqn]
            data = TensorWriteData(_chunk(piece.offsets, piece.sizes), TensorProperties(part.meta.dtype), part.shape)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        index = write_item.index
        return self._copies.pop(index) if index in self._copies else self._read(index)


class Writer(_Alone, dcp.StorageWriter):  # type: ignore[misc]
    """Writes one rank's file. `boxes` then lists its contents for the manifest."""

    def __init__(self, data: Path, rank: int) -> None:
        self._path, self._rank = manifest.rank_file(data, rank), rank
        self.boxes: dict[str, list[Any]] = {}

    def write_data(self, plan: Any, planner: Any) -> Future[list[WriteResult]]:
        results, metas = [], {}
        for item in plan.items:
            data = item.tensor_data
            metas[_entry_name(item.index)] = torch.empty(data.chunk.sizes, dtype=data.properties.dtype, device="meta")

        def contents() -> Iterator[list[torch.Tensor]]:
            for item in plan.items:
                tile, chunk = planner.resolve_data(item).contiguous(), item.tensor_data.chunk
                listed = [chunk.offsets, chunk.sizes, self._rank, zlib.crc32(raw(tile))]
                self.boxes.setdefault(item.index.fqn, []).append(listed)
                results.append(WriteResult(item.index, tile.nbytes, listed))
                yield [tile]

        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_file(self._path, metas, contents())
        return _done(results)  # type: ignore[no-any-return]

    def save(self, planner: SavePlanner) -> None:
        _run(_save_state_dict, self, planner=planner)


class LoadPlanner(_Alone, dcp.LoadPlanner):  # type: ignore[misc]
    """Fills one box at a time, from the stored boxes that overlap it."""

    def __init__(self, parts: Mapping[str, Part], metadata: dcp.Metadata) -> None:
        self._parts = parts
        self._pieces: dict[MetadataIndex, tuple[Box, Piece]] = {}
        self._filling: dict[object, torch.Tensor] = {}
        self._lacking = Counter[object]()
        self.items: list[dcp.ReadItem] = []
        for key, part in parts.items():
            pieces, stored = _pieces(key, part), metadata.state_dict_metadata[key]
            assert isinstance(stored, dcp.TensorStorageMetadata)
            self._pieces.update(pieces)
            chunks = [_chunk(piece.offsets, piece.sizes) for _, piece in pieces.values()]
            items = create_read_items_for_chunk_list(key, stored, chunks)
            self.items += sorted(items, key=lambda item: item.dest_index.index or 0)
        for item in self.items:
            self._lacking[self._box_key(item.dest_index)] += math.prod(item.lengths)
        for index, (box, _) in self._pieces.items():
            if self._lacking[self._box_key(index)] != math.prod(box.sizes):
                raise ElixirError(f"the checkpoint is damaged: it has only a part of {index.fqn}. {manifest.REMEDY}")

    def _box_key(self, index: MetadataIndex) -> object:
        return index.fqn, self._pieces[index][0].offsets

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(self.items)

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return global_plan

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        index = read_item.dest_index
        part, (box, piece), key = self._parts[index.fqn], self._pieces[index], self._box_key(index)
        if key not in self._filling:
            self._filling[key] = torch.empty(math.prod(box.sizes), dtype=part.meta.dtype, device="cpu")
        target = narrow(part.shaped(box, self._filling[key]), piece.within, piece.sizes)
        return narrow(target, read_item.dest_offsets, read_item.lengths)

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: torch.Tensor) -> None:
        index, key = read_item.dest_index, self._box_key(read_item.dest_index)
        self._lacking[key] -= tensor.numel()
        if not self._lacking[key]:
            self._parts[index.fqn].write(self._pieces[index][0].span, self._filling.pop(key))


class CheckpointReader(_Alone, dcp.StorageReader):  # type: ignore[misc]
    """Reads what `save_checkpoint` wrote. It also works with `torch.distributed.checkpoint.load` and plain tensors."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = folder_named(path)
        self.manifest = manifest.read(folder)
        self._data = folder / self.manifest["data"]
        self._files: dict[int, TensorFile] = {}
        self._verified: set[MetadataIndex] = set()
        self.metadata = dcp.Metadata({}, storage_data={})
        for key, listed in self.manifest["tensors"].items():
            self.metadata.state_dict_metadata[key] = dcp.TensorStorageMetadata(
                TensorProperties(dtype_named(listed["dtype"])),
                torch.Size(listed["shape"]),
                [_chunk(offsets, sizes) for offsets, sizes, _, _ in listed["boxes"]],
            )
            self.metadata.storage_data.update({MetadataIndex(key, box[0]): box[1:] for box in listed["boxes"]})

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def _read(self, index: MetadataIndex) -> torch.Tensor:
        sizes, rank, checksum = self.metadata.storage_data[index]
        if rank not in self._files:
            if not (path := manifest.rank_file(self._data, rank)).exists():
                raise ElixirError(f"the checkpoint is damaged: {path} is missing. {manifest.REMEDY}")
            self._files[rank] = TensorFile(path, manifest.REMEDY)
        file, name = self._files[rank], _entry_name(index)
        dtype = dtype_named(self.manifest["tensors"][index.fqn]["dtype"])
        if name not in file.entries or file.entries[name][:2] != (dtype, tuple(sizes)):
            raise file.damaged(f"it lacks its part of {index.fqn}")
        tile = file.read(name)
        if index not in self._verified and zlib.crc32(raw(tile)) != checksum:
            raise file.damaged(f"{index.fqn} does not match its checksum")
        self._verified.add(index)
        return tile

    def verify(self, planner: LoadPlanner) -> None:
        """Check all that `load` will read. The files stay open, so deleting them cannot spoil it."""
        for item in planner.items:
            if item.storage_index not in self._verified:
                self._read(item.storage_index)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        read = functools.lru_cache(1)(self._read)  # Neighbouring boxes often come from the same stored one.
        try:
            for item in plan.items:
                target = planner.resolve_tensor(item).detach()
                target.copy_(narrow(read(item.storage_index), item.storage_offsets, item.lengths))
                planner.commit_tensor(item, target)
        finally:
            self.close()
        return _done(None)  # type: ignore[no-any-return]

    def load(self, planner: LoadPlanner) -> None:
        _run(_load_state_dict, self, planner=planner)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
