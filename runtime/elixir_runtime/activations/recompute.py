"""Runs a block so that backward repeats its forward, seeing what it first saw and leaving no trace."""

import contextvars
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elixir_planner.utils.pytree import map_tensors, snapshot, tensors_in
from elixir_planner.utils.state.record import Record, Survey
from elixir_planner.utils.state.replay import REPLAY_LIMITS, copied_tensors
from elixir_runtime.utils.observability import profiled
from elixir_runtime.utils.rng import HostGenerators
from elixir_runtime.utils.torch_compat import early_stop_error, versions_kept

from .fingerprints import Check, Schedule

_HOLE = torch.empty(0, device="meta")


class _Moment:
    """What a block can read besides its arguments and weights.

    torch's checkpoint takes care of torch's default generators and of autocast.
    """

    def __init__(self, survey: Survey, modules: list[nn.Module], others: list[Any]) -> None:
        self._record = Record(survey, modules, others)
        self._tensors = [t for t in copied_tensors(self._record, modules) if type(t) is torch.Tensor]
        self._values = [tensor.clone() for tensor in self._tensors]
        self._generators = HostGenerators()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Updates to tensors, such as BatchNorm's statistics, go to copies and are dropped."""
        generators = HostGenerators()
        tensors, present = self._tensors, [tensor.data for tensor in self._tensors]
        versioned = tuple(tensor for tensor in tensors if not tensor.is_inference())
        with self._record.revisited(), versions_kept(versioned):
            try:
                self._point_at([values.clone() for values in self._values])
                self._generators.replace(generators)
                yield
            finally:
                self._point_at(present)
                generators.replace(HostGenerators())

    def _point_at(self, values: list[torch.Tensor]) -> None:
        for tensor, data in zip(self._tensors, values, strict=True):
            tensor.data = data


class Recomputed:
    """Calls a block's `forward` under a checkpoint."""

    def __init__(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._name, self._modules, self._forward = name, list(module.modules()), forward
        self._survey, self._schedule = Survey(REPLAY_LIMITS), Schedule()

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, memo = tensors_in((args, kwargs)), dict[int, Any]()
        # The block may change its arguments, as it does when it appends to a key-value cache.
        template = snapshot(map_tensors((args, kwargs), lambda _: _HOLE), memo)
        shared = [value for key, value in memo.items() if id(value) == key]
        moment = _Moment(self._survey, self._modules, shared)
        case = self._modules[0].training, tuple(None if tensor.is_nested else tensor.shape for tensor in inputs)
        check = Check(self._name) if self._schedule.is_due(*case) else None
        first = [functools.partial(self._forward, *args, **kwargs)]

        def run_again(*tensors: torch.Tensor) -> None:
            remaining = iter(tensors)
            given_args, given_kwargs = map_tensors(snapshot(template), lambda _: next(remaining))
            forward = functools.partial(self._forward, *given_args, **given_kwargs)
            with profiled("recompute", self._name), moment.again(), suppress(early_stop_error()):
                if check:
                    check.second_run(forward)
                else:
                    forward()
            self._schedule.count(*case, was_checked=check is not None)

        def run(*tensors: torch.Tensor) -> Any:
            if not first:
                return contextvars.copy_context().run(run_again, *tensors)
            return check.first_run(first.pop()) if check else first.pop()()

        return checkpoint(run, *inputs, use_reentrant=False)
