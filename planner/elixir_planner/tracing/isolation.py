"""Undoes what a traced step does to the model, and to everything else that the step can reach."""

import copy
import gc
import itertools
import random
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.utils.collector import collector_paused
from elixir_planner.utils.state.kinds import Limits, RecordContext
from elixir_planner.utils.state.record import Record
from elixir_planner.utils.state.replay import reach_of_block
from elixir_planner.utils.torch_compat import set_version, storage_id, without_dispatch_modes

_LIMITS = Limits(objects=50_000, length=2**20, mapping_length=2**18, enters_other_modules=True)
_REGISTRATION_DEPTH = 2  # From an object to its attributes' dictionary, and from that to a value.


class _TensorState:
    """All of a tensor but its values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._data, self._version = tensor, tensor.data, tensor._version
        self._is_leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._attributes = dict(vars(tensor))

    def restore(self) -> None:
        tensor = self._tensor
        if self._is_leaf and not tensor.is_leaf and tensor._base is None:  # `total += loss` gave it a history.
            tensor.detach_()
        if _geometry(tensor) != _geometry(self._data):
            tensor.data = self._data
        if self._is_leaf and tensor.is_leaf:
            tensor.requires_grad_(self._requires_grad)
            if tensor.grad is not self._grad:
                tensor.grad = self._grad
        if tensor._version != self._version:
            set_version(tensor, self._version)
        vars(tensor).clear()
        vars(tensor).update(self._attributes)


def _geometry(tensor: torch.Tensor) -> object:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_inference())


class TensorEditLog:
    """The values that real tensors had before the step wrote to them, wherever those tensors are held."""

    def __init__(self) -> None:
        self._states: dict[int, _TensorState] = {}
        self._values: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._known = WeakIdKeyDictionary()  # Storages that the step has made, or whose values are kept.

    def watch(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._states and _is_ordinary(tensor):
            self._states[id(tensor)] = _TensorState(tensor)

    def on_made(self, tensor: torch.Tensor) -> None:
        self._known[tensor.untyped_storage()] = True

    def before_write(self, tensor: torch.Tensor, is_real: bool) -> None:
        """An operator that is not run for real changes no values, but may still give the tensor a history."""
        if not _is_ordinary(tensor) or (storage := tensor.untyped_storage()) in self._known:
            return
        self.watch(tensor if tensor._base is None else tensor._base)
        if is_real:
            self._known[storage] = True
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self._values.append((raw, raw.clone()))

    def undo(self) -> None:
        with without_dispatch_modes():
            for raw, values in self._values:
                raw.copy_(values)
            for state in self._states.values():
                state.restore()
        self._values, self._states = [], {}


def _lend_copies_of_iterators(record: Record) -> None:
    """An iterator cannot be rewound, so the step gets a copy of each that can be copied."""
    copies: dict[int, Any] = {}
    with warnings.catch_warnings(), suppress(TypeError):
        warnings.simplefilter("ignore", DeprecationWarning)  # Copying those of `itertools` ends with Python 3.14.
        for iterator in record.unrecorded:
            if type(iterator) is itertools.cycle:
                copies[id(iterator)] = _copy_of_cycle(iterator)
            elif type(iterator) in (itertools.count, itertools.repeat) or type(iterator).__name__.endswith("_iterator"):
                copies[id(iterator)] = copy.copy(iterator)
    if copies:
        record.substitute(copies)


def _copy_of_cycle(cycle: Any) -> Any:
    _, (source,), state = cycle.__reduce__()
    if not hasattr(source, "__length_hint__"):
        return cycle
    twin: Any = itertools.cycle(copy.copy(source))
    twin.__setstate__((list(state[0]), state[1]))
    return twin


def _holds_definition(value: Any, modules: set[str], depth: int = _REGISTRATION_DEPTH) -> bool:
    """Whether this is a class or a function of one of these modules, or an object that describes one."""
    if issubclass(type(value), type | FunctionType):
        return value.__module__ in modules
    parts = (
        gc.get_referents(value) if depth and not issubclass(type(value), torch.Tensor | nn.Module | ModuleType) else []
    )
    return any(_holds_definition(part, modules, depth - 1) for part in parts if part is not type(value))


def _registrations(record: Record, imported: set[str]) -> list[Callable[[], None]]:
    """Calls that put back what newly imported modules have put into registries. No second import would."""
    calls: list[Callable[[], None]] = []
    for registry in record.changed() if imported else ():
        if type(registry) in (dict, defaultdict):
            entries = {key: value for key, value in registry.items() if _holds_definition(value, imported)}
            calls.append(partial(registry.update, entries))
        elif type(registry) in (list, set):
            add = registry.extend if type(registry) is list else registry.update
            calls.append(partial(add, [item for item in registry if _holds_definition(item, imported)]))
    return calls


def _warn_of_shared_state(record: Record, model: nn.Module, others: list[Any]) -> None:
    """Where both the step and another thread use an object, there is no telling which of them changed it."""
    left = record.left_to_threads()
    named = reach_of_block(RecordContext(_LIMITS), list(model.modules()), others).objects if left else {}
    if kinds := sorted({type(value).__name__ for value in left if id(value) in named}):
        warnings.warn(
            f"search() did not restore a {kinds[0]} object that both the step and another thread use, so it may hold "
            "made-up values from the trace. Start that thread after the search, or reset the object",
            stacklevel=1,
        )


@contextmanager
def left_as_found(model: nn.Module, others: list[Any], edits: TensorEditLog) -> Iterator[None]:
    """`edits` must be told of the step's writes to tensors."""
    record, modules = Record(RecordContext(_LIMITS), list(model.modules()), others), set(sys.modules)
    for tensor in record.tensors:
        edits.watch(tensor)
    try:
        _lend_copies_of_iterators(record)
        yield
    finally:
        registrations = _registrations(record, sys.modules.keys() - modules)
        record.restore()
        for register in registrations:
            register()
        edits.undo()
    _warn_of_shared_state(record, model, others)


@contextmanager
def repeatable() -> Iterator[None]:
    """Seed every generator and put it back afterwards. The cycle collector would free tensors at odd times."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]), collector_paused():
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
