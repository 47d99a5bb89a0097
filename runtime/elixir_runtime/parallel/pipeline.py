"""Runs micro-batches through the stages, by a schedule of torch.distributed.pipelining.

Note [Failed stages]: a stage that fails goes on with empty messages, so that no rank is left waiting for it. When the
schedule has ended, every rank raises.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.pp.p2p_buffer import BufferLayout, buffer_numel
from elixir_planner.parallel.pp.remote_tensor import RemoteTensor, meta_of
from elixir_planner.parallel.pp.stage import OutputSpecs, StageRunner, off_path_error
from elixir_planner.utils.module_state import ModuleState
from elixir_planner.utils.pytree import map_tensors, snapshot
from elixir_runtime.comm.errors import raise_on_all_ranks
from elixir_runtime.engine.param_map import ParamMap
from elixir_runtime.optim.grad_scaler import unscaling_others
from elixir_runtime.utils.rng import draw_seed, generators_kept, seed_all, seeded
from elixir_runtime.utils.torch_compat import original_error, pipeline_stage

from .microbatch import RunForward
from .pipeline_checks import refuse_kept, side_values, watch_hooks
from .tied_weights import Ties

_DOING = "running the pipeline"
_MAX_INFERRED = 1024


def _signature(value: Any) -> Any:
    """What may decide the shapes between the stages."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, Mapping):
        return tuple((key, _signature(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if isinstance(value, int) else type(value)


class _Module(nn.Module):
    def __init__(self, forward: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.forward = forward


@dataclass
class _Run:
    """What lasts for one batch."""

    batches: list[Any]  # The micro-batches that have not been started.
    run_forward: RunForward
    loss_scale: float
    syncing: bool  # Whether the last backward pass averages the gradients.
    seed: int  # Every stage starts a micro-batch from the same seed.
    losses: list[torch.Tensor] = field(default_factory=list)
    sending: list[Callable[[], None]] = field(default_factory=list)  # Each waits until a message has gone.


class Pipeline:
    def __init__(self, param_map: ParamMap) -> None:
        assert param_map.plan.mesh is not None
        self._param_map, self._engine = param_map, param_map.engine
        self._ranks, self._mesh = param_map.ranks, param_map.plan.mesh
        self._index, self._device = param_map.ranks.place.stage, param_map.ranks.device
        self._is_last = self._index == self._mesh.grid.stages - 1
        self.runner, self._ties = StageRunner(param_map.model, self._mesh, self._index, self._device), Ties(param_map)
        self.runner.own_randomness = lambda: seeded(draw_seed(), param_map.ranks.device)
        wide = any(info.meta.dtype == torch.float64 for info in param_map.by_name.values())
        self._loss_dtype = torch.float64 if wide else torch.float32
        self._inferred: dict[Any, tuple[OutputSpecs, list[BufferLayout]]] = {}
        self._messages: list[BufferLayout] = []  # What each stage receives.
        self._schedule: Any = None
        self._key: Any = None  # What `_schedule` was built for.
        self._run: _Run | None = None
        self._failure: Exception | None = None
        # NCCL needs every rank of a group in its first operation, which a message between two stages is not.
        self._ranks.pipeline.all_reduce(torch.zeros(1, device=self._device))

    def run(self, batches: list[Any], run_forward: RunForward, loss_scale: float) -> torch.Tensor:
        """Returns the mean loss. With gradients turned off, it runs forward only."""
        trains, comm = torch.is_grad_enabled(), self._ranks.pipeline
        with self._engine.microbatching() as syncing:
            self._prepare(batches[0], run_forward)
            if trains:
                with self._noting_failure():
                    self._ties.open()
            seed, count = comm.broadcast_value(draw_seed(), 0, _DOING), len(batches)
            self._run = run = _Run(list(batches), run_forward, loss_scale, syncing, seed)
            try:
                with generators_kept(), comm.reporting(_DOING):
                    inputs = [torch.zeros(count, buffer_numel([]), device=self._device)] if self._index == 0 else []
                    self._schedule.step(*inputs, target=torch.zeros(count) if trains else None, return_outputs=False)
            finally:
                self._run = None
            for finish in run.sending:
                finish()
        self._raise_failure()
        if trains:
            self._ties.close()
        loss = torch.zeros((), dtype=self._loss_dtype, device=self._device)
        loss += torch.stack(run.losses).mean(dtype=self._loss_dtype) if self._is_last else 0
        self._ranks.pipeline.all_reduce(loss)
        return loss

    def _prepare(self, batch: Any, run_forward: RunForward) -> None:
        """torch's stages have buffers of fixed sizes, so a batch of other shapes gets new ones."""
        model, world = self._param_map.model, self._ranks.world
        modes = [flag for module in model.modules() for flag in (module.training, bool(module._forward_hooks))]
        modes += [p.requires_grad for p in model.parameters()]
        key = (_signature(batch), bytes(modes), torch.is_grad_enabled(), torch.is_autocast_enabled(self._device.type))
        changes = torch.tensor([key not in self._inferred, key != self._key], dtype=torch.uint8, device="cpu")
        is_new, has_changed = world.all_gather_cpu(changes, _DOING).any(dim=0).tolist()
        if is_new or has_changed:
            self._schedule = self._key = None
            if is_new:
                inferred = self._infer_shapes(batch, run_forward)
                self._inferred = dict(list(self._inferred.items())[-_MAX_INFERRED:]) | {key: inferred}
            self.runner.output_specs, self._messages = self._inferred[key]
            self._schedule, self._key = self._build(), key

    def _infer_shapes(self, batch: Any, run_forward: RunForward) -> tuple[OutputSpecs, list[BufferLayout]]:
        """Each stage in turn runs a micro-batch that leaves no trace, and tells the later ones the shapes."""
        runner, model, messages = self.runner, self._param_map.model, list[BufferLayout]([[]])
        runner.output_specs, left = {}, list[Any]()
        for stage in range(self._mesh.grid.stages - 1):
            if stage == self._index:
                state, before = ModuleState(model), side_values(model)
                received = torch.zeros(buffer_numel(messages[stage]), device=self._device, requires_grad=True)
                kept = watch_hooks(model, self._mesh)
                with generators_kept(), self._noting_failure():
                    for module in model.modules():
                        module._buffers.update(map_tensors(module._buffers, torch.clone))
                    copy = snapshot(map_tensors(batch, torch.clone))
                    runner.run(functools.partial(run_forward, copy), received, messages[stage], records=True)
                left = [(*key, meta_of(t)) for key, t in side_values(model).items() if before.get(key) is not t]
                state.restore()
                with self._noting_failure():
                    refuse_kept(kept)
            self._raise_failure()
            runner.output_specs, sent, left = self._ranks.pipeline.broadcast_value(
                (runner.output_specs, runner.sent, left), stage, _DOING
            )
            if stage < self._index:  # A loss that reads these must not miss them.
                for name, key, meta in left:
                    vars(model.get_submodule(name))[key] = RemoteTensor(meta, self._device, f"{name}.{key}")
            messages.append([(meta, needs_grad) for meta, needs_grad in sent])
        return runner.output_specs, messages

    def _build(self) -> Any:
        mesh, index, trains = self._mesh, self._index, torch.is_grad_enabled()
        received = (buffer_numel(self._messages[index]),) if index else (1, buffer_numel([]))
        sent = () if self._is_last else (buffer_numel(self._messages[index + 1]),)
        stage = pipeline_stage(
            self._backward,
            _Module(self._forward),
            index,
            mesh.grid.stages,
            self._device,
            torch.empty(received, device="meta", requires_grad=trains and index > 0),
            torch.empty(sent, device="meta", requires_grad=trains),
            group=self._ranks.pipeline.group,
        )
        kind = Schedule1F1B if mesh.schedule == "1f1b" else ScheduleGPipe
        return kind(stage, mesh.microbatches, (lambda loss, _: loss) if trains else None, scale_grads=False)

    def _forward(self, received: torch.Tensor) -> torch.Tensor:
        assert self._run is not None
        run = self._run
        batch, index = run.batches.pop(0), self._index
        seed_all(run.seed + len(run.batches))
        received = received if index else received.detach().requires_grad_()
        if self._failure is None:
            with self._noting_failure():
                result = self.runner.run(lambda: run.run_forward(batch), received, self._messages[index])
                if self._is_last:
                    if result.numel() != 1:
                        raise ElixirError(f"the loss must be one number, and has shape {tuple(result.shape)}")
                    run.losses.append(result.detach().reshape(()))
                    result = (
                        (result.to(self._loss_dtype) * (run.loss_scale / self._mesh.microbatches)).float().reshape(())
                    )
                elif self.runner.sent != self._messages[index + 1]:
                    raise off_path_error(f"what it gives to {self._mesh.boundaries[index].unit} has changed its shapes")
        if self._failure is not None:
            shape = () if self._is_last else (buffer_numel(self._messages[index + 1]),)
            result = received.flatten()[0] * received.new_zeros(shape)
        if result.requires_grad:  # The data ranks of this stage need it in their collectives, whatever it computes.
            result.register_hook(lambda _: self._engine.enter_backward())
        return result  # type: ignore[no-any-return]

    def _backward(
        self, number: int, output: torch.Tensor, received: torch.Tensor, backward: Callable[[], None]
    ) -> None:
        """Which gradients exist goes from host to host, so that no host waits for its device to learn it."""
        assert self._run is not None
        run, engine, runner, comm, index = self._run, self._engine, self.runner, self._ranks.pipeline, self._index
        runner.graded_inputs.flags = [False] * len(self._messages[index])
        if not self._is_last:
            flags = torch.empty(len(self._messages[index + 1]) + 1, dtype=torch.bool, device="cpu")
            runner.graded_outputs.flags = comm.receive(flags, index + 1, _DOING)[1:].tolist()
        own = {id(received), *(id(slot.parameter) for slot in self._engine.slots if run.loss_scale != 1)}
        syncing = run.syncing and number == self._mesh.microbatches - 1
        with engine.syncing_gradients(syncing), engine.scaled_by(run.loss_scale):
            with self._noting_failure(), unscaling_others(output, own, run.loss_scale):
                backward()
            with self._noting_failure():
                engine.recover()
        if index:
            flags = torch.tensor([True, *runner.graded_inputs.flags], device="cpu")  # gloo sends nothing empty.
            run.sending.append(comm.send(flags, index - 1, _DOING))

    @contextlib.contextmanager
    def _noting_failure(self) -> Any:
        """See Note [Failed stages]."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or original_error(error)

    def _raise_failure(self) -> None:
        def stage_failed(rank: int, problem: str) -> str:
            return (
                f"stage {self._mesh.grid.place(rank).stage} of the pipeline failed on rank {rank}, with {problem}\n"
                "The gradients are incomplete: call zero_grad() on every rank before going on"
            )

        failure, self._failure = self._failure, None
        raise_on_all_ranks(self._ranks.world, failure, _DOING, stage_failed)

    def close(self) -> None:
        self.runner.close()
        self._schedule = None
