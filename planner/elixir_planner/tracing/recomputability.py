"""Finds the module calls that recomputation could not repeat, and says why.

Recomputation runs a block's forward a second time, and must get the same result. The runtime rewinds the block's own
state for that. It cannot rewind an iterator, a generator that the block does not hold, or a large tensor that has
been edited since.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.plan.placement import ALIGN_BYTES
from elixir_planner.utils.pytree import shared_parts
from elixir_planner.utils.state.record import Record, RecordContext
from elixir_planner.utils.state.replay import REPLAY_LIMITS, copied_tensors
from elixir_planner.utils.torch_compat import FakeTensor, generator_id
from elixir_planner.utils.units import round_up

from .ir import FOREVER, Trace


def _has_storage(tensor: torch.Tensor) -> bool:
    """A split tensor, or one that stands for another stage's, has none of its own."""
    return type(tensor) in (torch.Tensor, FakeTensor) and tensor.layout == torch.strided


class RecomputeChecker:
    """The recorder tells it of each call, read, write and random draw, and it marks the calls that they spoil.

    Calls are known by their numbers in the trace. A `stack` has those that are under way, outermost first.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._context = trace, RecordContext(REPLAY_LIMITS)
        self._made = WeakIdKeyDictionary()  # For each storage that the step made, the tick.
        self._readers = WeakIdKeyDictionary()  # For each storage, the calls that began after it and read it.
        self._restorers = WeakIdKeyDictionary()  # For each storage, the calls that would run on a copy of it.
        self._generators: dict[int, set[int]] = {}  # For each call, those that it would rewind.

    def enter(self, index: int, module: nn.Module, arguments: Any) -> list[torch.Tensor]:
        """Record what the runtime would. Returns the tensors that such a record keeps alive."""
        call, modules = self._trace.calls[index], list(module.modules())
        record = Record(self._context, modules, shared_parts(arguments))
        for tensor in filter(_has_storage, copied_tensors(record, modules)):
            self._restorers.setdefault(tensor.untyped_storage(), set()).add(index)
            call.buffer_bytes += round_up(tensor.numel() * tensor.element_size(), ALIGN_BYTES)
        self._generators[index] = {generator_id(each) for each in record.objects if type(each) is torch.Generator}
        if record.unrecorded:
            call.forbid_replay(f"it holds a {type(record.unrecorded[0]).__name__} object, which cannot be rewound")
        elif not record.is_complete:
            call.forbid_replay(f"it can reach more than {REPLAY_LIMITS.objects} objects, too many to record each time")
        return [tensor for tensor in record.tensors if _has_storage(tensor)]

    def on_made(self, tensor: torch.Tensor) -> None:
        self._made[tensor.untyped_storage()] = len(self._trace.ops)

    def on_read(self, tensor: torch.Tensor, stack: list[int]) -> None:
        storage = tensor.untyped_storage()
        made = self._made.get(storage, -1)
        if later := [index for index in stack[1:] if self._trace.calls[index].start > made]:
            self._readers.setdefault(storage, set()).update(later)

    def on_write(self, tensor: torch.Tensor, weight: str | None) -> None:
        """After `on_read` for the same operator, so the calls that do the writing are among the readers."""
        storage = tensor.untyped_storage()
        what = weight or f"a tensor of shape {tuple(tensor.shape)}"
        for index in self._readers.get(storage, set()) - self._restorers.get(storage, set()):
            call = self._trace.calls[index]
            if call.stop == FOREVER and storage in self._made:
                call.forbid_replay()  # Not worth a note: every in-place activation function does this.
            elif call.stop == FOREVER:
                call.forbid_replay(f"it edits {what} in place")
            else:
                call.forbid_replay(f"it reads {what}, which is edited before its backward pass", len(self._trace.ops))

    def on_draw(self, generator: torch.Generator, stack: list[int]) -> None:
        if generator_id(generator) != generator_id(torch.default_generator):
            for index in stack[1:]:
                if generator_id(generator) not in self._generators.get(index, ()):
                    self._trace.calls[index].forbid_replay("it draws from a torch.Generator that it does not hold")
