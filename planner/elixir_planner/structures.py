"""Finds and replaces the tensors in batches, outputs and block arguments."""

import copy
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

_OPAQUE = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Rebuild nested sequences, mappings and dataclasses. A container whose tensors all stay is not copied."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        staying = value.batch_sizes if isinstance(value, PackedSequence) else None  # They must be on the CPU.
        items: list[Any] = [item if item is staying else map_tensors(item, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: map_tensors(item, change) for key, item in value.items()}
        if all(new is value[key] for key, new in entries.items()):
            return value
        if not isinstance(value, MutableMapping):
            return entries
        result = copy.copy(value)
        for name, held in list(getattr(result, "__dict__", {}).items()):
            if isinstance(held, dict):  # A mapping that wraps a dict would write through to the original.
                vars(result)[name] = copy.copy(held)
        for key, new in entries.items():
            result[key] = new
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        changed = map_tensors(fields, change)
        if changed is not fields:
            value = copy.copy(value)
            for name, new in changed.items():
                object.__setattr__(value, name, new)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors that `map_tensors` visits, in its order."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def _attributes(value: Any) -> dict[str, Any] | None:
    if isinstance(value, (torch.Tensor, *_OPAQUE)) or callable(value):
        return None
    return getattr(value, "__dict__", None)


def reachable_tensors(value: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Every tensor that a `snapshot` of `value` keeps alive, inside plain objects too."""
    seen = set() if seen is None else seen
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    for item in (*inner, *(_attributes(value) or {}).values()):
        yield from reachable_tensors(item, seen)


def snapshot(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copy containers and plain objects but share tensors, so that later appends and assignments do not show."""
    memo = {} if memo is None else memo
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, tuple):
        items = [snapshot(item, memo) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    attributes = _attributes(value)
    if attributes is None and not isinstance(value, list | dict | set):
        return value
    try:
        result = memo[id(value)] = copy.copy(value)
    except (TypeError, copy.Error):  # A handle to something outside Python, such as a process group.
        return value
    if result is value:
        return value
    if isinstance(value, list):
        result[:] = [snapshot(item, memo) for item in value]
    elif isinstance(value, dict):
        for key, item in value.items():
            result[key] = snapshot(item, memo)
    if attributes:
        vars(result).update({key: snapshot(item, memo) for key, item in attributes.items()})
    return result


class ModuleState:
    """The attributes of a module tree at one moment, to put back later. Tensors are shared, not copied."""

    def __init__(self, root: nn.Module) -> None:
        self._saved = [
            (
                module,
                dict(vars(module)),
                [(box, box.copy()) for box in vars(module).values() if isinstance(box, list | dict | set)],
            )
            for module in root.modules()
        ]

    def restore(self) -> None:
        for module, attributes, boxes in self._saved:
            vars(module).clear()
            vars(module).update(attributes)
            for box, content in boxes:
                if box or content:
                    box.clear()
                    box.extend(content) if isinstance(box, list) else box.update(content)
