"""Adds up the gradients of a step's micro-batches, in groups wherever that gives the result of the plain order.

A loss function first gets a probe: one micro-batch that runs alone, while the shared state is compared at each turn.
Groups follow only after a probe in which no rank saw a change. They are compared too, at fewer turns. If a change shows
up after all, the group's forward computation is undone before any gradient exists, and probing starts again.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils.collector import collector_paused
from elixir_runtime.activations.recompute import Stillness, stillness
from elixir_runtime.engine.engine import Engine
from elixir_runtime.utils.observability import logger

from .batch_state import BatchRecord, shared_by
from .draws import Draws, Generator, default_generators
from .shared_state import Scope, SharedState
from .turns import Place, Turns

_PATIENCE = 3  # Probes in a row that may fail before a warning. A first call often fills a cache.
_MAX_LOSS_FUNCTIONS = 16
_STUCK = "a block runs inside a compiled function, a reentrant checkpoint, or a context such as sdpa_kernel()"
_OWN_BACKWARD = "the loss function runs a backward pass of its own"
_ELSEWHERE = "another rank's step changes its state"


class _Vote(IntEnum):
    FINE = 0
    CHANGED = 1
    FAILED = 2


@dataclass(frozen=True)
class Accumulation:
    """What the caller does for one step."""

    forward: Callable[[Any], torch.Tensor]  # From a micro-batch to its loss.
    backward: Callable[[list[torch.Tensor]], None]  # Of some of those losses together.
    no_sync: Callable[[], AbstractContextManager[Any]]
    code: Sequence[Any]  # The user's functions and objects behind `forward`, whose state counts beside the model's.
    last_pass: Callable[[], AbstractContextManager[Any]] = nullcontext  # Around the step's last backward pass.


@dataclass
class _History:
    """What the probes of one loss function have shown. The counts are alike on every rank."""

    scope: Scope | None = None  # None until a probe has passed.
    drawn: set[Generator] = field(default_factory=set)
    failures: int = 0
    wait: int = 0  # Micro-batches until the next probe.


class _Watch:
    """Looks for a reason why the order of the micro-batches that start now matters."""

    def __init__(self, state: SharedState, generators: list[Generator], history: _History) -> None:
        self.state, self.reason, self._history = state, state.obstacle(), history
        self._generators = {generator: generator.get_state() for generator in generators}
        self.has_new_draws = False

    def look(self) -> None:
        self.reason = self.reason or self.state.changed_object()
        for generator, state in self._generators.items():
            if generator not in self._history.drawn and not generator.is_at(state):
                self._history.drawn.add(generator)
                self.has_new_draws = True

    def finish(self, turns: Turns) -> None:
        self.look()
        self.reason = (_STUCK if turns.is_stuck else self.reason) or self.state.changed_value()

    def undo(self) -> None:
        self.state.restore()
        for generator, state in self._generators.items():
            generator.set_state(state)


def _stack_ends(blocks: Sequence[str]) -> set[int]:
    """The points after the last block of each container, where all that its blocks leave to the model is there."""
    return {2 * last + 1 for last in {name.rpartition(".")[0]: number for number, name in enumerate(blocks)}.values()}


class Grouping:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._generators = engine, default_generators(engine.device)
        self.turns = Turns([engine.module.get_submodule(name) for name in engine.plan.turn_blocks], engine.device)
        self._stack_ends = _stack_ends(engine.plan.turn_blocks)
        self._histories: dict[object, _History] = {}
        self.count = 0  # Of the groups of several micro-batches that have run.

    def accumulate(self, batches: Sequence[Any], step: Accumulation) -> list[torch.Tensor]:
        """Returns the losses. Every rank calls this, and if a micro-batch fails on one, all of them raise."""
        if len(set(self._engine.vote(len(batches)))) > 1:
            return _accumulate_unevenly(batches, step)
        history, most = self._history_of(step), self._engine.plan.group_size
        origins: dict[Generator, Any] = {}
        if most > 1 and len(batches) > 1:
            origins = {generator: generator.get_state() for generator in self._generators}
            step = replace(step, code=[*step.code, *shared_by(batches)])
        losses: list[torch.Tensor] = []

        def draws_for(count: int) -> Draws:
            """For the next micro-batches. In the plain order they draw as in the ordinary loop."""
            drawn = history.drawn if history.scope is not None else set()
            own = {generator: state for generator, state in origins.items() if generator in drawn}
            return Draws(own, range(len(losses), len(losses) + count))

        while left := len(batches) - len(losses):
            size = -(-left // -(-left // most))  # The groups are as few and as even as they can be.
            chosen = batches[len(losses) : len(losses) + size]
            if size > 1 and history.scope is not None:
                losses += self._run_group(chosen, step, history, partial(draws_for, size), is_last=size == left)
            elif size > 1 and not history.wait:
                losses.append(self._probe(chosen[0], step, history))
            else:
                history.wait = max(history.wait - 1, 0)
                losses.append(self._run_alone(chosen[0], step, draws_for(1), is_last=left == 1))
        return losses

    def _history_of(self, step: Accumulation) -> _History:
        """A lambda is a new function in each step, with the same code."""
        functions = (each.func if isinstance(each, partial) else each for each in step.code)
        key = tuple(getattr(function, "__code__", type(function)) for function in functions)
        if key not in self._histories and len(self._histories) == _MAX_LOSS_FUNCTIONS:
            self._histories.clear()
        return self._histories.setdefault(key, _History())

    def _agree(self, vote: _Vote) -> _Vote:
        votes = self._engine.vote(vote)
        if vote != _Vote.FAILED and _Vote.FAILED in votes:
            raise ElixirError(f"a micro-batch failed on rank {votes.index(_Vote.FAILED)}, whose error has the cause")
        return _Vote(max(votes))

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Around work after which the other ranks wait for this one's vote."""
        try:
            yield
        except Exception:
            if not self._engine.comm.are_lost:
                self._agree(_Vote.FAILED)
            raise

    def _run_alone(self, batch: Any, step: Accumulation, draws: Draws, is_last: bool) -> torch.Tensor:
        with self._failing_together(), nullcontext() if is_last else step.no_sync():
            with draws.alone():
                loss = step.forward(batch)
            with step.last_pass() if is_last else nullcontext():
                step.backward([loss])
        self._agree(_Vote.FINE)
        return loss.detach()

    def _probe(self, batch: Any, step: Accumulation, history: _History) -> torch.Tensor:
        with self._failing_together(), step.no_sync(), self._engine.microbatching():
            scope = Scope(self._engine.module, step.code)
            watch = _Watch(SharedState(scope, step.code), self._generators, history)
            passes = self._engine.backward_passes
            (loss,) = self.turns.run([partial(step.forward, batch)], Draws({}, range(1)), lambda _: watch.look())
            if self._engine.backward_passes != passes:
                watch.reason = _OWN_BACKWARD
            watch.look()
            step.backward([loss])
            watch.finish(self.turns)
        if self._agree(_Vote(bool(watch.reason))) == _Vote.FINE:
            history.scope, history.failures = scope, 0
        else:
            self._note_failure(history, watch.reason or _ELSEWHERE)
        return loss.detach()

    def _note_failure(self, history: _History, reason: str) -> None:
        history.scope, history.failures = None, history.failures + 1
        history.wait = 0 if history.failures < _PATIENCE else 4**history.failures
        logger.info("The micro-batches run one after the other, since %s", reason)
        if history.failures == _PATIENCE and reason != _ELSEWHERE:
            warnings.warn(
                f"the micro-batches run one after the other, since {reason}, so their order may matter. The result is "
                "right, but slower than planned. Move that out of the step, or search with train_step=False",
                stacklevel=2,
            )

    def _run_group(
        self, batches: Sequence[Any], step: Accumulation, history: _History, draws: Callable[[], Draws], is_last: bool
    ) -> list[torch.Tensor]:
        """Returns no losses if the group was undone.

        Its autograd graphs would set off a full garbage collection every few steps, so the collector is paused. The
        trace ran without it too, so the plan has room for one forward computation's reference cycles. Those are freed
        before recomputation makes them again, and before the next group does.
        """
        with collector_paused(), nullcontext() if is_last else step.no_sync():
            with self._engine.microbatching():
                losses = self._forward_in_turns(batches, step, history, draws)
            gc.collect(0)
            if losses:
                self.count += 1
                with self._failing_together(), step.last_pass() if is_last else nullcontext():
                    step.backward(losses)
                self._agree(_Vote.FINE)
            gc.collect(1)
        return [loss.detach() for loss in losses]

    def _forward_in_turns(
        self, batches: Sequence[Any], step: Accumulation, history: _History, draws: Callable[[], Draws]
    ) -> list[torch.Tensor]:
        scope = history.scope
        assert scope is not None
        record, passes = BatchRecord(batches), self._engine.backward_passes
        spot = self.count % (2 * len(self._engine.plan.turn_blocks) or 1)

        def look_now_and_then(place: Place) -> None:
            """At the first block, inside whatever surrounds the model's call, after each stack, and at one more."""
            if place.point in (0, spot) or place.point in self._stack_ends:
                watch.look()

        def forward(number: int, batch: Any) -> torch.Tensor:
            if all(generator.is_torchs for generator in history.drawn):
                stillness.set(Stillness(scope.module_ids, bool(history.drawn), number == 0))  # In its own context.
            return step.forward(batch)

        losses: list[torch.Tensor] = []
        with self._failing_together():
            watch = _Watch(SharedState(scope, step.code), self._generators, history)
            try:
                forwards = [partial(forward, number, batch) for number, batch in enumerate(batches)]
                losses = self.turns.run(forwards, draws(), look_now_and_then)
            except Exception:
                watch.look()
                if not watch.reason:  # Else the error may be a result of the order.
                    raise
            watch.finish(self.turns)
        reason = watch.reason or ("the step draws from another generator than before" if watch.has_new_draws else "")
        if self._agree(_Vote(bool(reason))) == _Vote.FINE:
            return losses
        self._note_failure(history, reason or _ELSEWHERE)
        with self._failing_together():
            watch.undo()
            record.restore()
            if self._engine.backward_passes != passes:
                raise ElixirError(
                    f"{reason or _ELSEWHERE}, so some micro-batches must run again, but {_OWN_BACKWARD}, which it "
                    "did not before. Search with train_step=False"
                )
            if record.has_edited_tensors():
                raise ElixirError(
                    f"{reason or _ELSEWHERE}, so some micro-batches must run again, but the step has edited their "
                    "tensors in place. Edit a clone instead, or search with train_step=False"
                )
        self._agree(_Vote.FINE)
        return []


def _accumulate_unevenly(batches: Sequence[Any], step: Accumulation) -> list[torch.Tensor]:
    """For ranks with different numbers of micro-batches, which have nothing to agree on."""
    losses = []
    for number, batch in enumerate(batches, 1):
        with nullcontext() if number == len(batches) else step.no_sync():
            step.backward([loss := step.forward(batch)])
        losses.append(loss.detach())
    return losses
