"""Traces one training step: runs it on fake weights, and returns a record of its operators and activations.

Some facts show only while the step runs, such as that an input or a buffer has to be cast to 16 bits, or that the
model refuses a made-up value. The step is then traced again with that fact, until a run finds nothing new.
`step_runner` does each single run.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.input_casts import InputCasts
from elixir_planner.modeling.quantized.packing import shown_packed
from elixir_planner.modeling.step import StepFn
from elixir_planner.modeling.versions import libraries_of
from elixir_planner.modeling.weights import weights_of
from elixir_planner.utils.log import log_time, logger
from elixir_planner.utils.module_state import ModuleState
from elixir_planner.utils.pytree import tensors_in

from . import custom_kernels
from .data_dependent import ValueGuesser
from .fake_mode import FakeRunner
from .fake_params import KeepsOwnDtype
from .input_dtypes import InputDtypes, MustBeCast
from .ir import Op, Trace
from .recorder import Recorder
from .step_runner import Override, TraceSetup, clear_fake_caches, record_step
from .value_checks import CheckOutcomes

_HIGH_DRAW, _LOW_DRAW = 1 - 2**-8, 2**-24


def untraced(model: nn.Module, precision: str | None) -> Trace:
    """Without a sample input, assume that weights are used in the order in which they were registered."""
    trace = Trace(weights_of(model, precision), passes=[("forward", False), ("backward", False)])
    Recorder(trace, FakeRunner(ValueGuesser(_HIGH_DRAW, CheckOutcomes())), InputDtypes(precision))
    trace.ops = [Op("use", 0, 0, uses=(index,)) for index in range(len(trace.weights))]
    for index, weight in reversed(list(enumerate(trace.weights))):
        trace.ops.append(Op("use", 0, 1, uses=(index,), grads=(index,) if weight.trainable else ()))
    trace.buffer_bytes = sum(buffer.numel() * buffer.element_size() for buffer in model.buffers())
    # Without a trace, guess that a layer's buffers meet that layer's weights.
    for name, _ in model.named_buffers():
        if precision and any(True for _ in model.get_submodule(name.rpartition(".")[0]).parameters(recurse=False)):
            trace.cast_buffers.add(name)
    trace.notes.append("No sample input was traced: the predictions leave out activations and compute.")
    return trace


@log_time("tracing")
def trace_step(
    model: nn.Module,
    inp: Any,
    step_fn: StepFn | None,
    precision: str | None,
    gpu: int,
    input_casts: InputCasts | None = None,
    overrides: Sequence[Override] = (),
) -> Trace:
    """Trace the step in training mode if it runs in that mode. The model is left as it was found.

    Pretrained models come in evaluation mode, where dropout saves no activations, so a trace in it would predict too
    little memory. `gpu` is the compute capability whose operators to trace, or 0. `input_casts` fixes which inputs are
    cast, and otherwise the trace finds that out.

    Before each run, the `overrides` are called in order with the model, which by then has its fake weights. They need
    not undo what they do to the modules' attributes and hooks.
    """
    with shown_packed(model) as is_quantized:
        trace = _trace_training(TraceSetup(model, inp, step_fn, precision, gpu, input_casts, overrides))
    if is_quantized:
        trace.notes.append("Each byte of a quantised weight is counted as one parameter.")
    return trace


def _trace_training(setup: TraceSetup) -> Trace:
    model = setup.model
    if isinstance(model, nn.Module) and not model.training and any(p.requires_grad for p in model.parameters()):
        state = ModuleState(model)
        try:
            model.train()
            return _trace_most_layers(setup)
        except ElixirError:  # The sample may suit evaluation mode only. If it suits neither, the next trace says why.
            logger.debug("tracing again: the step failed in training mode")
        finally:
            state.restore()
        trace = _trace_most_layers(setup)
        trace.notes.append("The step runs in evaluation mode only. Training mode may need more memory.")
        return trace
    return _trace_most_layers(setup)


def _trace_most_layers(setup: TraceSetup) -> Trace:
    """A model that skips layers at random is traced with the draws under which it skips fewer."""
    trace, guesser = _trace_with(_HIGH_DRAW, setup)
    if guesser.reads["chance"] and _unused(trace):
        logger.debug("tracing again: other random draws may skip fewer layers")
        other, _ = _trace_with(_LOW_DRAW, setup)
        trace = other if len(_unused(other)) < len(_unused(trace)) else trace
    if unused := _unused(trace):
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        trace.notes.append(
            f"The sample did not use {unused[0]}{others}. "
            "A step that does still trains correctly, and may need more memory for activations."
        )
    return trace


def _unused(trace: Trace) -> list[str]:
    used = {index for op in trace.ops for index in (*op.uses, *op.grads)}
    return [weight.name for index, weight in enumerate(trace.weights) if index not in used]


def _trace_with(draw: float, setup: TraceSetup) -> tuple[Trace, ValueGuesser]:
    """Trace until a run needs no further change. `draw` is the value of every lone random number.

    At first, `precision` casts every weight, and no buffer or input. Each exception to that means another run.
    """
    model, precision = setup.model, setup.precision
    cast_buffers, cast_inputs, uncast, warm = set[str](), set[str](), set[str](), False
    shapes = tuple(tuple(tensor.shape) for tensor in tensors_in(setup.inp))
    outcomes, returned = CheckOutcomes(), set[str]()
    while True:
        trace = Trace(weights_of(model, precision, uncast), input_shapes=shapes, cast_buffers=cast_buffers)
        inputs = InputDtypes(precision, cast_inputs, setup.input_casts)
        recorder = Recorder(trace, FakeRunner(ValueGuesser(draw, outcomes)), inputs, bool(setup.gpu))
        try:
            record_step(recorder, setup)
        except KeepsOwnDtype as kept:
            logger.debug("tracing again: %s must keep the model's own dtype", sorted(kept.names))
            uncast |= kept.names
            clear_fake_caches(recorder)
            continue
        except MustBeCast:
            logger.debug("tracing again: the inputs %s must be cast", sorted(inputs.needing_cast))
            cast_inputs |= inputs.needing_cast
            returned |= inputs.returned
            clear_fake_caches(recorder)
            continue
        except ElixirError as error:
            if recorder.buffer_dtypes.clashing <= cast_buffers:
                clear_fake_caches(recorder)
                if inputs.offered:  # The model may check an input's dtype itself. Suspect first those not yet read.
                    logger.debug("tracing again: the step failed with the inputs %s uncast", sorted(inputs.offered))
                    cast_inputs |= inputs.needing_cast or inputs.offered - inputs.used or inputs.offered
                    continue
                if outcomes.revise(error.__cause__):
                    logger.debug("tracing again: the model refused a made-up value")
                    continue
                raise
        # A step that fills a cache outside the model is not like the later ones, nor like the next trace.
        filled = clear_fake_caches(recorder)
        unused = inputs.offered - inputs.used  # They are cast, since nothing is known of the branch that uses them.
        if recorder.buffer_dtypes.clashing <= cast_buffers and not unused and (warm or not filled):
            trace.input_casts = inputs.casts
            if returned:
                trace.notes.append(
                    f"The input {min(returned)} is cast to {precision}, since it would widen a tensor that the model "
                    "returns. If that is a loss for each sample, return its mean, and the input keeps its values."
                )
            trace.notes += recorder.fake_runner.guesser.notes() + custom_kernels.notes(trace)
            trace.libraries = libraries_of(model)
            return trace, recorder.fake_runner.guesser
        clashing = recorder.buffer_dtypes.clashing
        logger.debug(
            "tracing again: buffers to cast %s, unused inputs %s, filled a cache: %s",
            sorted(clashing - cast_buffers),
            sorted(unused),
            filled,
        )
        cast_buffers, cast_inputs, warm = cast_buffers | clashing, cast_inputs | unused, True
