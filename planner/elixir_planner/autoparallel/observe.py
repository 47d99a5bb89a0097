"""Traces one micro-batch's step with an extra observer, such as the analyses that choose splits and boundaries."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from elixir_planner.modeling.input_casts import InputCasts
from elixir_planner.modeling.step import StepFn, call_model, loss_of
from elixir_planner.tracing.ir import Trace
from elixir_planner.tracing.recorder import Recorder, active_recorder
from elixir_planner.tracing.tracer import trace_step
from elixir_planner.utils.pytree import tensors_in

Found = TypeVar("Found")


class _Backward(Exception):
    pass


class _UntilBackward(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.backward or func is torch.autograd.backward:
            raise _Backward(tensors_in(args[0]))
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Step:
    """The user's step on one micro-batch, with all that is needed to trace it."""

    model: nn.Module
    inp: Any
    step_fn: StepFn | None
    precision: str | None
    gpu: int
    input_casts: InputCasts

    def call(self, inp: Any) -> Any:
        return (self.step_fn or call_model)(self.model, inp)

    def losses(self, inp: Any) -> list[torch.Tensor]:
        """Run the step as far as its backward pass."""
        try:
            with _UntilBackward():
                result = self.call(inp)
        except _Backward as stop:
            return list(stop.args[0])
        return [loss_of(result)] if any(t.requires_grad for t in tensors_in(result)) else tensors_in(result)

    def trace(self, run: Callable[[Recorder, Any], tuple[Any, Found]]) -> tuple[Trace, Found]:
        """`run(recorder, inp)` gives the step's result and its own findings. The tracer may call it several times."""
        found: list[tuple[Trace, Found]] = []

        def step_fn(_: nn.Module, inp: Any) -> Any:
            recorder = active_recorder()
            result, findings = run(recorder, inp)
            found.append((recorder.trace, findings))
            return result

        vars(step_fn)["__wrapped__"] = self.step_fn  # The tracer restores what this can reach.
        trace = trace_step(self.model, self.inp, step_fn, self.precision, self.gpu, self.input_casts)
        return next(entry for entry in found if entry[0] is trace)

    def observe(self, run: Callable[[Recorder, Any], Found]) -> tuple[Trace, Found]:
        """`trace`, for an observer of the forward pass alone."""
        return self.trace(lambda recorder, inp: (torch.zeros((), requires_grad=True), run(recorder, inp)))
