"""Records which tensors a forward pass makes and reads, and which of them its submodules take and return.

That shows what would have to be sent if the model were cut at a given submodule. Each tensor is a node and each
operator an event, and time is counted in events.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.parallel.pp.output_spec import NotPlain, output_spec
from elixir_planner.parallel.pp.remote_tensor import TensorMeta, meta_of
from elixir_planner.parallel.pp.stage import arguments_of
from elixir_planner.tracing.ir import Op, Trace
from elixir_planner.tracing.patching import overridden
from elixir_planner.tracing.recorder import Recorder
from elixir_planner.utils.pytree import snapshot, tensors_in
from elixir_planner.utils.torch_compat import (
    TorchDispatchMode,
    in_custom_function,
    saved_tensor_hooks,
    storage_id,
    tensors_of,
    written_by,
)

from .observe import Step


@dataclass(eq=False)
class Node:
    """One tensor. Times are numbers of events, and views have their base's `storage`."""

    storage: int
    born: int
    size_bytes: int
    last_read: int = -1
    entry: tuple[TensorMeta, bool] = ([], False)  # As a p2p buffer would list it, if a submodule takes or returns it.


@dataclass
class Event:
    """One operator. `weights` are numbers in the trace, and `written` are storages."""

    ops: list[Op]
    reads: list[Node]
    made: list[Node]
    written: list[int]
    weights: list[int]
    is_random: bool


@dataclass(eq=False)
class UnitCall:
    """One call of a submodule. `checkpoint` identifies the model's own checkpoint around it, if there is one."""

    name: str
    parent: "UnitCall | None"
    start: int
    inputs: list[Node | None]
    checkpoint: object
    is_reentrant: bool
    stop: int = 0
    outputs: list[Node | None] = field(default_factory=list)
    output_spec: Any = None
    is_plain: bool = False  # Whether `output_spec` could describe the output.


class Dataflow(TorchDispatchMode):
    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        super().__init__()
        self.trace: Trace = recorder.trace
        self.events: list[Event] = []
        self.unit_calls: list[UnitCall] = []
        self.nodes: list[Node] = []
        self.model_calls = 0
        self.edited_weights: set[int] = set()
        self.assignments: list[tuple[int, float]] = []  # From when until when a number that forward sets may be read.
        self._names = {id(module): name for name, module in model.named_modules()}
        self._weight_storages = {storage_id(p): index for index, p in enumerate(model.parameters())}
        self._pack = recorder.pack
        self._weights = {id(parameter): index for index, parameter in enumerate(model.parameters())}
        self._buffers = {id(buffer) for buffer in model.buffers()}
        self._nodes = WeakIdKeyDictionary()
        self._storages = WeakIdKeyDictionary()
        self._current: UnitCall | None = None
        model.register_forward_pre_hook(lambda *_: setattr(self, "model_calls", self.model_calls + 1))
        for name, module in model.named_modules():
            if name:  # Around `forward` and inside the hooks, which is where a stage steps in.
                vars(module)["forward"] = functools.wraps(module.forward)(
                    functools.partial(self._call_unit, name, module.forward)
                )

    def _node(self, tensor: torch.Tensor, is_new: bool = False) -> Node | None:
        if id(tensor) in self._weights or tensor.layout != torch.strided:
            return None
        if tensor not in self._nodes:
            now = len(self.events)
            number, born = self._storages.setdefault(tensor.untyped_storage(), (len(self.nodes), now if is_new else -1))
            self.nodes.append(Node(number, now if is_new else born, tensor.numel() * tensor.element_size()))
            self._nodes[tensor] = self.nodes[-1]
        return self._nodes[tensor]  # type: ignore[no-any-return]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, start = kwargs or {}, len(self.trace.ops)
        result = func(*args, **kwargs)
        if len(self.trace.ops) > start:  # The recorder's own work is not the model's.
            inputs, written = tensors_of(*args, *kwargs.values()), written_by(func, args, kwargs)
            if "batch_norm" in func.__name__:  # Its schema hides that it updates the statistics.
                written += [tensor for tensor in inputs if id(tensor) in self._buffers]
            storages = (storage_id(tensor) for tensor in written if tensor.layout == torch.strided)
            self.edited_weights.update(self._weight_storages[s] for s in storages if s in self._weight_storages)
            event = Event(
                self.trace.ops[start:],
                [node for node in map(self._node, inputs) if node],
                [node for tensor in tensors_of(result) if (node := self._node(tensor, is_new=True))],
                [node.storage for node in map(self._node, written) if node],
                [self._weights[id(tensor)] for tensor in inputs if id(tensor) in self._weights],
                torch.Tag.nondeterministic_seeded in func.tags,
            )
            for node in event.reads:
                node.last_read = len(self.events)
            self.events.append(event)
        return result

    def note_replaced(self, before: "_Kept", after: "_Kept") -> None:
        """Assigning to a buffer, or to an attribute that was read, is an edit of it by the new tensor's operator."""
        for key, olds in before.items():
            news = [self._node(new) for new in after.get(key, ()) if not any(new is old for old in olds)]
            if (born := max((new.born for new in news if new), default=-1)) >= 0:
                used = (self._node(old) for old in olds if id(old) in self._buffers or old in self._nodes)
                self.events[born].written += [node.storage for node in used if node]

    def note_assignment(self, module: nn.Module, key: str, value: Any) -> None:
        """A module's own code is taken to read it from the start of its call, and any other code at any time."""
        old, name, unit_call = vars(module).get(key), self._names.get(id(module)), self._current
        if name is not None and isinstance(old, int | float | None) and isinstance(value, int | float) and old != value:
            while unit_call and unit_call.name != name:
                unit_call = unit_call.parent
            is_own = unit_call is not None or self._current is None
            if is_own or old is not None:
                self.assignments.append(
                    (unit_call.start if unit_call else 0, len(self.events) - 1 if is_own else math.inf)
                )

    def _named(self, values: Any) -> list[Node | None]:
        nodes = list(map(self._node, tensors := tensors_in(values)))
        for node, tensor in zip(nodes, tensors, strict=True):
            if node:
                node.entry = meta_of(tensor), tensor.requires_grad
        return nodes

    def _call_unit(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooks = saved_tensor_hooks()
        checkpoint = hooks[0] if hooks and hooks[0] != self._pack else None
        inputs = self._named((args, kwargs))
        unit_call = UnitCall(name, self._current, len(self.events), inputs, checkpoint, in_custom_function())
        self.unit_calls.append(unit_call)
        self._current = unit_call
        try:
            output = forward(*args, **kwargs)
        finally:
            self._current, unit_call.stop = unit_call.parent, len(self.events)
        unit_call.outputs = self._named(output)
        try:
            unit_call.output_spec, unit_call.is_plain = output_spec(output, arguments_of(args, kwargs)), True
        except NotPlain:
            pass
        return output


_Kept = dict[tuple[int, str], list[torch.Tensor]]


def _kept_tensors(model: nn.Module) -> _Kept:
    held = ((id(module), vars(module) | module._buffers) for module in model.modules())
    found = {(owner, key): tensors_in(v) for owner, values in held for key, v in values.items() if key != "_buffers"}
    return {key: tensors for key, tensors in found.items() if tensors}


def record_dataflow(step: Step) -> Dataflow:
    def record(recorder: Recorder, inp: Any) -> tuple[Dataflow, bool]:
        before, flow, assign = _kept_tensors(step.model), Dataflow(step.model, recorder), nn.Module.__setattr__

        def watch(module: nn.Module, key: str, value: Any) -> None:
            flow.note_assignment(module, key, value)
            assign(module, key, value)

        with flow, overridden(nn.Module, "__setattr__", watch):
            for loss in step.losses(inp):
                loss.clone()  # The loss is read to the end, wherever it was made.
        flow.note_replaced(before, after := _kept_tensors(step.model))
        return flow, bool(after.keys() - before.keys())

    def run(recorder: Recorder, inp: Any) -> Dataflow:
        """Only a second call shows whether a model reads what the first has left."""
        flow, has_left = record(recorder, snapshot(inp))
        return record(recorder, inp)[0] if has_left else flow

    return step.observe(run)[1]
