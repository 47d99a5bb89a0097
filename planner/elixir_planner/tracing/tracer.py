"""Swaps fake weights into a model, runs one step under the recorder, and leaves everything as it was."""

import gc
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import ElixirError
from ..placement import ALIGN_BYTES
from ..step import StepFn, call_model, cast_dtype, loss_of
from ..structures import ModuleState, map_tensors, snapshot, tensors_in
from ..units import round_up
from .fakes import MAX_REAL_NUMEL, Fakes, quiet_fakes
from .kernels import gpu_kernels
from .recorder import Recorder
from .trace import Op, Trace, Weight


def weights_of(model: nn.Module, precision: str | None) -> list[Weight]:
    """Each parameter once, under its first name."""
    if not isinstance(model, nn.Module):
        raise ElixirError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    weights = []
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.parameter.UninitializedParameter):
            raise ElixirError(f"{name} is lazy and has no shape yet. Run one forward pass first")
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
            raise ElixirError(
                f"{name} is a {type(parameter).__name__} ({parameter.layout}), which cannot be cut into flat shards. "
                "Use a model with ordinary dense parameters: not quantised, and not wrapped already"
            )
        weights.append(Weight(name, tuple(parameter.shape), cast_dtype(parameter, precision), parameter.requires_grad))
    if not weights:
        raise ElixirError("the model has no parameters, so there is nothing to place")
    return weights


def untraced(model: nn.Module, precision: str | None) -> Trace:
    """Without a sample input, assume that weights are used in the order in which they were registered."""
    trace = Trace(weights_of(model, precision), passes=[("forward", False), ("backward", False)])
    Recorder(trace, Fakes())
    trace.ops = [Op("use", 0, 0, uses=(index,)) for index in range(len(trace.weights))]
    for index, weight in reversed(list(enumerate(trace.weights))):
        trace.ops.append(Op("use", 0, 1, uses=(index,), grads=(index,) * weight.trainable))
    trace.buffer_bytes = sum(buffer.numel() * buffer.element_size() for buffer in model.buffers())
    for (
        name,
        _,
    ) in model.named_buffers():  # Without a trace, guess that a layer's buffers meet that layer's weights.
        if precision and any(True for _ in model.get_submodule(name.rpartition(".")[0]).parameters(recurse=False)):
            trace.cast_buffers.add(name)
    trace.notes.append("No sample input was traced: the predictions leave out activations and compute.")
    return trace


def trace_step(model: nn.Module, inp: Any, step_fn: StepFn | None, precision: str | None, gpu: bool) -> Trace:
    """Buffers keep their dtype at first. If some turn out to need the cast, the step is traced again with it."""
    cast_buffers: set[str] = set()
    while True:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors_in(inp))
        trace = Trace(weights_of(model, precision), input_shapes=shapes, cast_buffers=cast_buffers)
        clashing = _record(trace, model, inp, step_fn, precision, gpu)
        if clashing <= cast_buffers:
            return trace
        cast_buffers = cast_buffers | clashing


def _record(
    trace: Trace, model: nn.Module, inp: Any, step_fn: StepFn | None, precision: str | None, gpu: bool
) -> set[str]:
    fakes = Fakes()
    recorder = Recorder(trace, fakes)
    with ExitStack() as stack:
        stack.callback(ModuleState(model).restore)
        stack.enter_context(_repeatable())
        stack.enter_context(quiet_fakes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if gpu:
            stack.enter_context(gpu_kernels())
        _swap_tensors(model, recorder, precision)
        recorder.watch(model)
        inp = map_tensors(snapshot(inp), lambda tensor: _stand_in(tensor, tensor.dtype, fakes))
        model.register_forward_pre_hook(
            lambda _, args, kwargs: map_tensors((args, kwargs), lambda t: t.to(cast_dtype(t, precision))),
            prepend=True,
            with_kwargs=True,
        )
        for tensor in tensors_in(inp):
            recorder.track(tensor)
        try:
            with recorder, torch.autograd.graph.saved_tensors_hooks(recorder.pack, recorder.unpack):
                _run_step(model, inp, step_fn, trace)
        except ElixirError:
            raise
        except Exception as error:
            if recorder.mixing.clashing:
                return recorder.mixing.clashing
            raise ElixirError(
                f"the step failed while being traced: {type(error).__name__}: {error}\n"
                "Check that it runs on the plain model with this input. A tuple is passed as positional arguments "
                "and a mapping as keywords; step_fn=lambda model, inp: ... calls the model in any other way"
            ) from error
    if fakes.assumed:
        trace.notes.append(
            f"Control flow or shapes depend on values ({', '.join(sorted(fakes.assumed))}). The trace assumed "
            "random ones, such as balanced routing. Other paths train correctly, at another speed and activation size."
        )
    return recorder.mixing.clashing


def _run_step(model: nn.Module, inp: Any, step_fn: StepFn | None, trace: Trace) -> None:
    if step_fn is None:
        output = call_model(model, inp)  # Held through backward, as most training loops hold it.
        if any(weight.trainable for weight in trace.weights):
            loss_of(output).backward()
        return
    # A step written for the wrapped model may call `model.backward(loss)`.
    vars(model).setdefault("backward", getattr(model, "backward", torch.Tensor.backward))
    result = step_fn(model, inp)
    if not any(op.grads for op in trace.ops) and any(weight.trainable for weight in trace.weights):
        if result is None:
            raise ElixirError("step_fn gave no weight a gradient and returned nothing. Return the loss from it")
        loss_of(result).backward()


def _stand_in(tensor: torch.Tensor, dtype: torch.dtype, fakes: Fakes) -> torch.Tensor:
    """A private copy on the CPU if its values may matter, else a fake."""
    if tensor.is_meta or (tensor.is_floating_point() and tensor.numel() > MAX_REAL_NUMEL // 16):
        if tensor.is_floating_point():
            return fakes.like(tensor, dtype).requires_grad_(tensor.requires_grad)
        return torch.zeros(tensor.shape, dtype=dtype, device="cpu")
    return tensor.detach().to("cpu", dtype, copy=True).requires_grad_(tensor.requires_grad)


def _swap_tensors(model: nn.Module, recorder: Recorder, precision: str | None) -> None:
    trace, swapped = recorder.trace, dict[int, torch.Tensor]()
    for index, (parameter, weight) in enumerate(zip(model.parameters(), trace.weights, strict=True)):
        swapped[id(parameter)] = fake = nn.Parameter(recorder.fakes.like(parameter, weight.dtype), weight.trainable)
        recorder.add_weight(index, fake)
    for name, buffer in model.named_buffers():
        wanted = cast_dtype(buffer, precision)
        swapped[id(buffer)] = copy = _stand_in(
            buffer, wanted if name in trace.cast_buffers else buffer.dtype, recorder.fakes
        )
        recorder.add_buffer(copy)
        trace.buffer_bytes += round_up(copy.numel() * copy.element_size(), ALIGN_BYTES)
        if copy.dtype != wanted:
            recorder.mixing.add(name, copy, wanted)

    def swap(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in swapped:
            return swapped[id(tensor)]
        if id(tensor._base) in swapped:
            return swapped[id(tensor._base)].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return _stand_in(tensor, tensor.dtype, recorder.fakes)

    for module in model.modules():
        registries: tuple[Any, ...] = (module._parameters, module._buffers)
        for registry in registries:
            registry.update({name: swapped[id(held)] for name, held in registry.items() if held is not None})
        for name, value in vars(module).items():  # Weights and views of them that a layer holds by itself.
            if isinstance(value, torch.Tensor | list | tuple):
                vars(module)[name] = map_tensors(value, swap)


@contextmanager
def _repeatable() -> Iterator[None]:
    """Seed every generator and put it back afterwards. The cycle collector would free tensors at odd times."""
    python_state, numpy_state, collecting = random.getstate(), np.random.get_state(), gc.isenabled()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        gc.disable()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            if collecting:
                gc.enable()
