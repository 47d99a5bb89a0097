"""Runs one pipeline stage of an unmodified model.

Every stage calls the model's own forward. A unit is a submodule that is run or skipped as a whole. The units of
earlier stages are skipped: they return a `RemoteTensor` for each result at once. The tensors that this stage has
received then take the place of their remote ones, and the first unit of the next stage ends the call. Whatever needs
no weights, such as masks and positions, each stage computes for itself.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.tp.tensor import full_tensor
from elixir_planner.plan.mesh import Crossing, Mesh
from elixir_planner.utils.forward_override import ForwardOverride
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.torch_compat import in_backward, in_custom_function, swap_identity

from .output_spec import NotPlain, from_output_spec, output_spec
from .p2p_buffer import BufferLayout, Graded, Pack, Unpack
from .remote_tensor import RemoteTensor, meta_of

OutputSpecs = dict[str, Any]  # What each call of a unit returns.


def call_key(unit: str, call: int) -> str:
    return f"{unit}#{call}"


def arguments_of(args: Any, kwargs: Any) -> list[Any]:
    return [*tensors_in((args, kwargs)), *args, *kwargs.values()]


def _changes(tensor: torch.Tensor) -> object:
    held = getattr(tensor, "held", tensor)
    return None if held.is_inference() else (held._version, len(held._backward_hooks or ()))


class _Leave(Exception):
    """The next stage starts here."""


class _UnitForward(ForwardOverride):
    def __init__(self, stage: "StageRunner", name: str, module: nn.Module) -> None:
        super().__init__(module)
        self._stage, self._name = stage, name

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stage.call_unit(self._name, self.__wrapped__, args, kwargs)


def off_path_error(problem: str) -> ElixirError:
    return ElixirError(
        f"this forward pass does not follow the one that the pipeline was cut for: {problem}. Between the stages, "
        "the order of the submodules and the shapes may depend on the batch's shapes only. Search without pipeline="
    )


class StageRunner:
    """`output_specs` must have the earlier stages' calls. A run with `records` adds this stage's."""

    def __init__(self, model: nn.Module, mesh: Mesh, index: int, device: torch.device) -> None:
        self._device = device
        self._entry = mesh.boundaries[index - 1] if index else None
        self._exit = mesh.boundaries[index] if index < len(mesh.boundaries) else None
        units = {unit.name: model.get_submodule(unit.name) for unit in mesh.units}
        self._forwards = [_UnitForward(self, name, module) for name, module in units.items()]
        self.output_specs: OutputSpecs = {}
        self.sent: BufferLayout = []  # By the last run.
        self.graded_inputs, self.graded_outputs = Graded(), Graded()
        self.skipped = 0  # Calls, in all runs.
        self.on_edge: Callable[[], None] = lambda: None  # Called wherever a run does other than the plain model.
        # Each call of a unit, skipped or recomputed too, draws a seed and enters a generator of its own. So the code
        # between the units draws the same numbers on every stage.
        self.own_randomness: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.is_running = self._records = self._has_entered = self._in_unit = False
        self._calls = Counter[str]()
        self._arriving: dict[Crossing, torch.Tensor] = {}
        self._leaving: dict[Crossing, tuple[torch.Tensor, object]] = {}

    def run(self, step: Callable[[], Any], received: torch.Tensor, layout: BufferLayout, records: bool = False) -> Any:
        """`step` calls the model. Returns what goes to the next stage, or on the last stage what `step` returns."""
        self._calls.clear()
        self.is_running, self._records, self._has_entered = True, records, self._entry is None
        try:
            if self._entry and layout:
                arrived = Unpack.apply(layout, self.graded_inputs, received)
                self._arriving = dict(zip(self._entry.crossings, arrived, strict=True))
            result = step()
        except _Leave:
            return self._pack(received)
        finally:
            self.is_running, self._arriving, self._leaving = False, {}, {}
        if missed := self._exit if self._has_entered else self._entry:
            raise off_path_error(f"it does not call {missed.unit}")
        if isinstance(result, RemoteTensor):
            raise off_path_error(f"its loss needs {result.source}, which stays on an earlier stage")
        return result

    def _pack(self, received: torch.Tensor) -> torch.Tensor:
        assert self._exit is not None
        for crossing in self._exit.crossings:
            if crossing not in self._leaving:
                raise off_path_error(f"it does not call {crossing.unit}")
            tensor, changes = self._leaving[crossing]
            if isinstance(tensor, RemoteTensor):
                raise off_path_error(f"it needs {tensor.source}, which stays on an earlier stage")
            if changes != _changes(tensor):  # The next stage would do the same to it again.
                raise off_path_error(
                    f"an {crossing.side} of {crossing.unit} is edited or hooked before it leaves its stage"
                )
        tensors = [full_tensor(self._leaving[crossing][0]) for crossing in self._exit.crossings]
        self.sent = [(meta_of(tensor), tensor.requires_grad) for tensor in tensors]
        return Pack.apply(self.sent, self.graded_outputs, received, *tensors)  # type: ignore[no-any-return]

    @torch.compiler.disable(recursive=False)
    def call_unit(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.is_running or self._in_unit or in_backward():
            with self.own_randomness():
                return forward(*args, **kwargs)
        call = self._calls[name]
        self._calls[name] += 1
        self._exchange(name, call, "input", (args, kwargs))
        if self._exit and (self._exit.unit, self._exit.call) == (name, call):
            self.on_edge()
            raise _Leave
        if self._entry and (self._entry.unit, self._entry.call) == (name, call):
            self.on_edge()
            self._has_entered = True
        key = call_key(name, call)
        output = (
            self._run_unit(key, forward, args, kwargs) if self._has_entered else self._skip(name, key, args, kwargs)
        )
        self._exchange(name, call, "output", output)
        return output

    @torch.compiler.disable
    def _skip(self, name: str, key: str, args: Any, kwargs: Any) -> Any:
        if key not in self.output_specs:
            raise off_path_error(f"it calls {name} on this stage, and did not on the one that has it")
        self.on_edge()
        self.own_randomness()
        self.skipped += 1
        return from_output_spec(self.output_specs[key], arguments_of(args, kwargs), self._device, name)

    @torch.compiler.disable(recursive=False)
    def _run_unit(self, key: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._in_unit = True
        try:
            with self.own_randomness():
                output = forward(*args, **kwargs)
        finally:
            self._in_unit = False
        if self._records:
            try:
                self.output_specs[key] = output_spec(output, arguments_of(args, kwargs))
            except NotPlain as error:
                raise off_path_error(f"the call {key} returns a {error}") from None
        return output

    @torch.compiler.disable
    def _exchange(self, name: str, call: int, side: str, values: Any) -> None:
        """Put the tensors that have arrived in their places, and take those that will leave."""
        for boundary in filter(None, (self._entry, self._exit)):
            for crossing in (c for c in boundary.crossings if (c.unit, c.call, c.side) == (name, call, side)):
                tensors = tensors_in(values)
                if crossing.position >= len(tensors):
                    raise off_path_error(f"{name} has fewer {side}s")
                if in_custom_function():
                    raise off_path_error(f"{name} runs in a reentrant checkpoint, where use_reentrant=False is needed")
                if boundary is self._exit:
                    self._leaving[crossing] = tensors[crossing.position], _changes(tensors[crossing.position])
                elif self._arriving[crossing].shape == tensors[crossing.position].shape:
                    swap_identity(tensors[crossing.position], self._arriving.pop(crossing))
                else:
                    raise off_path_error(f"an {side} of {name} has another shape")

    def close(self) -> None:
        for forward in reversed(self._forwards):
            forward.remove()
