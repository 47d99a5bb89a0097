"""Runs a block so that backward repeats its forward, seeing what it first saw and leaving no trace."""

import contextvars
import functools
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elixir_planner.utils.pytree import map_tensors, snapshot
from elixir_planner.utils.state.kinds import RecordContext
from elixir_planner.utils.state.replay import REPLAY_LIMITS, BlockRecord, reach_of_block
from elixir_planner.utils.state.threads import OtherThreads
from elixir_runtime.utils.observability import profiled
from elixir_runtime.utils.rng import HostGenerators
from elixir_runtime.utils.torch_compat import early_stop_error, versions_kept

from .fingerprints import Check, Schedule

_HOLE = torch.empty(0, device="meta")


class _Dependencies:
    """What a block's code names, and whether other threads can change any of it. It is too slow for every call."""

    def __init__(self, context: RecordContext, modules: list[nn.Module], others: list[Any]) -> None:
        self.threads = threading.enumerate()
        reach, threads = reach_of_block(context, modules, others), OtherThreads(context, threading.get_ident())
        threads.look()
        self.names = reach.names
        self.is_shared = threads.may_change_what_is_read(reach)
        self.shared_tensors = threads.tensor_ids()


class _Moment:
    """What a block can read besides its arguments and weights.

    torch's checkpoint takes care of torch's default generators and of autocast.
    """

    def __init__(self, record: BlockRecord, shared_tensors: set[int]) -> None:
        self._record = record
        self._tensors = [t for t in record.copied_tensors(shared_tensors) if type(t) is torch.Tensor]
        copied = set(map(id, self._tensors))
        self._uncopied = [t for t in record.constants() if id(t) not in copied and not t.is_inference()]
        self._versions = [tensor._version for tensor in self._uncopied]
        self._values = [tensor.clone() for tensor in self._tensors]
        self._generators = HostGenerators()

    def count_lasting_edits(self) -> int:
        """Of the tensors that were not copied, how many have been edited in place since."""
        return sum(t._version != version for t, version in zip(self._uncopied, self._versions, strict=True))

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


class _Lasting:
    """In the place of a `_Moment`, where the block's state is known to stay as it is until backward."""

    def count_lasting_edits(self) -> int:
        return 0

    def again(self) -> AbstractContextManager[None]:
        return nullcontext()


class Stillness(NamedTuple):
    """What the caller vouches for: that no shared state changes until backward ends, and that only torch may draw.

    A group of micro-batches is watched for that anyway. Rewinding is a large part of the host's work for a block.
    """

    module_ids: Container[int]  # Those that are watched.
    draws: bool
    is_leader: bool  # Only the first micro-batch of a group is checked.


stillness = contextvars.ContextVar[Stillness | None]("stillness", default=None)


class Recomputed:
    """Calls a block's `forward` under a checkpoint."""

    def __init__(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._name, self._modules, self._forward = name, list(module.modules()), forward
        self._context, self._schedule = RecordContext(REPLAY_LIMITS), Schedule()
        self._dependencies: _Dependencies | None = None

    def _moment(self, shared: list[Any], is_due: bool) -> tuple[_Moment, bool]:
        """Also whether another thread may write what the block reads. That is not rewound, and so is always checked."""
        dependencies = self._dependencies
        if is_due or dependencies is None or dependencies.threads != threading.enumerate():
            dependencies = self._dependencies = _Dependencies(self._context, self._modules, shared)
        record = BlockRecord(self._context, self._modules, shared, dependencies.names)
        return _Moment(record, dependencies.shared_tensors), dependencies.is_shared

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs: list[torch.Tensor] = []
        memo: dict[int, Any] = {}

        def take(tensor: torch.Tensor) -> torch.Tensor:
            inputs.append(tensor)
            return _HOLE

        # The block may change its arguments, as it does when it appends to a key-value cache.
        template = snapshot(map_tensors((args, kwargs), take), memo)
        shared = [value for key, value in memo.items() if id(value) == key]
        case = self._modules[0].training, tuple(None if tensor.is_nested else tensor.shape for tensor in inputs)
        still = stillness.get()
        still = still if still is not None and id(self._modules[0]) in still.module_ids else None
        is_due = self._schedule.is_due(*case) and (still is None or still.is_leader)
        moment: _Moment | _Lasting
        if still is None or shared or self._dependencies is None or self._dependencies.is_shared:
            (moment, is_shared), context, draws = self._moment(shared, is_due), None, True
        else:
            moment, is_shared, context, draws = _Lasting(), False, contextvars.copy_context(), still.draws
        check = Check(self._name) if is_due or is_shared else None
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
            self._schedule.note_edits(moment.count_lasting_edits())

        def run(*tensors: torch.Tensor) -> Any:
            if not first:
                return (contextvars.copy_context() if context is None else context.copy()).run(run_again, *tensors)
            return check.first_run(first.pop()) if check else first.pop()()

        return checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=draws)
