"""Swaps fake weights into a model, runs one step under the recorder, and leaves everything as it was."""

import contextvars
import functools
import gc
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.input_casts import InputCasts
from elixir_planner.modeling.step import StepFn, call_model, loss_of
from elixir_planner.modeling.versions import libraries_of
from elixir_planner.modeling.weights import weights_of
from elixir_planner.utils.module_state import ModuleState
from elixir_planner.utils.pytree import map_tensors, snapshot, tensors_in

from .cuda_ops import gpu_kernels
from .data_dependent import Guesses
from .fake_mode import Fakes, holds_fakes, quiet_fakes
from .fake_params import KeepsOwnDtype, swap_tensors, traced_copy
from .input_dtypes import InputDtypes, MustBeCast
from .ir import Op, Trace
from .isolation import left_as_found, repeatable
from .recorder import Recorder
from .value_checks import Answers

_HIGH_DRAW, _LOW_DRAW = 1 - 2**-8, 2**-24


def untraced(model: nn.Module, precision: str | None) -> Trace:
    """Without a sample input, assume that weights are used in the order in which they were registered."""
    trace = Trace(weights_of(model, precision), passes=[("forward", False), ("backward", False)])
    Recorder(trace, Fakes(Guesses(_HIGH_DRAW, Answers())), InputDtypes(precision))
    trace.ops = [Op("use", 0, 0, uses=(index,)) for index in range(len(trace.weights))]
    for index, weight in reversed(list(enumerate(trace.weights))):
        trace.ops.append(Op("use", 0, 1, uses=(index,), grads=(index,) * weight.trainable))
    trace.buffer_bytes = sum(buffer.numel() * buffer.element_size() for buffer in model.buffers())
    # Without a trace, guess that a layer's buffers meet that layer's weights.
    for name, _ in model.named_buffers():
        if precision and any(True for _ in model.get_submodule(name.rpartition(".")[0]).parameters(recurse=False)):
            trace.cast_buffers.add(name)
    trace.notes.append("No sample input was traced: the predictions leave out activations and compute.")
    return trace


class _Setup(NamedTuple):
    model: nn.Module
    inp: Any
    step_fn: StepFn | None
    precision: str | None
    gpu: bool
    input_casts: InputCasts | None  # None: the trace decides.


def trace_step(
    model: nn.Module,
    inp: Any,
    step_fn: StepFn | None,
    precision: str | None,
    gpu: bool,
    input_casts: InputCasts | None = None,
) -> Trace:
    """Pretrained models come in evaluation mode, where dropout saves nothing. So training mode is tried first."""
    setup = _Setup(model, inp, step_fn, precision, gpu, input_casts)
    if isinstance(model, nn.Module) and not model.training and any(p.requires_grad for p in model.parameters()):
        state = ModuleState(model)
        try:
            model.train()
            return _trace_most_layers(setup)
        except ElixirError:
            pass  # The sample may suit evaluation mode only. If it suits neither, the next trace says why.
        finally:
            state.restore()
        trace = _trace_most_layers(setup)
        trace.notes.append("The step runs in evaluation mode only. Training mode may need more memory.")
        return trace
    return _trace_most_layers(setup)


def _trace_most_layers(setup: _Setup) -> Trace:
    """A model that skips layers at random is traced with the draws under which it skips fewer."""
    trace, guesses = _trace_with(_HIGH_DRAW, setup)
    if guesses.reads["chance"] and _unused(trace):
        other, _ = _trace_with(_LOW_DRAW, setup)
        trace = other if len(_unused(other)) < len(_unused(trace)) else trace
    if unused := _unused(trace):
        trace.notes.append(
            f"The sample did not use {unused[0]}{f' and {len(unused) - 1} more' * (len(unused) > 1)}. "
            "A step that does still trains correctly, and may need more memory for activations."
        )
    return trace


def _unused(trace: Trace) -> list[str]:
    used = {index for op in trace.ops for index in (*op.uses, *op.grads)}
    return [weight.name for index, weight in enumerate(trace.weights) if index not in used]


def _trace_with(draw: float, setup: _Setup) -> tuple[Trace, Guesses]:
    """At first `precision` casts every weight, and no buffer or input. Each exception found means another trace."""
    model, precision = setup.model, setup.precision
    cast_buffers, cast_inputs, uncast, warm = set[str](), set[str](), set[str](), False
    shapes = tuple(tuple(tensor.shape) for tensor in tensors_in(setup.inp))
    answers = Answers()
    while True:
        trace = Trace(weights_of(model, precision, uncast), input_shapes=shapes, cast_buffers=cast_buffers)
        inputs = InputDtypes(precision, cast_inputs, setup.input_casts)
        recorder = Recorder(trace, Fakes(Guesses(draw, answers)), inputs)
        try:
            _record(recorder, setup)
        except KeepsOwnDtype as kept:
            uncast |= kept.names
            _settle_caches(recorder)
            continue
        except MustBeCast as needed:
            cast_inputs |= needed.names
            _settle_caches(recorder)
            continue
        except ElixirError as error:
            if recorder.mixing.clashing <= cast_buffers:
                _settle_caches(recorder)
                if inputs.offered:  # The model may check an input's dtype itself. Suspect first those not yet read.
                    cast_inputs |= inputs.offered - inputs.used or inputs.offered
                    continue
                if answers.revise(error.__cause__):
                    continue
                raise
        # A step that fills a cache outside the model is not like the later ones, nor like the next trace.
        filled = _settle_caches(recorder)
        unused = inputs.offered - inputs.used  # They are cast, since nothing is known of the branch that uses them.
        if recorder.mixing.clashing <= cast_buffers and not unused and (warm or not filled):
            trace.input_casts = inputs.casts
            trace.notes += recorder.fakes.guesses.notes()
            trace.libraries = libraries_of(model)
            return trace, recorder.fakes.guesses
        cast_buffers, cast_inputs, warm = cast_buffers | recorder.mixing.clashing, cast_inputs | unused, True


def _settle_caches(recorder: Recorder) -> bool:
    """Whether real tensors outlive the step. Fake ones must not stay in an `lru_cache`, for training to find."""
    if recorder.survivors():
        gc.collect(1)
    devices = {storage.device.type for storage in recorder.survivors()}
    if "meta" in devices:
        kind = type(functools.cache(int))
        for cache in gc.get_objects():
            if type(cache) is kind and holds_fakes(gc.get_referents(cache)):
                cache.cache_clear()
    return "cpu" in devices


def _record(recorder: Recorder, setup: _Setup) -> None:
    model, inp, step_fn, precision, gpu, _ = setup
    trace, fakes = recorder.trace, recorder.fakes
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(left_as_found(model, [step_fn, inp], fakes.edits))
        stack.callback(recorder.give_back)
        stack.enter_context(repeatable())
        stack.enter_context(quiet_fakes())
        stack.enter_context(fakes.exporting())
        stack.enter_context(torch.device("cpu") if torch.get_default_device().type != "cpu" else nullcontext())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if gpu:
            stack.enter_context(gpu_kernels())
        swap_tensors(model, recorder, precision)
        recorder.watch(model)
        inp = map_tensors(snapshot(inp), lambda tensor: traced_copy(tensor, tensor.dtype, fakes))
        fakes.guesses.mark(tensors_in(inp), "input")
        for tensor in tensors_in(inp):
            recorder.track(tensor)
        try:
            with recorder, torch.autograd.graph.saved_tensors_hooks(recorder.pack, recorder.unpack):
                contextvars.copy_context().run(_run_step, model, inp, step_fn, trace)
        except (ElixirError, KeepsOwnDtype, MustBeCast):
            raise
        except Exception as error:
            raise ElixirError(
                f"the step failed while being traced: {type(error).__name__}: {error}\n"
                "Check that it runs on the plain model with this input. A tuple is passed as positional arguments "
                "and a mapping as keywords; step_fn=lambda model, inp: ... calls the model in any other way"
                + f". precision={precision!r} casts all weights and float inputs, unlike autocast"
                * bool(precision)
            ) from error


def _run_step(model: nn.Module, inp: Any, step_fn: StepFn | None, trace: Trace) -> None:
    if step_fn is None:
        output = call_model(model, inp)  # Held through backward, as most training loops hold it.
        if any(weight.trainable for weight in trace.weights):
            loss_of(output).backward()
        return
    # A step may be written for the wrapped model.
    for name, stand_by in (("backward", torch.Tensor.backward), ("no_sync", nullcontext), ("module", model)):
        if not hasattr(model, name):
            vars(model)[name] = stand_by
    result = step_fn(model, inp)
    if not any(op.grads for op in trace.ops) and any(weight.trainable for weight in trace.weights):
        if result is None:
            raise ElixirError("step_fn gave no weight a gradient and returned nothing. Return the loss from it")
        loss_of(result).backward()
