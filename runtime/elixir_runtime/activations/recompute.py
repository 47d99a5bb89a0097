"""Runs a block so that backward repeats its forward, seeing what it first saw and leaving no trace."""

import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elixir_planner.structures import map_tensors, snapshot, tensors_in

_HOLE = torch.empty(0, device="meta")
# A module has a dozen empty containers. Copies that lived until backward would soon set off a full garbage
# collection, which stalls a process that has imported Transformers for half a second. So they share these.
_EMPTY: dict[type, Any] = {kind: kind() for kind in (list, dict, set, OrderedDict)}


class _Moment:
    """What a block can read besides its arguments and weights: attributes, buffers and the generators of Python.

    torch's checkpoint takes care of torch's generators and of autocast.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._attributes = [_copied(vars(module), _EMPTY) for module in modules]
        self._generators = _get_generators()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Updates to buffers, such as BatchNorm's statistics, go to copies and are dropped."""
        attributes, generators = [vars(module).copy() for module in self._modules], _get_generators()
        self._install([_copied(saved, {}) for saved in self._attributes], self._generators)
        try:
            yield
        finally:
            self._install(attributes, generators)

    def _install(self, attributes: list[dict[str, Any]], generators: Any) -> None:
        for module, wanted in zip(self._modules, attributes, strict=True):
            current = vars(module)
            current.update(wanted)
            for name in current.keys() - wanted.keys() if len(current) > len(wanted) else ():
                del current[name]
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def _get_generators() -> Any:
    return random.getstate(), np.random.get_state()


def _copied(attributes: dict[str, Any], empties: dict[type, Any]) -> dict[str, Any]:
    """Containers are copied, so that hooks, swapped parameters and lists of side losses are as they were too."""
    copied = attributes.copy()
    for name, value in attributes.items():
        if (kind := type(value)) in _EMPTY:
            copied[name] = value.copy() if value else empties[kind] if empties else kind()
    if copied["_buffers"]:
        copied["_buffers"] = map_tensors(copied["_buffers"], torch.clone)
    return copied


def run_recomputed(modules: list[nn.Module], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`modules` are the block and all below it."""
    inputs = tensors_in((args, kwargs))
    # The block may change its arguments, as it does when it appends to a key-value cache.
    template = snapshot(map_tensors((args, kwargs), lambda _: _HOLE))
    moment = _Moment(modules)
    first = [(args, kwargs)]

    def run(*tensors: torch.Tensor) -> Any:
        if first:
            given_args, given_kwargs = first.pop()
            return forward(*given_args, **given_kwargs)
        remaining = iter(tensors)
        given_args, given_kwargs = map_tensors(snapshot(template), lambda _: next(remaining))
        with moment.again():
            return forward(*given_args, **given_kwargs)

    return checkpoint(run, *inputs, use_reentrant=False)
