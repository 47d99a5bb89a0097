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
_CONTAINERS = {list, dict, set, OrderedDict}


class _Moment:
    """What a block can read besides its arguments and weights: attributes, buffers and the generators of Python.

    torch's checkpoint takes care of torch's generators and of autocast.
    """

    def __init__(self, modules: list[nn.Module], private: bool) -> None:
        self._saved = [(module, _private(vars(module)) if private else dict(vars(module))) for module in modules]
        self._generators = random.getstate(), np.random.get_state()

    def restore(self, private: bool) -> None:
        for module, attributes in self._saved:
            current = vars(module)
            for name in current.keys() - attributes.keys():
                del current[name]
            current.update(_private(attributes) if private else attributes)
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])


def _private(attributes: dict[str, Any]) -> dict[str, Any]:
    """Containers are copied, so that hooks, swapped parameters and lists of side losses are as they were too."""
    copied = {name: value.copy() if type(value) in _CONTAINERS else value for name, value in attributes.items()}
    if copied["_buffers"]:
        copied["_buffers"] = map_tensors(copied["_buffers"], torch.clone)
    return copied


@contextmanager
def _back_at(moment: _Moment, modules: list[nn.Module]) -> Iterator[None]:
    """Updates to buffers, such as BatchNorm's statistics, go to copies and are dropped."""
    now = _Moment(modules, private=False)
    moment.restore(private=True)
    try:
        yield
    finally:
        now.restore(private=False)


def run_recomputed(modules: list[nn.Module], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`modules` are the block and all below it."""
    inputs = tensors_in((args, kwargs))
    # The block may change its arguments, as it does when it appends to a key-value cache.
    template = snapshot(map_tensors((args, kwargs), lambda _: _HOLE))
    moment = _Moment(modules, private=True)
    first = [(args, kwargs)]

    def run(*tensors: torch.Tensor) -> Any:
        if first:
            given_args, given_kwargs = first.pop()
            return forward(*given_args, **given_kwargs)
        remaining = iter(tensors)
        given_args, given_kwargs = map_tensors(snapshot(template), lambda _: next(remaining))
        with _back_at(moment, modules):
            return forward(*given_args, **given_kwargs)

    return checkpoint(run, *inputs, use_reentrant=False)
