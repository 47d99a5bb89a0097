"""Moves a running job to another plan.

The training state goes through a checkpoint on disk, which every plan can read. So the old plan's memory is free
before the new plan's is allocated, and neither the host nor the device ever holds the state twice.
"""

import contextlib
import gc
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from elixir_planner import ElixirError, InfeasibleError, Plan, search
from elixir_planner.modeling.optimizer_probe.adam_variants import sharing_overrides
from elixir_planner.modeling.optimizer_probe.combined import members_of
from elixir_planner.plan.schema import FORMAT_VERSION
from elixir_planner.utils import serde, system
from elixir_runtime.checkpoint.hf.load import Pretrained
from elixir_runtime.comm.errors import errors_on_all_ranks
from elixir_runtime.engine.param_map import ParamInfo, ParamMap
from elixir_runtime.optim.rules import own_entries
from elixir_runtime.parallel.apply import check_match
from elixir_runtime.utils.observability import logger

from . import checkpoint_io
from .plain_view import shown_plain
from .runtime import Lasting, ModelRuntime, WrappedOptimizer

_DOING = "in replan()"
# Options of `search` that a plan records under the same name.
_RECORDED = ("compile", "precision", "accumulation", "train_step", "hardware", "ranks_per_host")
_REMEMBERED = ("step_fn", "solver", "time_limit", "zero", "recompute", "tile")

Start = Callable[[Plan, Pretrained, Lasting], ModelRuntime]  # Wraps the model again, in the same ElixirModule.


class _LoadedLater(Pretrained):
    """The weights stay unset, since a checkpoint is loaded next."""

    def check(self) -> None:
        pass

    def fill(self, param_map: ParamMap) -> list[ParamInfo]:
        return []


def replan(
    runtime: ModelRuntime, start: Start, inp: Any, plan: Plan | None, folder: Path | None, options: dict[str, Any]
) -> None:
    _check(runtime, inp, plan, options)
    gc.collect()  # An optimizer that was dropped must be gone on every rank.
    optimizers = list(runtime.optimizers)
    groups = (group for each in optimizers for group in each.optimizer.param_groups)
    optimized = {id(parameter) for group in groups for parameter in group["params"]}
    # Planned as frozen, these would lose their masters and their state.
    kept = {info for key, info in runtime.param_map.by_id.items() if key in optimized and info.chunk.trainable}
    with runtime.engine.quiesced(_DOING, among="world", strict=False), errors_on_all_ranks(runtime.world, _DOING):
        _check_no_gradients(runtime)
    options = {**runtime.lasting.search_options, **options}
    with shown_plain(runtime, kept), _following_the_model(runtime, optimizers):
        if plan is None:
            plan = _search(runtime, inp, options, optimizers)
        with errors_on_all_ranks(runtime.world, _DOING):
            _check_plan(runtime, plan)
    _move(runtime, start, plan, folder, optimizers)
    # A plan records the others itself, and a ready plan may have changed them since.
    runtime.lasting.search_options = {name: options[name] for name in options.keys() & _REMEMBERED}


@contextlib.contextmanager
def _following_the_model(runtime: ModelRuntime, optimizers: list[WrappedOptimizer]) -> Iterator[None]:
    """Inside, the optimizers list the parameters that the model shows. A search matches the two by identity."""
    shown, known = runtime.model.named_parameters(), runtime.param_map.by_name
    stand_ins = {id(known[name].parameter): parameter for name, parameter in shown if name in known}
    with contextlib.ExitStack() as undo:
        for member in (member for each in optimizers for member in members_of(each.optimizer)):
            undo.enter_context(sharing_overrides(member, stand_ins))
        for group in (group for each in optimizers for group in each.optimizer.param_groups):
            undo.callback(group.__setitem__, "params", own := group["params"])
            group["params"] = [stand_ins.get(id(p), p) for p in own]
        yield


def _check(runtime: ModelRuntime, inp: Any, plan: Plan | None, options: Mapping[str, Any]) -> None:
    runtime.engine.check_open()
    if runtime.unwrapper.is_in_pass():
        raise ElixirError("replan() cannot be called inside a forward or backward pass. Call it between steps")
    if plan is not None and not isinstance(plan, Plan):
        raise ElixirError(f"the plan must come from search() or Plan.load(path), and is a {type(plan).__name__}")
    if plan is not None and (inp is not None or options):
        raise ElixirError("replan() got a ready plan, so a sample or an option would have no effect. Pass only one")
    if "nproc" in options:
        raise ElixirError("replan() keeps the number of ranks. To change it, resume from save_checkpoint()")
    _refuse_mesh(runtime.plan)


def _refuse_mesh(plan: Plan) -> None:
    if plan.mesh is not None:
        raise ElixirError(
            "replan() cannot move from or to a plan with tensor=, pipeline= or microbatches=. "
            "Call save_checkpoint(), wrap a new model by the new plan, and call load_checkpoint()"
        )


def _check_no_gradients(runtime: ModelRuntime) -> None:
    for name, parameter in runtime.model.named_parameters():
        if parameter.grad is not None:
            raise ElixirError(f"{name} has a gradient, which replan() would lose. Call step() and zero_grad() first")


def _check_plan(runtime: ModelRuntime, plan: Plan) -> None:
    _refuse_mesh(plan)
    if plan.nproc != runtime.plan.nproc:
        raise ElixirError(f"the plan is for nproc={plan.nproc}. Search with nproc={runtime.plan.nproc}")
    check_match(runtime.model, plan)


def _search(runtime: ModelRuntime, inp: Any, options: dict[str, Any], optimizers: list[WrappedOptimizer]) -> Plan:
    """The rank that has seen the largest input searches for all."""
    old, comm = runtime.plan, runtime.world
    sizes = comm.gather_values(runtime.lasting.largest_call.numel if inp is None else 0, _DOING)
    searcher = sizes.index(max(sizes))
    recorded: dict[str, Any] = {name: getattr(old, name) for name in _RECORDED}
    recorded |= {"device_memory": old.device_budget_bytes or None, "host_memory": old.host_budget_bytes}
    recorded["disk_memory"] = old.disk_budget_bytes
    if any(chunk.storage.grad_dtype for chunk in old.chunks):
        recorded["gradient_dtype"] = "fp32"
    if system.may_calibrate() and old.hardware.kind == runtime.engine.device.type:
        recorded["hardware"] = None  # This machine's own rates, wherever the old plan was made.
    recorded["optimizer"] = [m for each in optimizers for m in members_of(each.optimizer)] or old.optimizer.name
    search_again = runtime.lasting.searcher or partial(_search_plain, runtime)
    outcome: dict[str, Any] = {}
    with errors_on_all_ranks(comm, _DOING):
        try:
            if comm.rank == searcher:
                outcome["plan"] = search_again(inp, recorded, options).to_json()
        except InfeasibleError as refusal:
            needs = refusal.min_device_bytes, refusal.fits_host, refusal.min_host_bytes
            outcome["refusal"] = f"{refusal}\nThe old plan carries on.", *needs
    outcome = comm.broadcast_value(outcome, searcher, _DOING)
    if "refusal" in outcome:
        raise InfeasibleError(*outcome["refusal"])
    return serde.from_json(Plan, outcome["plan"], FORMAT_VERSION)


def _search_plain(runtime: ModelRuntime, inp: Any, recorded: dict[str, Any], options: dict[str, Any]) -> Plan:
    if inp is None:
        inp, recorded["step_fn"] = runtime.lasting.largest_call.as_step(options.get("step_fn"))
    return search(runtime.model, inp, runtime.plan.nproc, **recorded | options)


@contextlib.contextmanager
def _frozen(runtime: ModelRuntime, names: set[str]) -> Iterator[None]:
    """The old plan refuses to run while a weight that it holds as frozen requires a gradient."""
    parameters = [parameter for name, parameter in runtime.model.named_parameters() if name in names]
    try:
        for parameter in parameters:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def _move(
    runtime: ModelRuntime, start: Start, plan: Plan, parent: Path | None, optimizers: list[WrappedOptimizer]
) -> None:
    old_plan, infos = runtime.plan, runtime.param_map.by_name.values()
    thawed = {info.name for info in infos if info.parameter.requires_grad and not info.chunk.trainable}
    folder = _make_folder(runtime, parent)
    try:
        with _frozen(runtime, thawed):
            _save(runtime, folder, optimizers)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    failure = None
    try:
        try:
            runtime = _restart(runtime, start, plan, folder, optimizers)
        except _NotStarted as error:
            failure = error.__cause__
            with _frozen(runtime, thawed):
                runtime = _restart(error.runtime, start, old_plan, folder, optimizers)
    except BaseException as error:
        error.add_note(f"replan() has saved the training state. Give load_checkpoint() the folder {folder / '0'}")
        raise
    runtime.world.gather_values(None, _DOING)  # No rank is reading any more.
    shutil.rmtree(folder, ignore_errors=True)
    if failure is not None:
        raise ElixirError(f"the new plan could not start ({failure}). The old plan carries on") from failure
    logger.info("Moved %s to a new plan", type(runtime.model).__name__)


def _make_folder(runtime: ModelRuntime, parent: Path | None) -> Path:
    """Not in the system's temporary folder, which may be in memory."""
    name = ""
    with errors_on_all_ranks(runtime.world, "making a folder for replan()"):
        if runtime.world.rank == 0:
            (parent := parent or system.cache_folder()).mkdir(parents=True, exist_ok=True)
            name = tempfile.mkdtemp(prefix="replan-", dir=parent.absolute())
    return Path(runtime.world.broadcast_text(name, 0, _DOING))


def _save(runtime: ModelRuntime, folder: Path, optimizers: list[WrappedOptimizer]) -> None:
    with errors_on_all_ranks(runtime.world, _DOING):
        if not folder.is_dir():
            raise ElixirError(f"not every rank can see {folder}. Give replan() a folder= that all hosts share")
    try:
        for number, optimizer in enumerate(optimizers or [None]):
            checkpoint_io.save(folder / str(number), runtime, optimizer, {}, background=False)
    except ElixirError as error:
        raise ElixirError(f"{error}. replan() takes its folder as folder=. The old plan carries on") from error


class _NotStarted(ElixirError):
    """`runtime` is the latest one, which may be closed. The user sees this if the old plan fails too."""

    def __init__(self, runtime: ModelRuntime, cause: BaseException) -> None:
        super().__init__(f"the model could not be wrapped again ({cause}), and is without its weights")
        self.runtime = runtime


def _restart(
    runtime: ModelRuntime, start: Start, plan: Plan, folder: Path, optimizers: list[WrappedOptimizer]
) -> ModelRuntime:
    runtime.vacate()
    try:
        runtime = start(plan, _LoadedLater(runtime.model, None), runtime.lasting)
        for each in optimizers:
            each.optimizer.state = own_entries(each.optimizer)
        for each in optimizers:
            each._attach(runtime)
        for number, optimizer in enumerate(optimizers or [None]):
            checkpoint_io.load(folder / str(number), runtime, optimizer, {})
    except (ElixirError, torch.OutOfMemoryError, MemoryError, OSError) as error:
        if runtime.world.are_lost:
            raise
        raise _NotStarted(runtime, error) from error
    return runtime
