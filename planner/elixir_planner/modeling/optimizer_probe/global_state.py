"""Notices and undoes what an optimizer's step writes to globals, closures and class attributes."""

import functools
import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from elixir_planner.utils.state.code import Variables, is_class_variable
from elixir_planner.utils.state.record import Record, RecordContext
from elixir_planner.utils.state.replay import REPLAY_LIMITS

from .copies import fingerprint

_CONTEXT = RecordContext(REPLAY_LIMITS)


@functools.cache
def _roots(kind: type) -> list[Any]:
    """`type(self).count += 1` binds the name on the last subclass, so each class is asked for all the names."""
    bases = [base for base in kind.__mro__ if issubclass(base, Optimizer) and not base.__module__.startswith("torch.")]
    names = tuple(name for base in bases for name, member in vars(base).items() if is_class_variable(name, member))
    steps = [inspect.unwrap(vars(base)["step"]) for base in bases if "step" in vars(base)]
    return [*(Variables(base, names) for base in bases), *steps, *_CONTEXT.kind_of(kind).variables]


class GlobalState:
    """The present values of the variables that an optimizer's code names."""

    def __init__(self, kind: type) -> None:
        self._record = Record(_CONTEXT, [], _roots(kind))
        counts = (t for t in self._record.tensors if type(t) is torch.Tensor and t.is_cpu and t.numel() == 1)
        self._counts = [(tensor, tensor.clone()) for tensor in counts]

    def _changed_counts(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(tensor, old) for tensor, old in self._counts if fingerprint(tensor) != fingerprint(old)]

    def has_changed(self) -> bool:
        changed: list[Any] = self._changed_counts()

        def note_and_spare(value: Any) -> bool:
            changed.append(value)
            return True

        self._record.restore(note_and_spare)
        return bool(changed)

    def restore(self) -> None:
        self._record.restore()
        for tensor, old in self._changed_counts():
            tensor.copy_(old)
