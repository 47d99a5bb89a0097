"""Follows the plan's schedule as the model runs, and goes on correctly when the model does something else.

Each use of a weight and each gradient tells which stage the pass has reached. The actions before that stage are
then carried out, and as many after it as disturb nothing. Every rank carries out all of a pass's actions, in their
order, whichever stages it skips. What the schedule does not cover is arranged with the other ranks, one by one.
"""

import bisect
import time
from collections import Counter, defaultdict

import torch

from elixir_planner.plan.schema import Pass, Phase, Plan
from elixir_runtime.comm.negotiation import Agreement, Kind, Wish
from elixir_runtime.memory.buffer_pool import Lease
from elixir_runtime.memory.flat_param import Slot, Store
from elixir_runtime.memory.streams import Lanes

from .grad_reduce import Gradients
from .unshard import Weights

_STALL_SECONDS = 5.0


class _Script:
    """A pass, indexed for lookups. `carried` has the chunks that it expects the pass before it to leave."""

    def __init__(self, planned: Pass, carried: dict[int, int]) -> None:
        self.phase, self.loose, self.actions, self.carried = (
            planned.phase,
            planned.loose,
            planned.actions,
            carried,
        )
        self.stages: dict[tuple[str, int], list[int]] = defaultdict(list)
        for index, stage in enumerate(planned.stages):
            for key in [("use", chunk) for chunk in stage.uses] + [("grad", chunk) for chunk in stage.grads]:
                self.stages[key].append(index)
        self.first_uses = planned.stages[0].uses if planned.stages else ()
        self.computes = [position for position, action in enumerate(self.actions) if action.kind == "compute"]


class Executor:
    def __init__(
        self,
        plan: Plan,
        stores: list[Store],
        weights: Weights,
        gradients: Gradients,
        lanes: Lanes,
        agreement: Agreement,
    ) -> None:
        self._stores, self._weights, self._gradients = stores, weights, gradients
        self._lanes, self._agreement, self._alone = lanes, agreement, plan.nproc == 1
        self._scripts: list[_Script] = []
        held: dict[int, int] = {}
        for planned in plan.passes:
            self._scripts.append(_Script(planned, {c: at for c, at in held.items() if stores[c].whole is None}))
            for action in planned.actions:
                if action.kind == "fetch":
                    held[action.index] = action.offset_bytes
                elif action.kind == "release":
                    del held[action.index]
        self._waiting_limit_bytes = max(chunk.size_bytes for chunk in plan.chunks)
        self._script: _Script | None = None
        self._expected = 0  # The pass that the trace had next.
        self._cursor = self._stage = 0
        self._held_up = False  # The next action waits only for an update, and is worth trying again.
        self._held: set[int] = set()
        self._syncing = True
        self._active_at = 0.0
        self.counts = Counter[str]()
        self.backward_passes = 0
        agreement.handlers[Kind.FORWARD] = self.run_pass
        agreement.handlers[Kind.FETCH] = lambda wish, _: weights.fetch(stores[wish.subject], wish.detail)
        agreement.handlers[Kind.REDUCE] = self._reduce_late

    def pick(self, phase: Phase) -> int:
        """The traced pass that a starting one most likely repeats, or -1. Its carried chunks are put in place."""
        self.finish_pass()
        self.backward_passes += phase == "backward"
        order = [(self._expected + step) % len(self._scripts) for step in range(len(self._scripts))]
        number = next((n for n in order if self._scripts[n].phase == phase and not self._scripts[n].loose), -1)
        return self._carry(number)

    def _carry(self, number: int) -> int:
        for index, offset_bytes in self._scripts[number].carried.items() if number >= 0 else ():
            if self._weights.present(self._stores[index]) is None:
                self._agreement.ask(Wish(Kind.FETCH, index, offset_bytes))
        return number

    def begin_forward(self) -> None:
        if (number := self.pick("forward")) >= 0:
            if any(not store.is_plain for store in self._stores):
                self._agreement.ask(Wish(Kind.FORWARD, number))
            self._expected = number + 1

    def run_pass(self, wish: Wish, mine: bool, syncing: bool = True) -> None:
        """Start a pass that the ranks agreed on. One that is only the others' is run to its end."""
        self._script = self._scripts[wish.subject]
        self._cursor, self._stage, self._syncing = 0, -1, syncing
        self._held, self._active_at = set(self._script.carried), time.monotonic()
        if mine:
            self._expected = wish.subject + 1
            self._advance(-1)
        else:
            self.finish_pass()

    def finish_pass(self) -> None:
        if self._script is not None:
            self._advance(len(self._script.computes))
            self._script = None

    def yield_pass(self) -> bool:
        """For the watcher: finish a pass that has stood still, since other ranks may be stuck in it."""
        if self._script and time.monotonic() > self._active_at + _STALL_SECONDS:
            self.finish_pass()
        return self._script is None

    def _advance(self, stage: int) -> None:
        script = self._script
        assert script is not None
        self._stage, self._held_up = stage, False
        required = (
            script.computes[stage] if 0 <= stage < len(script.computes) else -1 if stage < 0 else len(script.actions)
        )
        while self._cursor < len(script.actions):
            action = script.actions[self._cursor]
            if action.kind != "compute":
                store, early = self._stores[action.index], self._cursor > required
                if early and self._must_wait(action.kind, store):
                    return
                if action.kind == "fetch":
                    self._held.add(store.index)
                    if self._weights.fetch(store, action.offset_bytes):
                        self.counts["prefetches" if early else "fetches"] += 1
                elif action.kind == "release":
                    self._held.discard(store.index)
                elif action.kind == "open":
                    self._gradients.open(store, action.offset_bytes)
                elif self._syncing or store.whole_grad is None:
                    self._gradients.reduce(store)
            self._cursor += 1

    def _must_wait(self, kind: str, store: Store) -> bool:
        """Whether an action beyond the current stage has to stay there for now."""
        if kind == "reduce" or not self._lanes.overlap:
            return True
        if kind == "release":
            return store.whole is None
        self._held_up = self._weights.would_block(store)
        return self._held_up

    def _notice(self, event: str, store: Store) -> None:
        """Move on to the first stage, from the current one, that has this event."""
        assert self._script is not None
        stages = self._script.stages.get((event, store.index), ())
        position = bisect.bisect_left(stages, self._stage)
        self._active_at = time.monotonic()
        stage = stages[position] if position < len(stages) else self._stage
        if stage != self._stage or self._held_up:
            self._advance(stage)

    def use(self, store: Store) -> Lease:
        """The chunk's whole weights, ready for the current stream."""
        if self._script is None or self._script.loose:
            self._begin_loose(store)
        # A chunk that is merely left over in the cache says nothing about where the pass is.
        if self._script and (store.whole is not None or store.index in self._held or not self._weights.present(store)):
            self._notice("use", store)
        while (lease := self._weights.present(store)) is None:
            self.counts["misses"] += 1
            self.leave_schedule()
            room = 0 if store.whole is not None else self._weights.cache.find_room(store, self._held)
            self._agreement.ask(Wish(Kind.FETCH, store.index, room))
        lease.ready(self._lanes.compute)
        return lease

    def _begin_loose(self, store: Store) -> None:
        """Weights used outside a call of the model start a pass, if the trace had one start like that."""
        number = self._expected % len(self._scripts)
        script = self._scripts[number]
        if script.loose and script is not self._script and store.index in script.first_uses:
            self.finish_pass()
            self._agreement.ask(Wish(Kind.FORWARD, self._carry(number)))

    def leave_schedule(self) -> None:
        """Before asking the other ranks for anything: they may be waiting in the rest of this pass."""
        if not self._alone:
            self.finish_pass()

    def deposit(self, slot: Slot, grad: torch.Tensor, scale: float) -> None:
        if self._script is not None:
            self._notice("grad", slot.store)
        self._gradients.deposit(slot, grad, scale)
        if self._gradients.waiting_bytes > self._waiting_limit_bytes:
            self.reduce_waiting()

    def reduce_waiting(self) -> None:
        """Reduce the gradients that came when their chunk had no buffer."""
        self.finish_pass()
        while self._gradients.waiting:
            self._agreement.ask(Wish(Kind.REDUCE, min(self._gradients.waiting)))

    def _reduce_late(self, wish: Wish, mine: bool) -> None:
        self.counts["late_reductions"] += 1
        self._gradients.open(self._stores[wish.subject], 0)
        self._gradients.reduce(self._stores[wish.subject])
