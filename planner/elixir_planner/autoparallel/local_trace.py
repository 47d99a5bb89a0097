"""Traces the local model, which is the part of the model that one rank of a mesh holds.

That is its stage's weights, with only a shard of each split one. The trace runs the same code from `parallel` as
training does, with collectives that only record their sizes.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.step import cast_dtype
from elixir_planner.parallel.pp.p2p_buffer import BufferLayout, buffer_numel
from elixir_planner.parallel.pp.remote_tensor import remote_weight
from elixir_planner.parallel.pp.stage import StageRunner
from elixir_planner.parallel.tp.redistribute import TensorCollectives
from elixir_planner.parallel.tp.tensor import SplitTensor, full_outputs, split_weight
from elixir_planner.plan.mesh import Mesh, local_shape
from elixir_planner.tracing.ir import Op, Trace
from elixir_planner.tracing.recorder import Recorder
from elixir_planner.utils.module_state import ModuleState
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.torch_compat import without_dispatch_modes

from .observe import Step
from .pp_partition import Partition

_CPU = torch.device("cpu")
# The host's work, in operator launches.
_SPLIT_LAUNCHES = 4.0  # Applying a rule, for each split tensor that it makes.
_COLLECTIVE_LAUNCHES = 18.0  # A DTensor's redistribution.
_SKIP_LAUNCHES = 3.0  # Passing a unit of another stage.


@dataclass
class LocalTrace:
    """`collectives` has, for each along a tensor axis, the operator that waits, the axis, and the bytes gathered."""

    trace: Trace
    collectives: list[tuple[Op, int, int]] = field(default_factory=list)


class _TracedCollectives(TensorCollectives):
    def __init__(self, mesh: Mesh, found: LocalTrace) -> None:
        super().__init__(mesh.grid.tensor)
        self._found = found

    def _note(self, result: torch.Tensor, axis: int, rounds: int) -> torch.Tensor:
        op = self._found.trace.ops[-1]
        op.extra_launches += _COLLECTIVE_LAUNCHES
        self._found.collectives.append((op, axis, rounds * result.nbytes))
        return result

    def on_split(self) -> None:
        for op in self._found.trace.ops[-1:]:
            op.extra_launches += _SPLIT_LAUNCHES

    def all_reduce(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return self._note(super().all_reduce(tensor, axis), axis, 2)

    def all_gather(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return self._note(super().all_gather(tensor, axis), axis, 1)


def trace_local(step: Step, mesh: Mesh, partition: Partition | None, stage: int) -> LocalTrace:
    model, splits = step.model, {split.name: split for split in mesh.splits}
    originals = dict(model.named_parameters())
    names = {id(parameter): name for name, parameter in originals.items()}
    registries: list[dict[str, Any]] = [module._parameters for module in model.modules()]
    entries = [(each, key, names[id(p)]) for each in registries for key, p in each.items() if p is not None]

    @functools.cache
    def local(name: str) -> nn.Parameter | None:
        parameter = originals[name]
        if partition and name not in partition.weights[stage]:
            return None
        if name not in splits:
            return parameter
        shape = local_shape(parameter.shape, splits[name].cuts, mesh.grid.tensor)
        return nn.Parameter(torch.empty(shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)

    def run(recorder: Recorder, inp: Any) -> tuple[Any, LocalTrace]:
        found = LocalTrace(recorder.trace)
        collectives, seen = _TracedCollectives(mesh, found), dict[str, Any]()
        for registry, key, name in entries:
            if name not in seen:
                seen[name] = fake = registry[key]
                if fake is None:
                    dtype = cast_dtype(originals[name], step.precision)
                    seen[name] = remote_weight(name, originals[name], dtype, _CPU)
                elif name in splits:
                    seen[name] = split_weight(name, fake, splits[name].cuts, collectives, splits[name].gathers)
            registry[key] = seen[name]
        model.register_forward_hook(full_outputs)
        if splits:
            for module in model.modules():
                module.register_forward_pre_hook(functools.partial(_see_arguments, recorder), with_kwargs=True)
        if partition is None:
            return step.call(inp), found
        return _run_stage(step, mesh, partition, stage, recorder, inp), found

    state = ModuleState(model)
    try:
        for registry, key, name in entries:
            registry[key] = local(name)
        return step.trace(run)[1]
    finally:
        state.restore()


def _see_arguments(recorder: Recorder, module: nn.Module, args: Any, kwargs: Any) -> None:
    """A checkpoint would save a split argument's wrapper, and lose its shard's history."""
    if any(isinstance(tensor, SplitTensor) for tensor in tensors_in((args, kwargs))):
        recorder.forbid_replay(innermost=True)


def _run_stage(step: Step, mesh: Mesh, partition: Partition, stage: int, recorder: Recorder, inp: Any) -> Any:
    runner, layout = StageRunner(step.model, mesh, stage, _CPU), partition.buffer_layouts[stage]
    runner.output_specs, runner.on_edge = partition.output_specs, recorder.forbid_replay
    received = _buffer(recorder, layout)
    received.requires_grad_().register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", None))
    try:
        result = runner.run(lambda: step.call(inp), received, layout)
    except ElixirError as error:
        raise ElixirError(f"the model cannot be cut into {mesh.grid.stages} pipeline stages: {error}") from error
    recorder.trace.ops[0].extra_launches += _SKIP_LAUNCHES * runner.skipped
    if stage == mesh.grid.stages - 1:
        return result
    result.backward(_buffer(recorder, runner.sent))
    return torch.zeros((), requires_grad=True)


def _buffer(recorder: Recorder, layout: BufferLayout) -> torch.Tensor:
    """The pipeline's buffers are counted apart from the trace."""
    with without_dispatch_modes():
        buffer = recorder.fake_runner.empty([buffer_numel(layout)], [1], torch.float32)
    recorder.add_buffer(buffer)
    return buffer
