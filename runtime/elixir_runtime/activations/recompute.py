"""Runs a block so that backward repeats its forward, seeing what it first saw and leaving no trace."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elixir_planner.structures import map_tensors, snapshot, tensors_in

_HOLE = torch.empty(0, device="meta")


class _Moment:
    """What a block can read besides its arguments and weights: attributes, buffers and the generators of Python.

    torch's checkpoint takes care of torch's generators and of autocast.
    """

    def __init__(self, modules: list[nn.Module], copy_buffers: bool) -> None:
        self._saved = []
        for module in modules:
            attributes = dict(vars(module))
            if copy_buffers and module._buffers:
                attributes["_buffers"] = map_tensors(dict(module._buffers), torch.clone)
            self._saved.append((module, attributes))
        self._generators = random.getstate(), np.random.get_state()

    def restore(self, copy_buffers: bool) -> None:
        for module, attributes in self._saved:
            vars(module).clear()
            vars(module).update(attributes)
            if copy_buffers and module._buffers:
                vars(module)["_buffers"] = map_tensors(dict(module._buffers), torch.clone)
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])


@contextmanager
def _back_at(moment: _Moment, modules: list[nn.Module]) -> Iterator[None]:
    """Updates to buffers, such as BatchNorm's statistics, go to copies and are dropped."""
    now = _Moment(modules, copy_buffers=False)
    moment.restore(copy_buffers=True)
    try:
        yield
    finally:
        now.restore(copy_buffers=False)


def run_recomputed(modules: list[nn.Module], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`modules` are the block and all below it."""
    inputs = tensors_in((args, kwargs))
    # The block may change its arguments, as it does when it appends to a key-value cache.
    template = snapshot(map_tensors((args, kwargs), lambda _: _HOLE))
    moment = _Moment(modules, copy_buffers=True)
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
