"""Writes a folder that Transformers, PEFT or safetensors can load. Rank 0 writes, and the others send it tiles."""

import copy
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.placement import dtype_name
from elixir_planner.units import parse_bytes, parse_choice

from ..core.access import WEIGHT
from ..core.engine import Engine
from ..core.memory import trim_heap
from ..core.store import Slot
from . import adapters, conversions
from .drafts import drafting
from .parts import read_span, tiles
from .tensor_files import write_file
from .together import folder_named, together

_DOING = "exporting the model"
_DTYPES = {
    **{dtype_name(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)},
    **{"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16},
}


def save_pretrained(
    engine: Engine, directory: str | os.PathLike[str], max_shard_size: int | str, dtype: torch.dtype | str | None
) -> None:
    folder, shard_bytes = folder_named(directory), parse_bytes(max_shard_size, "max_shard_size", 0)
    if shard_bytes == 0:
        raise ElixirError(f'max_shard_size={max_shard_size!r} leaves no room: give a size such as "5GB"')
    cast = None if dtype is None else parse_choice(dtype, "dtype", _DTYPES)
    with engine.agreement.lock, torch.no_grad():
        engine.meet()
        with together(engine.peers, f"exporting to {folder}"):
            if adapters.has_adapters(engine.module):
                _export_adapters(engine, folder, cast)
            else:
                _export_model(engine, folder, shard_bytes, cast)
    trim_heap()


def _export_adapters(engine: Engine, folder: Path, dtype: torch.dtype | None) -> None:
    try:
        if engine.peers.rank == 0:
            with drafting(folder) as draft:
                if (folder / "README.md").is_file():  # PEFT adds to a model card that is already there.
                    shutil.copyfile(folder / "README.md", draft / "README.md")
                adapters.write_adapters(engine, draft, dtype)
    finally:
        engine.meet()  # Waiting here, the other ranks answer rank 0's reads.


def _export_model(engine: Engine, folder: Path, shard_bytes: int, dtype: torch.dtype | None) -> None:
    courier = _Courier(engine)
    # The draft is published on leaving the stack, by when every rank has said that it sent good tiles.
    with ExitStack() as stack, together(engine.peers, f"exporting to {folder}"):
        if engine.peers.rank > 0:
            return courier.serve()
        try:
            _write_model(engine, courier, stack.enter_context(drafting(folder)), shard_bytes, dtype)
        finally:
            courier.dismiss()


class _Courier:
    """Rank 0 asks for one tile at a time, so it can give up at any point without leaving the others behind."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._peers = engine, engine.peers

    def _announce(self, *numbers: int) -> list[int]:
        self._peers.share(request := torch.tensor(numbers, device="cpu"), 0, _DOING)
        return request.tolist()

    def _blank(self, slot: Slot, span: slice) -> torch.Tensor:
        return torch.empty(span.stop - span.start, dtype=self._engine.access.dtype(slot, WEIGHT), device="cpu")

    def serve(self) -> None:
        failure = None
        while (request := self._announce(0, 0, 0, 0))[0] >= 0:
            slot, span, owner = self._engine.slots[request[0]], slice(request[1], request[2]), request[3]
            if owner > 0:
                try:
                    mine = owner == self._peers.rank
                    tile = read_span(self._engine, slot, WEIGHT, span) if mine else self._blank(slot, span)
                except Exception as error:  # The others are already waiting for this tile.
                    failure, tile = error, self._blank(slot, span)
                self._peers.share(tile, owner, _DOING)
        if failure is not None:
            raise failure

    def dismiss(self) -> None:
        self._announce(-1, 0, 0, 0)

    def stream(self, slot: Slot) -> Iterator[torch.Tensor]:
        """The weight in memory order. Rank 0's own tiles are announced too, as a sign of life."""
        for owner in range(self._peers.size if slot.store.is_sharded else 1):
            for span in tiles(slot.overlap(slot.store.owned_by(owner))[1]):
                self._announce(slot.index, span.start, span.stop, owner)
                if owner == 0:
                    yield read_span(self._engine, slot, WEIGHT, span)
                else:
                    self._peers.share(tile := self._blank(slot, span), owner, _DOING)
                    yield tile

    def whole(self, slot: Slot, dtype: torch.dtype) -> torch.Tensor:
        flat, start = torch.empty(slot.meta.numel(), dtype=dtype, device="cpu"), 0
        for tile in self.stream(slot):
            flat[start : (start := start + len(tile))] = tile
        return slot.shaped(flat)


def _without_ties(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    own, names = model.state_dict(keep_vars=True), defaultdict(list)
    for key, value in own.items():
        if not isinstance(value, torch.Tensor):
            raise ElixirError(f"{key} is not a tensor, so safetensors cannot hold it. Use save_checkpoint()")
        names[id(value)].append(key)
    ties = [keys for keys in names.values() if len(keys) > 1]
    if conversions.is_transformers(model):
        redundant = conversions.redundant_keys(model, ties)
    else:
        redundant = {key for keys in ties for key in keys[1:]}
    return {key: value for key, value in own.items() if key not in redundant}


def _write_model(engine: Engine, courier: _Courier, draft: Path, shard_bytes: int, dtype: torch.dtype | None) -> None:
    model, own = engine.module, _without_ties(engine.module)
    by_id = {id(slot.parameter): slot for slot in engine.slots}
    slots = {key: by_id[id(value)] for key, value in own.items() if id(value) in by_id}
    dtypes = {key: engine.access.dtype(slot, WEIGHT) for key, slot in slots.items()}
    dtypes = {key: dtype if dtype and kind.is_floating_point else kind for key, kind in dtypes.items()}
    metas = {key: torch.empty(t.shape, dtype=dtypes.get(key, t.dtype), device="meta") for key, t in own.items()}
    if conversions.is_transformers(model):
        floats = [kind for kind in dtypes.values() if kind.is_floating_point]
        _write_configs(model, draft, max(floats, key=lambda kind: kind.itemsize, default=torch.float32))
        groups = conversions.for_saving(model, metas)
    else:
        groups = conversions.unchanged(metas)

    def fetch(key: str) -> torch.Tensor:
        return courier.whole(slots[key], dtypes[key]) if key in slots else own[key].detach().cpu()

    def contents() -> Iterator[Iterable[torch.Tensor]]:
        for group in groups:
            if group.convert:
                made = group.convert(fetch)
                yield from ([made.pop(key)] for key in group.outputs)
            elif (key := group.inputs[0]) in slots and slots[key].meta.is_contiguous():
                yield courier.stream(slots[key])
            else:
                yield [fetch(key)]

    outputs = {key: meta for group in groups for key, meta in group.outputs.items()}
    files, stream = _cut_files(outputs, shard_bytes), contents()
    for name, members in files.items():
        write_file(draft / name, members, islice(stream, len(members)))
    if len(files) > 1:
        totals = {
            "total_parameters": sum(slot.meta.numel() for slot in engine.slots),
            "total_size": sum(meta.nbytes for meta in outputs.values()),
        }
        index = {"metadata": totals, "weight_map": {key: name for name, members in files.items() for key in members}}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _cut_files(metas: conversions.Tensors, shard_bytes: int) -> dict[str, conversions.Tensors]:
    shards: list[conversions.Tensors] = [{}]
    filled = 0
    for key, meta in metas.items():
        if shards[-1] and filled + meta.nbytes > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = meta
        filled += meta.nbytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


def _write_configs(model: Any, draft: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype_name(dtype)
    config.architectures = [type(model).__name__]
    if model._auto_class is not None:  # The model's code is not in Transformers, so it goes into the folder.
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, draft, config=config)
    config.save_pretrained(draft)
    if model.can_generate():
        model.generation_config.save_pretrained(draft)
