"""Follows the plan's schedule as the model runs, and goes on correctly when the model does something else.

The schedule of a pass is a list of actions: fetch or release a chunk's weights, open or reduce its gradient buffer,
update it, and compute. Each compute action is a segment, a stretch of the model's work that needs one set of chunks.

The executor does not run the model. It learns which segment the pass has reached from each use of a weight, each
gradient and each landmark (see `landmarks`). It then carries out the actions before that segment, and as many after it
as disturb nothing, which is how weights are prefetched. Every rank carries out all of a pass's actions in their order,
whichever segments it skips, so the collectives always match. What the schedule does not cover is negotiated with the
other ranks, one request at a time.
"""

import bisect
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import torch

from elixir_planner.plan import Plan
from elixir_planner.plan.schema import Pass, Phase, Segment
from elixir_runtime.comm.negotiation import Negotiator, Request, RequestKind
from elixir_runtime.memory.buffer_pool import Allocation
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot
from elixir_runtime.memory.streams import Streams
from elixir_runtime.utils.observability import logger

from .early_updates import EarlyUpdates
from .grad_reduce import GradReducer
from .unshard import Unsharder

_STALL_SECONDS = 5.0
_COMPUTING_PATIENCE = 0.1  # Of the timeout.


def has_lazy_weights(segment: Segment, flat_params: list[FlatParam]) -> bool:
    return not all(flat_params[chunk].is_persistent for chunk in segment.uses)


class _IndexedPass:
    """A pass of the plan, indexed for lookups.

    `carried` has the offsets of the chunks that it expects the pass before it to leave in the buffer pool. An
    out-of-module pass uses weights outside a call of the model, as a penalty in the loss does.
    """

    def __init__(self, planned: Pass, carried: dict[int, int]) -> None:
        self.phase, self.is_out_of_module = planned.phase, planned.loose
        self.actions, self.stages, self.carried = planned.actions, planned.stages, carried
        self.segments: dict[tuple[str, int], list[int]] = defaultdict(list)
        for index, segment in enumerate(planned.stages):
            for key in [("use", chunk) for chunk in segment.uses] + [("grad", chunk) for chunk in segment.grads]:
                self.segments[key].append(index)
        self.starts = {segment.first_block: index for index, segment in enumerate(planned.stages)}
        self.first_uses = planned.stages[0].uses if planned.stages else ()
        self.computes = [position for position, action in enumerate(self.actions) if action.kind == "compute"]


class Executor:
    def __init__(
        self,
        plan: Plan,
        flat_params: list[FlatParam],
        weights: Unsharder,
        gradients: GradReducer,
        early_updates: EarlyUpdates,
        streams: Streams,
        negotiator: Negotiator,
    ) -> None:
        self._flat_params, self._weights, self._gradients = flat_params, weights, gradients
        self.early_updates = early_updates
        self._streams, self._negotiator, self._alone = streams, negotiator, plan.nproc == 1
        self._passes: list[_IndexedPass] = []
        held: dict[int, int] = {}
        for planned in plan.passes:
            self._passes.append(_IndexedPass(planned, {c: at for c, at in held.items() if flat_params[c].full is None}))
            for action in planned.actions:
                if action.kind == "fetch":
                    held[action.index] = action.offset_bytes
                elif action.kind == "release":
                    del held[action.index]
        self._waiting_limit_bytes = max(chunk.size_bytes for chunk in plan.chunks)
        self._pass: _IndexedPass | None = None
        self._expected = 0  # The pass that the trace had next.
        self._cursor = self._segment = 0
        self._held_up = False  # The next action waits only for an update, and is worth trying again.
        self._graded: FlatParam | None = None  # Its next gradients cannot move the pass on from this segment.
        self._held: set[int] = set()
        self._syncing = True
        self._active_at = 0.0
        self._computing_seconds = max(_COMPUTING_PATIENCE * negotiator.comm.timeout_seconds, _STALL_SECONDS)
        self.counts = Counter[str]()
        self.backward_passes = 0
        self.is_in_backward: Callable[[], bool] = lambda: False  # As opposed to left in it by an exception.
        negotiator.handlers[RequestKind.FORWARD] = self.run_pass
        negotiator.handlers[RequestKind.FETCH] = lambda request, _: weights.fetch(
            flat_params[request.subject], request.detail
        )
        negotiator.handlers[RequestKind.REDUCE] = self._reduce_late

    def pick(self, phase: Phase) -> int:
        """The number of the traced pass that a starting one most likely repeats, or -1 if there is none.

        The chunks that it expects to find in the buffer pool are fetched, if they are not there.
        """
        self.finish_pass()
        if phase == "backward":
            self.backward_passes += 1
        order = [(self._expected + step) % len(self._passes) for step in range(len(self._passes))]
        number = next((n for n in order if self._passes[n].phase == phase and not self._passes[n].is_out_of_module), -1)
        return self._carry(number)

    def _carry(self, number: int) -> int:
        if number < 0:
            return number
        for index, offset_bytes in self._passes[number].carried.items():
            if self._weights.present(self._flat_params[index]) is None:
                self._negotiator.ask(Request(RequestKind.FETCH, index, offset_bytes))
        return number

    def begin_forward(self) -> None:
        if (number := self.pick("forward")) >= 0:
            if any(not flat_param.is_persistent for flat_param in self._flat_params):
                self._negotiator.ask(Request(RequestKind.FORWARD, number))
            self._expected = number + 1

    def run_pass(self, request: Request, mine: bool, syncing: bool = True) -> None:
        """Start the pass that the ranks agreed on. If only others asked for it, carry out all its actions at once."""
        self._pass = self._passes[request.subject]
        self._cursor, self._segment, self._syncing = 0, -1, syncing
        self._held, self._active_at = set(self._pass.carried), time.monotonic()
        if mine:
            self._expected = request.subject + 1
            self._advance(-1)
        else:
            self.finish_pass()

    def finish_pass(self) -> None:
        """Carry out the remaining actions of the current pass, if there is one."""
        if self._pass is not None:
            self._advance(len(self._pass.computes))
            self._pass = None

    def yield_pass(self) -> bool:
        """For the progress thread: returns whether no pass is under way.

        One that has stood still for long is finished first, since other ranks may be stuck in its collectives. That
        costs the pass its prefetching. So while the model is computing, and may just be compiling, the wait is far
        longer, until it has once been in vain.
        """
        if self._pass is None:
            return True
        is_computing = self.is_in_backward() if self._pass.phase == "backward" else not self._pass.is_out_of_module
        if time.monotonic() > self._active_at + (self._computing_seconds if is_computing else _STALL_SECONDS):
            if is_computing:
                self._computing_seconds = _STALL_SECONDS
            self.finish_pass()
        return self._pass is None

    def _advance(self, segment: int) -> None:
        """Carry out the actions up to this segment, and then those after it until one has to wait."""
        current = self._pass
        assert current is not None
        self._segment, self._held_up, self._graded = segment, False, None
        if segment < 0:
            required = -1
        else:
            required = current.computes[segment] if segment < len(current.computes) else len(current.actions)
        while self._cursor < len(current.actions):
            action = current.actions[self._cursor]
            if action.kind != "compute":
                flat_param, early = self._flat_params[action.index], self._cursor > required
                if early and self._must_wait(action.kind, flat_param):
                    return
                if action.kind == "fetch":
                    self._held.add(flat_param.index)
                    if self._weights.fetch(flat_param, action.offset_bytes):
                        self.counts["prefetches" if early else "fetches"] += 1
                elif action.kind == "release":
                    self._held.discard(flat_param.index)
                elif action.kind == "open":
                    self._gradients.open(flat_param, action.offset_bytes)
                elif action.kind == "update":
                    self.early_updates.offer(flat_param, is_reduced=flat_param.index not in self._gradients.waiting)
                elif self._syncing or flat_param.full_grad is None:
                    self._gradients.reduce(flat_param)
            self._cursor += 1

    def _must_wait(self, kind: str, flat_param: FlatParam) -> bool:
        """Whether an action that lies beyond the current segment cannot be carried out early.

        Only a lone rank puts a fetch off while the CPU updates its chunk. Each CPU finishes at another moment, so the
        gather would come before a tensor axis's collective on one rank and after it on another, which can deadlock.
        """
        if kind in ("reduce", "update") or not self._streams.overlap:
            return True
        if kind == "release":
            return flat_param.full is None
        self._held_up = self._alone and self._weights.would_block(flat_param)
        return self._held_up

    def _notice(self, event: str, flat_param: FlatParam) -> None:
        """Move on to the first segment, from the current one, that uses this chunk or gives it a gradient."""
        assert self._pass is not None
        segments = self._pass.segments.get((event, flat_param.index), ())
        position = bisect.bisect_left(segments, self._segment)
        self._reach(segments[position] if position < len(segments) else self._segment)

    def _reach(self, segment: int) -> None:
        self._active_at = time.monotonic()
        if segment != self._segment or self._held_up:
            self._advance(segment)

    def use(self, flat_param: FlatParam) -> Allocation:
        """The chunk's full weights, ready for the current stream."""
        self.early_updates.see_use(flat_param)
        if self._pass is None or self._pass.is_out_of_module:
            self._begin_out_of_module(flat_param)
        # A chunk that is merely left over in the buffer pool says nothing about where the pass is.
        if self._pass and (
            flat_param.full is not None or flat_param.index in self._held or not self._weights.present(flat_param)
        ):
            self._notice("use", flat_param)
        while (allocation := self._weights.present(flat_param)) is None:
            self.counts["misses"] += 1
            logger.debug("Fetching the chunk of %s outside the schedule", flat_param.name)
            self.leave_schedule()
            room = 0 if flat_param.full is not None else self._weights.pool.find_room(flat_param, self._held)
            self._negotiator.ask(Request(RequestKind.FETCH, flat_param.index, room))
        allocation.ready(self._streams.compute)
        return allocation

    def pass_by(self, block: str, phase: Phase) -> None:
        """Move on to the segment that starts at this block. It is only a hint, so it skips none that would be seen."""
        current = self._pass
        if current is None or current.phase != phase or (phase == "backward" and not self.is_in_backward()):
            return
        index = current.starts.get(block, -1)
        skipped = current.stages[self._segment + 1 : index]
        if index > self._segment and not any(
            each.grads or has_lazy_weights(each, self._flat_params) for each in skipped
        ):
            self._reach(index)

    def _begin_out_of_module(self, flat_param: FlatParam) -> None:
        """Weights used outside a call of the model start a pass, if the trace had one start like that."""
        number = self._expected % len(self._passes)
        current = self._passes[number]
        if current.is_out_of_module and current is not self._pass and flat_param.index in current.first_uses:
            self.finish_pass()
            self._negotiator.ask(Request(RequestKind.FORWARD, self._carry(number)))

    def leave_schedule(self) -> None:
        """Finish the pass before negotiating anything, since other ranks may be waiting in the rest of it."""
        if not self._alone:
            self.finish_pass()

    def accumulate_grad(self, slot: ParamSlot, grad: torch.Tensor, scale: float) -> None:
        """Take one parameter's local gradient, which carries the loss scale `scale`."""
        if self._pass is not None:
            if slot.flat_param is not self._graded or self._held_up:
                self._notice("grad", slot.flat_param)
                self._graded = slot.flat_param
            else:
                self._active_at = time.monotonic()
        self.early_updates.see_gradient(slot)
        self._gradients.accumulate_grad(slot, grad, scale)
        if self._gradients.waiting_bytes > self._waiting_limit_bytes:
            self.reduce_waiting()

    def reduce_waiting(self) -> None:
        """Reduce the gradients that came when their chunk had no buffer."""
        self.finish_pass()
        while self._gradients.waiting:
            self._negotiator.ask(Request(RequestKind.REDUCE, min(self._gradients.waiting)))

    def _reduce_late(self, request: Request, mine: bool) -> None:
        self.counts["late_reductions"] += 1
        logger.debug("Reducing the chunk of %s outside the schedule", self._flat_params[request.subject].name)
        self._gradients.open(self._flat_params[request.subject], 0)
        self._gradients.reduce(self._flat_params[request.subject])

    def close(self) -> None:
        """Drop a pass that could not be finished."""
        self._pass = None
