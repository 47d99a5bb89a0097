"""Writes a folder that Transformers, diffusers or PEFT can load. Rank 0 writes, and the others send it tiles."""

import copy
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.quantized.packing import packed_weights
from elixir_planner.plan.mesh import TENSOR_AXES
from elixir_planner.utils.dtypes import dtype_name, state_dtype
from elixir_planner.utils.units import parse_bytes, parse_choice
from elixir_runtime.checkpoint.paths import folder_named
from elixir_runtime.checkpoint.safetensors_io import write_file
from elixir_runtime.checkpoint.shard_io import read_span, tiles
from elixir_runtime.comm.errors import errors_on_all_ranks
from elixir_runtime.engine.param_io import WEIGHT
from elixir_runtime.engine.param_map import ParamInfo, ParamMap
from elixir_runtime.memory.allocator import trim_heap
from elixir_runtime.utils.observability import logger, profiled

from . import conversions, peft
from .atomic_dir import staging_directory
from .hub import DIFFUSERS_STEM, TRANSFORMERS_STEM

_DOING = "exporting the model"
_DTYPES = {
    **{dtype_name(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)},
    **{"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16},
}


def refuse_packed_weights(module: torch.nn.Module, keys: Container[str] | None = None) -> None:
    """No other program could read them. `keys` are those that will be written, if not all are."""
    packed = packed_weights(module)
    if any(id(weight) in packed and (keys is None or name in keys) for name, weight in module.named_parameters()):
        raise ElixirError("quantised weights cannot be exported from their shards. Call unwrap(), and save that model")


def save_pretrained(
    param_map: ParamMap, directory: str | os.PathLike[str], max_shard_size: int | str, dtype: torch.dtype | str | None
) -> None:
    if not peft.has_adapters(param_map.model):
        refuse_packed_weights(param_map.model)
    folder, shard_bytes = folder_named(directory), parse_bytes(max_shard_size, "max_shard_size", 0)
    if shard_bytes == 0:
        raise ElixirError(f'max_shard_size={max_shard_size!r} leaves no room: give a size such as "5GB"')
    cast = None if dtype is None else parse_choice(dtype, "dtype", _DTYPES)
    comm, doing = param_map.ranks.world, f"exporting to {folder}"
    with profiled("save_pretrained", type(param_map.model).__name__), param_map.engine.quiesced(_DOING, among="world"):
        gatherer = _Gatherer(param_map, cast)
        # The staging directory is published on leaving the stack, by when every rank has said that it sent good tiles.
        with errors_on_all_ranks(comm, doing), ExitStack() as stack, errors_on_all_ranks(comm, doing):
            if comm.rank > 0:
                gatherer.serve()
            else:
                try:
                    _write(param_map, gatherer, folder, stack.enter_context(staging_directory(folder)), shard_bytes)
                finally:
                    gatherer.dismiss()
    trim_heap()
    logger.info("Exported the model to %s", folder)


def _write(param_map: ParamMap, gatherer: "_Gatherer", folder: Path, staging: Path, shard_bytes: int) -> None:
    if peft.has_adapters(param_map.model):
        if (folder / "README.md").is_file():  # PEFT adds to a model card that is already there.
            shutil.copyfile(folder / "README.md", staging / "README.md")
        peft.write_adapters(param_map.model, staging, gatherer.full)
    else:
        _write_model(param_map, gatherer, staging, shard_bytes)


class _Gatherer:
    """Rank 0 asks for one tile at a time, so it can give up at any point without leaving the others behind."""

    def __init__(self, param_map: ParamMap, cast: torch.dtype | None) -> None:
        self._param_map, self._comm, self._cast = param_map, param_map.ranks.world, cast
        self._listed, self._others = list(param_map.by_name.values()), param_map.gather_others(_DOING)
        self._numbers = {info: number for number, info in enumerate(self._listed)}
        own = param_map.model.state_dict(keep_vars=True)
        self.infos = {key: param_map.by_id[id(value)] for key, value in own.items() if key not in self._others}

    def _announce(self, *numbers: int) -> list[int]:
        self._comm.broadcast_cpu(request := torch.tensor(numbers, device="cpu"), 0, _DOING)
        return request.tolist()

    def _stored_dtype(self, info: ParamInfo) -> torch.dtype:
        return state_dtype(info.meta.dtype) if info.chunk.trainable else info.meta.dtype

    def dtype(self, key: str) -> torch.dtype:
        stored = self._stored_dtype(self.infos[key])
        return self._cast if self._cast and stored.is_floating_point else stored

    def _tile(self, info: ParamInfo, span: slice, is_mine: bool) -> torch.Tensor:
        if is_mine and info.slot:
            return read_span(self._param_map.engine, info.slot, WEIGHT, span)
        return torch.empty(span.stop - span.start, dtype=self._stored_dtype(info), device="cpu")

    def serve(self) -> None:
        failure = None
        while (request := self._announce(0, 0, 0, 0))[0] >= 0:
            info, span, owner = self._listed[request[0]], slice(request[1], request[2]), request[3]
            if owner > 0:
                try:
                    tile = self._tile(info, span, owner == self._comm.rank)
                except Exception as error:  # The others are already waiting for this tile.
                    failure, tile = error, self._tile(info, span, False)
                self._comm.broadcast_cpu(tile, owner, _DOING)
        if failure is not None:
            raise failure

    def dismiss(self) -> None:
        self._announce(-1, 0, 0, 0)

    def _holders(self, info: ParamInfo) -> list[int]:
        """The ranks of the first replica that have the weight between them."""
        grid = self._param_map.ranks.grid
        ranks = grid.along(0, "stage", *TENSOR_AXES)
        return [rank for rank in ranks if self._param_map.is_first_copy(info.name, grid.place(rank))]

    def stream(self, info: ParamInfo, holder: int | None = None) -> Iterator[torch.Tensor]:
        """A holder's shard in memory order. Rank 0's own tiles are announced too, as a sign of life."""
        owners = self._param_map.ranks.grid.along(self._holders(info)[0] if holder is None else holder, "data")
        owners, member = owners if info.chunk.placement.zero else owners[:1], info.member
        edges = [number * info.chunk.numel // len(owners) - member.offset for number in range(len(owners) + 1)]
        for owner, (start, stop) in zip(owners, pairwise(edges), strict=True):
            for span in tiles(slice(max(start, 0), min(stop, member.numel))):
                self._announce(self._numbers[info], span.start, span.stop, owner)
                tile = self._tile(info, span, owner == 0)
                if owner > 0:
                    self._comm.broadcast_cpu(tile, owner, _DOING)
                yield tile

    def full(self, key: str) -> torch.Tensor:
        if (info := self.infos.get(key)) is None:
            return self._others[key].detach().to("cpu", copy=True)  # type: ignore[no-any-return]
        result = torch.empty_like(info.meta, dtype=self.dtype(key), device="cpu")
        for holder in self._holders(info):
            is_split, start = any(info.cuts), 0
            flat = result.new_empty(info.member.numel) if is_split else result.as_strided((result.numel(),), (1,))
            for tile in self.stream(info, holder):
                flat[start : (start := start + len(tile))] = tile
            if is_split:
                target = self._param_map.view(info, result, self._param_map.ranks.grid.place(holder))
                target.copy_(flat.view(target.shape))
        return result


def _without_ties(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    own, names = model.state_dict(keep_vars=True), defaultdict(list)
    for key, value in own.items():
        if not isinstance(value, torch.Tensor):
            raise ElixirError(f"{key} is not a tensor, so safetensors cannot hold it. Use save_checkpoint()")
        names[id(value)].append(key)
    ties = [keys for keys in names.values() if len(keys) > 1]
    if conversions.is_transformers(model):
        redundant = conversions.redundant_keys(model, ties)
    elif conversions.is_diffusers(model):  # It restores no ties.
        redundant = set()
    else:
        redundant = {key for keys in ties for key in keys[1:]}
    return {key: value for key, value in own.items() if key not in redundant}


def _write_model(param_map: ParamMap, gatherer: _Gatherer, staging: Path, shard_bytes: int) -> None:
    model, own = param_map.model, _without_ties(param_map.model)
    dtypes = {key: gatherer.dtype(key) for key in own if key in gatherer.infos}
    metas = {key: torch.empty(t.shape, dtype=dtypes.get(key, t.dtype), device="meta") for key, t in own.items()}
    if conversions.is_transformers(model):
        floats = [kind for kind in dtypes.values() if kind.is_floating_point]
        _write_configs(model, staging, max(floats, key=lambda kind: kind.itemsize, default=torch.float32))
        groups = conversions.for_saving(model, metas)
    else:
        groups = conversions.unchanged(metas)
    stem = DIFFUSERS_STEM if conversions.is_diffusers(model) else TRANSFORMERS_STEM
    if conversions.is_diffusers(model):
        model.save_config(staging)  # type: ignore[operator]

    def contents() -> Iterator[Iterable[torch.Tensor]]:
        for group in groups:
            if group.convert:
                made = group.convert(gatherer.full)
                yield from ([made.pop(key)] for key in group.outputs)
            elif (info := gatherer.infos.get(group.inputs[0])) and info.meta.is_contiguous() and not any(info.cuts):
                yield gatherer.stream(info)
            else:
                yield [gatherer.full(group.inputs[0])]

    outputs = {key: meta for group in groups for key, meta in group.outputs.items()}
    files, stream = _cut_files(outputs, shard_bytes, stem), contents()
    for name, members in files.items():
        write_file(staging / name, members, islice(stream, len(members)))
    if len(files) > 1:
        totals = {
            "total_parameters": sum(info.meta.numel() for info in param_map.by_name.values()),
            "total_size": sum(meta.nbytes for meta in outputs.values()),
        }
        index = {"metadata": totals, "weight_map": {key: name for name, members in files.items() for key in members}}
        (staging / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _cut_files(metas: conversions.Tensors, shard_bytes: int, stem: str) -> dict[str, conversions.Tensors]:
    shards: list[conversions.Tensors] = [{}]
    filled = 0
    for key, meta in metas.items():
        if shards[-1] and filled + meta.nbytes > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = meta
        filled += meta.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


def _write_configs(model: Any, staging: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype_name(dtype)
    config.architectures = [type(model).__name__]
    if model._auto_class is not None:  # The model's code is not in Transformers, so it goes into the folder.
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, staging, config=config)
    config.save_pretrained(staging)
    if model.can_generate():
        model.generation_config.save_pretrained(staging)
