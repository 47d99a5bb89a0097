"""The steps by which all ranks write or read one checkpoint. `save_checkpoint` and `load_checkpoint` describe them."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils import system
from elixir_planner.utils.collector import collector_paused
from elixir_planner.utils.dtypes import dtype_name
from elixir_planner.utils.units import format_bytes
from elixir_runtime.checkpoint import contents, manifest
from elixir_runtime.checkpoint.shard_io import Part
from elixir_runtime.checkpoint.train_state import TrainState
from elixir_runtime.comm.errors import errors_on_all_ranks
from elixir_runtime.comm.groups import Communicator
from elixir_runtime.engine.param_map import ParamMap
from elixir_runtime.memory.allocator import trim_heap
from elixir_runtime.utils.env import inherit_device
from elixir_runtime.utils.observability import logger, profiled

from .runtime import ModelRuntime, WrappedOptimizer

if TYPE_CHECKING:
    from elixir_runtime.checkpoint.dcp import Writer

_THREAD = "elixir-checkpoint"


@contextlib.contextmanager
def _train_state(runtime: ModelRuntime, optimizer: WrappedOptimizer | None, call: str) -> Iterator[TrainState]:
    """Background saves finish first: a later save would delete their files, and a load should see them."""
    for thread in threading.enumerate():
        if thread.name == _THREAD and thread is not threading.current_thread():
            thread.join()
    with (
        profiled(call, type(runtime.model).__name__),
        runtime.engine.quiesced(f"in {call}()", among="world"),
        collector_paused(),  # Listing the tensors makes many objects, and no cycles.
    ):
        yield TrainState(runtime.param_map, runtime.loss_scale, optimizer._current_state() if optimizer else None)


def save(
    folder: Path, runtime: ModelRuntime, optimizer: WrappedOptimizer | None, extra: Mapping[str, Any], background: bool
) -> Future[None] | None:
    from elixir_runtime.checkpoint.dcp import Writer  # torch.distributed.checkpoint is slow to import.

    comm, doing = runtime.world, f"saving a checkpoint to {folder}"
    with _train_state(runtime, optimizer, "save_checkpoint") as state:
        data = comm.broadcast_text(manifest.new_data_name(), 0, doing)
        earlier = comm.gather_values(list(extra), doing)[: comm.rank]
        taken = {key for keys in earlier for key in keys}
        with errors_on_all_ranks(comm, doing):
            parts, values = contents.collect(state, {k: v for k, v in extra.items() if k not in taken})
            writer = Writer(parts)
            if comm.rank == 0:
                folder.mkdir(parents=True, exist_ok=True)
                manifest.sweep(folder)
        listed = {key: {"dtype": dtype_name(part.meta.dtype), "shape": part.shape} for key, part in parts.items()}
        listing = {"tensors": listed, "values": values}
        if background and _has_room(state.param_map, parts, doing):
            with errors_on_all_ranks(comm, doing):
                writer.copy_all()
            side = comm.side_channel(data)
            return _in_background(lambda: _write(side, folder, data, writer, listing, doing))
        _write(comm, folder, data, writer, listing, doing)
    if not background:
        return None
    finished: Future[None] = Future()
    finished.set_result(None)
    return finished


def _has_room(param_map: ParamMap, parts: Mapping[str, Part], doing: str) -> bool:
    size_bytes = sum((part.span.stop - part.span.start) * part.meta.itemsize for part in parts.values())
    mine = torch.tensor([size_bytes * param_map.plan.ranks_per_host, system.host_memory()[0]], device="cpu")
    for needed_bytes, free_bytes in param_map.ranks.world.all_gather_cpu(mine, doing).tolist():
        if needed_bytes > free_bytes:
            warnings.warn(
                f"a background save needs {format_bytes(needed_bytes)} of host memory for its copy, and "
                f"{format_bytes(free_bytes)} is free. Training waits for this save instead",
                stacklevel=4,
            )
            return False
    return True


def _in_background(work: Callable[[], None]) -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # One rank alone must not call it off.

    use_device = inherit_device()

    def run() -> None:
        try:
            use_device()
            work()
        except BaseException as error:
            future.set_exception(error)
            warnings.warn(f"a background save failed: {error}", stacklevel=1)  # Nobody may ever ask the future.
        else:
            future.set_result(None)

    threading.Thread(target=run, name=_THREAD, daemon=False).start()  # The interpreter waits for it at exit.
    return future


def _write(comm: Communicator, folder: Path, data: str, writer: "Writer", listing: dict[str, Any], doing: str) -> None:
    try:
        with errors_on_all_ranks(comm, doing):
            boxes = writer.save(folder / data, comm.rank)
        own = {**listing, "boxes": boxes}
        listings = comm.gather_values(own, doing) if comm.size > 1 else [own]
        with errors_on_all_ranks(comm, doing):
            if comm.rank == 0:
                manifest.commit(folder, {"data": data, "world_size": comm.size, **_merge(listings)})
                manifest.sweep(folder, data)
        logger.info("Saved a checkpoint to %s", folder)
    except BaseException:
        if comm.rank == 0:
            manifest.sweep(folder)
        raise
    finally:
        writer.drop_copies()
        trim_heap()


def _merge(listings: list[dict[str, Any]]) -> manifest.Manifest:
    tensors: dict[str, Any] = {}
    values: dict[str, Any] = {}
    for listing in listings:
        values.update(listing["values"])
        for key, listed in listing["tensors"].items():
            tensors.setdefault(key, {**listed, "boxes": []})["boxes"] += listing["boxes"].get(key, [])
    return {"values": values, "tensors": tensors}


def load(
    folder: Path, runtime: ModelRuntime, optimizer: WrappedOptimizer | None, extra: Mapping[str, Any]
) -> dict[str, Any]:
    from elixir_runtime.checkpoint.dcp import CheckpointReader

    comm, doing = runtime.world, f"loading the checkpoint at {folder}"
    with _train_state(runtime, optimizer, "load_checkpoint") as state, contextlib.ExitStack() as cleanup:
        with errors_on_all_ranks(comm, doing):
            reader = cleanup.enter_context(contextlib.closing(CheckpointReader(folder)))
            restoration = contents.Restoration(reader.manifest, state, extra)
            reader.load(reader.verify(restoration.unsharded))
            restoration.check_scalars()
            reads = reader.verify(restoration.sharded)
        if len(set(comm.gather_values(reader.manifest["data"], doing))) > 1:
            raise ElixirError(f"the ranks found different checkpoints at {folder}. Give all of them one shared folder")
        with contextlib.ExitStack() as undo:
            with errors_on_all_ranks(comm, doing):
                restoration.restore_objects(undo)
            undo.pop_all()
        if state.optimizer is not None:
            state.optimizer.view.detach()
        try:
            with errors_on_all_ranks(comm, doing):
                restoration.restore_values()
                reader.load(reads)
                runtime.engine.synchronize()
        except ElixirError as error:
            raise ElixirError(f"{error}. The model is now partly overwritten: load a checkpoint again") from error
    trim_heap()
    logger.info("Loaded the checkpoint at %s", folder)
    return restoration.extra
