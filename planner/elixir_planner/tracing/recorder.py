"""Writes the trace: it watches every operator, module call, storage and saved tensor of a step.

The recorder is a dispatch mode, so each operator comes to it, and it has `FakeRunner` compute the result. Hooks tell
it which module is running, and what autograd saves for backward. An activation is any storage that is not a weight or
a buffer. An outsider is a real parameter that the step reaches in spite of the fakes, as through a closure.
"""

import bisect
import functools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.plan.placement import ALIGN_BYTES
from elixir_planner.plan.schema import Phase
from elixir_planner.tiling.logits import DeferredLogits
from elixir_planner.utils.pytree import reachable_tensors, tensors_in
from elixir_planner.utils.torch_compat import (
    TorchDispatchMode,
    active_dispatch_modes,
    backward_fills_all_grads,
    backward_id,
    in_backward,
    in_custom_function,
    is_idle_set,
    next_node_number,
    node_number,
    running_node,
    skip_collective,
    tensors_of,
    write_targets,
)
from elixir_planner.utils.units import round_up

from .buffer_dtypes import BufferDtypes
from .custom_kernels import allow_for_unknown
from .data_dependent import strided
from .fake_mode import FakeRunner
from .gpu_cost import add_gpu_cost
from .input_dtypes import InputDtypes
from .ir import Call, Op, Save, Storage, Trace
from .op_cost import measure
from .recomputability import RecomputeChecker

_BLANK = ("empty", "new_empty", "zeros", "new_zeros", "full", "new_full")  # How a kernel's outputs are made.


class _Saved:
    """Takes the place of a tensor that autograd saves, and does not keep its storage alive.

    That tells apart how long the model holds a tensor and how long autograd does. Only the second depends on a
    block's mode. The save is released with its twin, which a compiled graph holds for longer than autograd does.
    """

    def __init__(self, trace: Trace, save: Save, twin: torch.Tensor) -> None:
        self.save, self.twin, ops = save, twin, trace.ops
        weakref.finalize(twin.untyped_storage(), lambda: setattr(save, "released", len(ops))).atexit = False


class Recorder(TorchDispatchMode):
    def __init__(self, trace: Trace, fake_runner: FakeRunner, inputs: InputDtypes, on_gpu: bool = False) -> None:
        super().__init__()
        self._on_gpu = on_gpu
        self.trace, self.fake_runner, self.inputs = trace, fake_runner, inputs
        self.buffer_dtypes, self._recompute_checker = BufferDtypes(), RecomputeChecker(trace)
        self._storages = WeakIdKeyDictionary()
        self._weights = WeakIdKeyDictionary()
        self._persistent = WeakIdKeyDictionary()  # Weights, buffers and twins: not activations.
        self._stack = [0]
        self._model_depth = 0
        self._model_calls = 0
        self._pass_key: object = None
        self._depositing_task: int | None = None  # Under `backward(inputs=...)`, only a gradient shows the phase.
        self._paused = False
        self._originals: dict[int, int] = {}
        self._outsiders: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._hooks: list[Any] = []
        self._module_hooks: dict[int, list[Any]] = {}
        self._fakes: list[torch.Tensor] = []
        # Autograd numbers its nodes as it makes them, so a node's number tells which call made it.
        self._node_numbers, self._node_calls = [0], [0]
        trace.calls.append(Call("", 0, 0, False, (), ()))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo may then compile under this mode, which sees what the compiled code runs."""
        return True

    def add_weight(self, index: int, fake: torch.Tensor, original: torch.Tensor) -> None:
        """A step may still reach the original, through a closure or an optimizer. That counts as the same weight."""
        self._weights[fake.untyped_storage()] = self._originals[id(original)] = index
        self._fakes.append(fake)
        self.add_buffer(fake)
        self.add_buffer(original)
        self.fake_runner.spoil(original)
        if fake.requires_grad:
            fake.register_post_accumulate_grad_hook(lambda tensor: self._on_gradient(index, tensor))
            self._borrow(original)

    def _borrow(self, leaf: torch.Tensor) -> None:
        """Set aside the gradient of a tensor that outlives the trace."""
        if id(leaf) not in self._outsiders:
            self._outsiders[id(leaf)] = leaf, leaf.grad
            leaf.grad = None

    def _on_outsider(self, leaf: torch.Tensor) -> None:
        self._borrow(leaf)
        if (index := self._originals.pop(id(leaf), None)) is not None:
            self._weights[leaf.untyped_storage()] = index
            if leaf.requires_grad:
                self._hooks.append(leaf.register_post_accumulate_grad_hook(lambda t: self._on_gradient(index, t)))

    def give_back(self) -> None:
        for weight, fake in zip(self.trace.weights, self._fakes, strict=False):
            if fake.untyped_storage() not in self._weights:  # As after `weight.data = other`.
                self.trace.edited_weights.add(weight.name)
        self._fakes.clear()  # Their hooks lead back here, in a cycle that the collector cannot see.
        for hook in self._hooks:
            hook.remove()
        for leaf, grad in self._outsiders.values():
            leaf.grad = grad

    def survivors(self) -> list[torch.UntypedStorage]:
        """The activations that are still alive. After the step, something outside the model holds them."""
        return list(self._storages.keys())

    def add_buffer(self, buffer: torch.Tensor) -> None:
        if buffer.layout == torch.strided:
            self._persistent[buffer.untyped_storage()] = True

    def track(self, tensor: torch.Tensor) -> int | None:
        """The number of an activation's storage, which is counted from the first time that it is seen."""
        if getattr(tensor, "is_remote", False):  # It stands for a tensor on another pipeline stage.
            return None
        if isinstance(tensor, DeferredLogits):
            return None
        if tensor.layout != torch.strided or (storage := tensor.untyped_storage()) in self._persistent:
            return None
        if storage not in self._storages:
            self._storages[storage] = len(self.trace.storages)
            size_bytes = round_up(storage.nbytes(), ALIGN_BYTES)
            record = Storage(size_bytes, len(self.trace.ops), shape=tuple(tensor.shape), dtype=tensor.dtype)
            self.trace.storages.append(record)
            ops = self.trace.ops
            weakref.finalize(storage, lambda: setattr(record, "died", len(ops))).atexit = False
        return int(self._storages[storage])

    def _tracked(self, tensors: Any) -> tuple[int, ...]:
        return tuple(dict.fromkeys(number for tensor in tensors if (number := self.track(tensor)) is not None))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DeferredLogits in types:  # What they really compute comes back here.
            return NotImplemented
        if self._paused or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        inputs = tensors_of(*args, *kwargs.values())
        if func.namespace == "c10d":  # The step's own collective: there are no peers, and no values to send.
            return skip_collective(func, args)
        for tensor in inputs:
            if type(tensor) is nn.Parameter:
                self._on_outsider(tensor)
        if func.overloadpacket is torch.ops.aten.set_ and args[0].requires_grad:
            if (index := self._weights.get(args[0].untyped_storage())) is not None:
                self.trace.reset_weights.add(self.trace.weights[index].name)
        if is_idle_set(func, args):
            return args[0]
        args, uncast_inputs = (args, frozenset[str]()) if in_backward() else self.inputs.check(func, args, inputs)
        args = self.buffer_dtypes.align(func, args, inputs)
        result = self.fake_runner.run(func, args, kwargs)
        outputs = tensors_of(result)
        self._follow_state(func, args, kwargs, inputs, outputs)
        self.buffer_dtypes.follow(inputs, outputs)
        self.inputs.follow(uncast_inputs, outputs)
        op = Op(func.overloadpacket.__name__, self._current_call(), self._current_pass())
        measure(op, func, args, kwargs, result, inputs, outputs)
        if self._on_gpu:
            add_gpu_cost(op, func, args, kwargs, inputs, result)
        allow_for_unknown(op, func, inputs + outputs, self.trace)
        if not func.is_view:
            op.uses = self._weights_among(inputs)
        self._tracked(outputs)
        self.trace.ops.append(op)
        return result

    def _weights_among(self, tensors: list[torch.Tensor]) -> tuple[int, ...]:
        found = (self._weights.get(tensor.untyped_storage()) for tensor in strided(tensors))
        return tuple(index for index in found if index is not None)

    def on_triton_launch(self, op: Op, tensors: list[torch.Tensor]) -> None:
        """The kernel did not run, so the values of what it may have written are unknown from here on."""
        op.call, op.pass_index, op.uses = self._current_call(), self._current_pass(), self._weights_among(tensors)
        self.trace.ops.append(op)
        for tensor in strided(tensors):
            self._recompute_checker.on_read(tensor, self._stack)
            if (number := self.track(tensor)) is not None:
                maker = self.trace.ops[min(self.trace.storages[number].born, len(self.trace.ops) - 1)]
                if tensor.is_floating_point() or maker.name.startswith(_BLANK):
                    self.fake_runner.spoil(tensor)

    def _follow_state(
        self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        if func.is_view and func is not torch.ops.aten.lift_fresh.default:
            return
        given = [] if func.is_view else strided(inputs)
        for tensor in strided(outputs):
            if not any(tensor.untyped_storage() is other.untyped_storage() for other in given):
                self._recompute_checker.on_made(tensor)
                self.fake_runner.edits.on_made(tensor)
        for tensor in given:
            self._recompute_checker.on_read(tensor, self._stack)
        for tensor in strided(write_targets(func, args, kwargs)):
            index = self._weights.get(tensor.untyped_storage())
            weight = None if index is None else self.trace.weights[index].name
            self._recompute_checker.on_write(tensor, weight)
            if weight is not None:
                self.trace.edited_weights.add(weight)
            if not (self._recompute_checker.is_made(tensor) or in_backward()):
                editor = self.trace.calls[self._stack[-1]].name or "the step"
                self.trace.order_obstacle = f"{editor} edits {weight or 'a tensor that outlasts the call'} in place"
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._recompute_checker.on_draw(value, self._stack)

    def forbid_replay(self, innermost: bool = False) -> None:
        """The module calls that are under way, or only the last of them, must not be recomputed."""
        calls = self._stack[-1:] if innermost else self._stack
        for index in calls:
            self.trace.calls[index].forbid_replay()

    def _on_gradient(self, index: int, weight: torch.Tensor) -> None:
        size, self._depositing_task = weight.numel() * weight.element_size(), backward_id()
        call = self.trace.ops[-1].call if self.trace.ops else 0
        self.trace.ops.append(Op("deposit", call, self._current_pass(), "dense", 0, 2 * size, grads=(index,)))
        weight.grad = None

    def _current_call(self) -> int:
        node = running_node()
        if node is None or len(self._stack) > 1:
            return self._stack[-1]
        if node.name().endswith("AccumulateGrad") and self.trace.ops:
            return self.trace.ops[-1].call
        return self._node_calls[bisect.bisect_right(self._node_numbers, node_number(node)) - 1]

    def _current_pass(self) -> int:
        # `autograd.grad` makes no `.grad`, so it belongs to the forward computation around it.
        deposits = backward_fills_all_grads() or backward_id() == self._depositing_task
        phase: Phase = "backward" if in_backward() and deposits else "forward"
        loose = phase == "forward" and not self._model_depth
        key = (phase, loose, self._model_calls)
        if key != self._pass_key:
            self._pass_key = key
            self.trace.passes.append((phase, loose))
        return len(self.trace.passes) - 1

    def watch(self, model: nn.Module) -> None:
        """Hook every module. The caller restores the modules' attributes, which removes the hooks."""
        model.register_forward_pre_hook(lambda *_: self._on_model(1), prepend=True)
        model.register_forward_hook(lambda *_: self._on_model(-1), always_call=True)
        self.inputs.watch(model, self.forbid_replay)
        for name, module in model.named_modules():
            if name:
                self._module_hooks[id(module)] = [
                    module.register_forward_pre_hook(functools.partial(self._enter, name), with_kwargs=True),
                    module.register_forward_hook(lambda *_: self._leave(), prepend=True, always_call=True),
                ]

    def stop_watching(self, modules: Iterable[nn.Module]) -> None:
        """From here on, what these modules do counts as their caller's."""
        for module in modules:
            for hook in self._module_hooks.pop(id(module), ()):
                hook.remove()

    def _on_model(self, change: int) -> None:
        if not in_backward():
            if self._model_depth == 0:
                self._model_calls += 1
            self._model_depth += change

    def _enter(self, name: str, module: nn.Module, *arguments: Any) -> None:
        inputs, reachable = self._tracked(tensors_in(arguments)), self._tracked(reachable_tensors(arguments))
        call = Call(name, self._stack[-1], len(self.trace.ops), in_backward(), inputs, reachable)
        self._stack.append(len(self.trace.calls))
        self.trace.calls.append(call)
        if not call.in_backward:
            if in_custom_function():
                self.trace.order_obstacle = f"{name} runs in a custom autograd function, such as a reentrant checkpoint"
            with self._pause():
                held = [
                    tensor.untyped_storage()
                    for tensor in self._recompute_checker.enter(self._stack[-1], module, arguments)
                ]
            numbers = (self._storages[storage] for storage in held if storage in self._storages)
            call.reachable = tuple(dict.fromkeys((*reachable, *numbers)))
        self._mark_nodes()

    def _leave(self) -> None:
        if len(self._stack) > 1:
            self.trace.calls[self._stack.pop()].stop = len(self.trace.ops)
            self._mark_nodes()

    def _mark_nodes(self) -> None:
        self._node_numbers.append(next_node_number())
        self._node_calls.append(self._stack[-1])

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def pack(self, tensor: torch.Tensor) -> Any:
        with self._pause():
            number = self.track(tensor)
            if number is None:
                return tensor.detach()
            twin = self.fake_runner.twin(tensor)
            self.add_buffer(twin)
        save = Save(number, self._stack[-1], len(self.trace.ops))
        self.trace.saves.append(save)
        return _Saved(self.trace, save, twin)

    def unpack(self, saved: Any) -> torch.Tensor:
        if not isinstance(saved, _Saved):
            return saved  # type: ignore[no-any-return]
        saved.save.unpacked = min(saved.save.unpacked, len(self.trace.ops))
        return saved.twin


def active_recorder() -> Recorder:
    return next(mode for mode in active_dispatch_modes() if isinstance(mode, Recorder))
