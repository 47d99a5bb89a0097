"""Caches what is known about each class and function, for the walks that meet them again and again."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .code import Scanner
from .holders import CONTAINERS, Holder, cannot_rewind, holders_of

_MAX_KINDS = 4096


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
        is_mapping = self.kind_of(type(value)).container in (dict, OrderedDict)
        return self.is_longer(value, self.limits.mapping_length if is_mapping else self.limits.length)

    def is_longer(self, value: Any, length: int) -> bool:
        if type(value) is np.ndarray:
            return value.size > length
        container = self.kind_of(type(value)).container
        return container is not None and container.__len__(value) > length

    def variables_of(self, function: FunctionType) -> Sequence[Any]:
        key = function.__code__, id(function.__globals__)
        if key not in self._variables:
            scanner = Scanner()
            scanner.scan_function(function)
            self._variables[key] = [holder for holder in scanner.holders() if holder is not function]
        return self._variables[key]
