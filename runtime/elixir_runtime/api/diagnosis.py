"""Says which of a plan's assumptions a run has broken."""

import functools
import math
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from elixir_planner.modeling.versions import other_releases
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.torch_compat import in_backward
from elixir_planner.utils.units import format_bytes
from elixir_runtime.engine.engine import Engine

from .step_timer import StepTimer

_LIVE: "weakref.WeakSet[Diagnosis]" = weakref.WeakSet()
_NOTE = "The plan predicted"
_LONG_ACCUMULATION = 64  # From here on, a sum in bf16 is off by about a percent.


@functools.cache
def _explain_uncaught() -> None:
    """A plain `loss.backward()` fails outside all of our code, so its note is added when Python reports the error."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            for diagnosis in list(_LIVE):
                diagnosis.annotate(error)
        report(kind, error, traceback)

    sys.excepthook = hook


class Diagnosis:
    def __init__(self, engine: Engine, timer: StepTimer) -> None:
        self.timer = timer
        self._engine = engine
        self._planned_numel = sum(map(math.prod, engine.plan.input_shapes))
        self._larger: list[tuple[int, ...]] | None = None
        self._forwards_in_flight = 0
        self._updated_at = engine.backward_passes  # The count at the last update.
        self._sums_in_16_bits = any(
            flat_param.chunk.trainable and flat_param.grad_dtype.itemsize == 2 for flat_param in engine.flat_params
        )
        self._backward_passes = engine.backward_passes  # As of the last forward pass.
        self.baseline_bytes = 0  # What the process held on the device apart from the engine, when it was made.
        if engine.device.type == "cuda":
            own_bytes = engine.memory.held_bytes["device"] + engine.memory.workspace_bytes
            self.baseline_bytes = torch.cuda.memory_allocated(engine.device) - own_bytes
        _LIVE.add(self)
        _explain_uncaught()

    def see_input(self, inp: Any) -> None:
        self.timer.see_forward()
        if not torch.is_grad_enabled() or in_backward():
            return
        if self._backward_passes != (count := self._engine.backward_passes):
            self._forwards_in_flight, self._backward_passes = 0, count
        self._forwards_in_flight += 1
        tensors = tensors_in(inp)
        # Another number of tensors means that a step_fn made the model's arguments from the sample.
        comparable = len(tensors) <= len(self._engine.plan.input_shapes) and self._larger is None
        if comparable and sum(tensor.numel() for tensor in tensors) > self._planned_numel:
            self._larger = [tuple(tensor.shape) for tensor in tensors]
            warnings.warn(
                f"{self._describe_input()}. The result is right, but memory may run out: search with the largest batch",
                stacklevel=2,
            )

    def see_update(self) -> None:
        count = self._engine.backward_passes
        passes, self._updated_at, self._forwards_in_flight = count - self._updated_at, count, 0
        self.timer.see_update(passes)
        if self._sums_in_16_bits and passes >= _LONG_ACCUMULATION:
            self._sums_in_16_bits = False  # One warning will do.
            warnings.warn(
                f"the gradients of {passes} backward passes were summed in 16 bits, so the later ones were rounded "
                'away in part. Search with gradient_dtype="fp32", or use fewer and larger micro-batches',
                stacklevel=4,
            )

    def _describe_input(self) -> str:
        return f"an input of shapes {self._larger} is larger than the plan's {list(self._engine.plan.input_shapes)}"

    def causes(self) -> list[str]:
        engine, plan, found = self._engine, self._engine.plan, []
        if self._larger:
            found.append(f"{self._describe_input()}: search with the largest batch")
        if releases := other_releases(engine.module, plan):
            found.append(f"{releases}: search with the same releases")
        if self._forwards_in_flight > plan.group_size * sum(each.phase == "forward" for each in plan.passes):
            found.append("several forward passes ran without a backward: use no_grad(), or describe them in step_fn")
        # The plan counts cuBLAS's workspaces, even if an earlier product has made them.
        other_bytes = self.baseline_bytes - max(plan.hardware.library_bytes - engine.memory.workspace_bytes, 0)
        if other_bytes > plan.predicted.reserve_bytes // 4:
            found.append(f"other tensors held {format_bytes(other_bytes)} at wrapping: lower device_memory by that")
        if engine.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(engine.device)
            allowed = int(total * torch.cuda.get_per_process_memory_fraction(engine.device))
            usable = min(free + torch.cuda.memory_reserved(engine.device), allowed)
            if usable < plan.predicted.device_bytes + plan.predicted.reserve_bytes:
                found.append(f"this process can have only {format_bytes(usable)} of the card: search with that budget")
        if engine.counts["late_reductions"] or any("assumed" in note for note in plan.notes):
            found.append("the step depends on its data and may have left the traced path: lower device_memory for room")
        return found or ["the loop holds tensors that the traced step did not: describe it in step_fn, or free them"]

    def annotate(self, error: BaseException) -> None:
        if not self._engine.closed and not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
            predicted = format_bytes(self._engine.plan.predicted.device_bytes)
            error.add_note("\n- ".join([f"{_NOTE} {predicted}. What differs from it:", *self.causes()]))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            self.annotate(error)
            raise
