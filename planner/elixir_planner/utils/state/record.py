"""Records the state of everything that can be reached from some objects, so that it can be put back later.

A record walks from a model's modules through their attributes, containers and closures. A holder reads and writes one
kind of state, such as the items of a list.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import is_
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .code import Scanner
from .holders import CONTAINERS, Holder, cannot_rewind, holders_of

_ATOMS = {NoneType, bool, int, float, complex, str, bytes, type, object, torch.dtype, torch.device, torch.Size}
_OFTEN_EMPTY = {OrderedDict, dict, set, list}
_MAX_KINDS = 4096
_DATA_LENGTH = 1024  # The items of a longer container are likely to be data, and are visited last.


@dataclass(frozen=True)
class Limits:
    """How far a record goes beyond the modules and their own containers, so that a data set cannot make it slow."""

    objects: int
    length: int  # Of a sequence, or of an array in elements.
    mapping_length: int
    enters_other_modules: bool  # Whether the submodules of a module that it comes across count too.


class _Kind(NamedTuple):
    holders: tuple[Holder, ...]
    container: Any  # The built-in container that it derives from, if any.
    is_tensor: bool
    is_module: bool
    cannot_rewind: bool
    variables: Sequence[Any]


class RecordContext:
    """What a series of records share: their limits, and a cache of what is known about classes and functions."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._kinds: dict[type, _Kind] = {}
        self._variables: dict[object, Sequence[Any]] = {}

    def kind_of(self, kind: type) -> _Kind:
        if kind not in self._kinds:
            if len(self._kinds) > _MAX_KINDS:  # Registering a parametrization makes a new class each time.
                self._kinds.clear()
            holders, scanner = holders_of(kind), Scanner()
            if holders:
                scanner.scan_class(kind)
            container = next((base for base in CONTAINERS if issubclass(kind, base)), None)
            flags = issubclass(kind, torch.Tensor), issubclass(kind, nn.Module), cannot_rewind(kind, holders)
            self._kinds[kind] = _Kind(holders, container, *flags, scanner.holders())
        return self._kinds[kind]

    def is_too_long(self, value: Any) -> bool:
        if type(value) is np.ndarray:
            return value.size > self.limits.length
        container = self.kind_of(type(value)).container
        most = self.limits.mapping_length if container in (dict, OrderedDict) else self.limits.length
        return container is not None and container.__len__(value) > most

    def variables_of(self, function: FunctionType) -> Sequence[Any]:
        key = function.__code__, id(function.__globals__)
        if key not in self._variables:
            scanner = Scanner()
            scanner.scan_function(function)
            self._variables[key] = [holder for holder in scanner.holders() if holder is not function]
        return self._variables[key]


Survey = RecordContext  # The name that the runtime imports.


def _served_by_threads() -> set[int]:
    """The objects whose methods other threads run. What those change meanwhile must stay."""
    targets: list[Any] = [getattr(thread, "_target", None) for thread in threading.enumerate()]
    return {id(target.__self__) for target in targets if hasattr(target, "__self__")}


class Record:
    """Containers, attributes, slots, closures, generators, arrays, and the variables that the objects' code names.

    Tensors are listed, and their values are left to the caller. Nothing is written to an object that is as it was.
    """

    def __init__(
        self,
        context: RecordContext,
        modules: Sequence[nn.Module],
        others: Iterable[Any] = (),
        skipped: Iterable[Any] = (),
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.unrecorded: list[Any] = []  # Iterators and the like, whose state cannot be read.
        self.is_complete = True
        # Few new containers: many that lived until backward would set off a full garbage collection, which stalls a
        # process that has imported Transformers for half a second. A module alone has a dozen empty ones.
        self._empty: list[Any] = []
        self.objects: list[Any] = []
        self._holders: list[Holder] = []
        self._contents: list[Sequence[Any]] = []
        self._walk(context, modules, others, skipped)

    def _walk(
        self, context: RecordContext, modules: Sequence[nn.Module], others: Iterable[Any], skipped: Iterable[Any]
    ) -> None:
        """Breadth first, so that the limit cuts off what is furthest away."""
        limits, held, pending, data = context.limits, deque[Any](), deque(others), deque[Any]()
        seen = _served_by_threads() | set(map(id, (*modules, *skipped)))
        for module in modules:
            self._add(context, module, held, data)
        for value in held:
            if id(value) not in seen:
                self._visit(context, value, seen, pending, data)
        left = limits.objects
        while pending or data:
            value = pending.popleft() if pending else data.popleft()
            if id(value) in seen or context.is_too_long(value):
                continue
            if not issubclass(type(value), nn.Parameter):
                left -= 1 + value.size // _DATA_LENGTH if type(value) is np.ndarray else 1
            if left < 0:
                self.is_complete = False
                return
            self._visit(context, value, seen, pending, data)

    def _visit(self, context: RecordContext, value: Any, seen: set[int], pending: deque[Any], data: deque[Any]) -> None:
        seen.add(id(value))
        kind = context.kind_of(type(value))
        if kind.is_tensor:
            self.tensors.append(value)
            return
        if kind.cannot_rewind:
            self.unrecorded.append(value)
        elif kind.is_module and not context.limits.enters_other_modules:
            seen.add(id(vars(value).get("_modules")))
        if type(value) is not np.ndarray or not context.is_too_long(value):
            self._add(context, value, pending, data)

    def _add(self, context: RecordContext, value: Any, pending: deque[Any], data: deque[Any]) -> None:
        """Record one object, and queue what it leads to."""
        kind = context.kind_of(type(value))
        pending.extend(context.variables_of(value) if type(value) is FunctionType else kind.variables)
        for holder in kind.holders:
            contents = holder.read(value)
            if holder.write:
                self.objects.append(value)
                self._holders.append(holder)
                self._contents.append(contents)
            items = holder.leads_to(contents)
            queue = data if len(items) > _DATA_LENGTH else pending
            for item in items:
                if (item_type := type(item)) in _ATOMS:
                    continue
                if item_type in _OFTEN_EMPTY and not item:
                    self._empty.append(item)
                else:
                    queue.append(item)

    def containers(self) -> list[Any]:
        return [*self.objects, *self._empty]

    def substitute(self, replacements: dict[int, Any]) -> None:
        """Put other objects in the place of those with these ids, until `restore`."""
        contents: list[Sequence[Any]] = [
            [replacements.get(id(item), item) for item in items] for items in self._contents
        ]
        _write(self._holders, self.objects, contents, self._contents)

    def restore(self, is_spared: Callable[[Any], bool] = lambda _: False) -> None:
        """`is_spared` is asked of each object that has changed."""
        for container in filter(None, self._empty):
            if not is_spared(container):
                container.clear()
        for holder, value, contents in zip(self._holders, self.objects, self._contents, strict=True):
            if _differ(holder.read(value), contents) and not is_spared(value):
                holder.write(value, contents)  # type: ignore[misc]

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to the recorded state for a while. What is changed meanwhile is dropped."""
        filled = list(filter(None, self._empty))
        holders, objects = [*self._holders, *(CONTAINERS[type(each)] for each in filled)], [*self.objects, *filled]
        present = [holder.read(value) for holder, value in zip(holders, objects, strict=True)]
        try:
            for container in filled:
                container.clear()
            _write(self._holders, self.objects, self._contents, present)
            yield
        finally:
            for container in filter(None, self._empty):
                container.clear()
            _write(holders, objects, present)


def _differ(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) != len(second) or not all(map(is_, first, second))


def _write(
    holders: list[Holder], objects: list[Any], wanted: list[Sequence[Any]], present: list[Sequence[Any]] | None = None
) -> None:
    for index, (holder, value, contents) in enumerate(zip(holders, objects, wanted, strict=True)):
        current = present[index] if present else holder.read(value)
        if _differ(current, contents):
            holder.write(value, contents)  # type: ignore[misc]
