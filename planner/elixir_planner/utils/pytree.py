"""Finds and replaces the tensors in batches, outputs and block arguments."""

import contextlib
import copy
import dataclasses
import enum
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

_ATOMS = {types.NoneType, bool, int, float, str}
_OPAQUE = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Rebuild nested sequences, mappings and dataclasses. A container whose tensors all stay is not copied."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        staying = value.batch_sizes if isinstance(value, PackedSequence) else None  # They must be on the CPU.
        items: list[Any] = [item if item is staying else map_tensors(item, change) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:  # As below, but several times as fast, and each call of a block has one.
        entries = {key: map_tensors(item, change) for key, item in value.items()}
        return value if all(map(operator.is_, entries.values(), value.values())) else entries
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


def _leaves(value: Any, seen: set[int]) -> Iterator[Any]:
    """What a `snapshot` of `value` shares with it."""
    if type(value) in _ATOMS or id(value) in seen:
        return
    seen.add(id(value))
    attributes = _attributes(value)
    if attributes is None and not isinstance(value, tuple | list | dict | set):
        yield value
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    for item in (*inner, *(attributes or {}).values()):
        yield from _leaves(item, seen)


def reachable_tensors(value: Any) -> list[torch.Tensor]:
    """Every tensor that a `snapshot` of `value` keeps alive, inside plain objects too."""
    return [leaf for leaf in _leaves(value, set()) if isinstance(leaf, torch.Tensor)]


def shared_parts(value: Any) -> list[Any]:
    """The objects besides tensors that a `snapshot` of `value` does not copy, such as generators and functions."""
    return [leaf for leaf in _leaves(value, set()) if not isinstance(leaf, torch.Tensor)]


def snapshot(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copy containers and plain objects but share tensors, so that later appends and assignments do not show.

    Afterwards `memo` maps the id of each object to its copy, or to itself if it is one of the `shared_parts`.
    """
    memo = {} if memo is None else memo
    if type(value) in _ATOMS or isinstance(value, torch.Tensor):
        return value
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, tuple):
        items = [snapshot(item, memo) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:  # As below, but several times as fast.
        entries = memo[id(value)] = {}
        entries.update({key: snapshot(item, memo) for key, item in value.items()})
        return entries
    attributes, result = _attributes(value), value
    if attributes is not None or isinstance(value, list | dict | set):
        with contextlib.suppress(Exception):  # A handle such as a process group, or a mapping that refuses writes.
            result = copy.copy(value)
    memo[id(value)] = result
    if result is value:
        return value
    if isinstance(value, list):
        result[:] = [snapshot(item, memo) for item in value]
    elif isinstance(value, dict):
        for key, item in value.items():
            _dict_base(result).__setitem__(result, key, snapshot(item, memo))
    if attributes:
        vars(result).update({key: snapshot(item, memo) for key, item in attributes.items()})
    return result


def _dict_base(mapping: dict[Any, Any]) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict
