"""Ties the executor to autograd: when a backward pass starts and ends, and what `.grad` shows.

A parameter's `.grad` is a stand-in for its part of the sharded gradient. Setting it to None clears that part, and
assigning a tensor replaces it, as on a plain model. Both take effect when the ranks next meet.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.tracing.recorder import in_backward

from .agreement import Agreement, Kind, Wish
from .executor import Executor
from .gradients import Gradients
from .lanes import Lanes
from .store import Slot


def _weak_hook(method: Callable[[Slot], None], slot: Slot) -> Callable[[Any], None]:
    """Autograd's hooks are invisible to the garbage collector, so they must not keep the engine alive."""
    weak_method, weak_slot = weakref.WeakMethod(method), weakref.ref(slot)

    def hook(_: Any) -> None:
        if (alive := weak_method()) and (found := weak_slot()):
            alive(found)

    return hook


class Backward:
    def __init__(
        self,
        stand_ins: dict[Slot, torch.Tensor],
        executor: Executor,
        gradients: Gradients,
        lanes: Lanes,
        agreement: Agreement,
    ) -> None:
        self.stand_ins, self._executor, self._gradients = stand_ins, executor, gradients
        self._lanes, self._agreement = lanes, agreement
        self.syncing = True
        self.loss_scale = 1.0  # Of the pass that is running.
        self.running = False
        self._callback: Callable[[], Any] = lambda: None  # A weak reference: autograd drops it if the pass fails.
        self._had: list[bool] = []
        self._failed = False
        self._cleared: set[Slot] = set()
        self._handles: list[Any] = []
        self._nodes: list[Any] = []  # Autograd makes a new node, without our hook, unless the old one is alive.
        for slot in stand_ins:
            self._hook(slot)
        agreement.handlers[Kind.BACKWARD] = self._on_begin
        agreement.handlers[Kind.END_BACKWARD] = self._on_end

    def _hook(self, slot: Slot) -> None:
        parameter, trainable = slot.parameter, slot.parameter.requires_grad
        parameter.requires_grad_(True)
        self._nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)
        self._handles.append(self._nodes[-1].register_prehook(_weak_hook(self._before, slot)))
        self._handles.append(parameter.register_post_accumulate_grad_hook(_weak_hook(self._after, slot)))
        parameter.requires_grad_(trainable)

    def _before(self, slot: Slot) -> None:
        self.enter()
        slot.parameter.grad = None  # So that autograd hands the new gradient over instead of adding it.

    def _after(self, slot: Slot) -> None:
        with self._agreement.lock:
            if (grad := slot.parameter.grad) is not None:
                slot.has_grad = True
                self._executor.deposit(slot, grad, self.loss_scale)
            if slot.has_grad:
                slot.parameter.grad = self.stand_ins[slot]

    def enter(self) -> None:
        """Called by whatever happens inside a backward pass. The first call starts it."""
        if self.running and self._callback() is not None:
            return
        with self._agreement.lock:
            self.recover()
            self._collect()
            number = self._executor.pick("backward")
            self.running = True
            self._arm()
            self._agreement.ask(Wish(Kind.BACKWARD, number, self.syncing, int(math.log2(self.loss_scale))))

    def _arm(self) -> None:
        def callback() -> None:
            self._on_graph_done()

        self._callback = weakref.ref(callback)
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _on_graph_done(self) -> None:
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node is not None] if outer is not None else []
        if not following:
            self._end()
            return

        # That was a reentrant checkpoint's inner pass. Wait for the end of the one around it.
        def rearm(_: Any) -> None:
            for handle in handles:
                handle.remove()
            self._arm()

        handles = [node.register_prehook(rearm) for node in following]
        self._callback = weakref.ref(rearm)

    def _end(self) -> None:
        with self._agreement.lock:
            self.running = False
            self._executor.reduce_waiting()
            self._agreement.ask(Wish(Kind.END_BACKWARD, self.syncing))

    def recover(self) -> None:
        """If an exception ended the last backward pass, finish its collectives so that the ranks stay in step."""
        if self.running and (not in_backward() or self._callback() is None):
            unset = [slot for slot in self.stand_ins if slot.parameter.grad is None]
            self._failed = True
            self._end()
            for slot in unset:
                slot.parameter.grad = None

    def _collect(self) -> None:
        """Note what the user has done to `.grad`."""
        for slot, stand_in in self.stand_ins.items():
            if (grad := slot.parameter.grad) is not stand_in:
                if slot.has_grad:
                    self._cleared.add(slot)
                if grad is not None:
                    self._executor.leave_schedule()
                    self._gradients.hold(slot, grad.detach().clone(), 1.0)
                    slot.parameter.grad = None

    def _apply_edits(self, loss_scale: float) -> None:
        self._gradients.clear(list(self._cleared))
        self._cleared.clear()
        self._had = [slot.has_grad for slot in self.stand_ins]
        if not any(self._had):
            self._gradients.scale = loss_scale
        for slot, _, _ in (entry for entries in self._gradients.waiting.values() for entry in entries):
            slot.has_grad, slot.parameter.grad = True, self.stand_ins[slot]

    def _on_begin(self, wish: Wish, mine: bool) -> None:
        self._apply_edits(2.0**wish.extra)
        if wish.subject >= 0:
            self._executor.run_pass(wish, mine, syncing=bool(wish.detail))

    def _on_end(self, wish: Wish, mine: bool) -> None:
        """A parameter has a gradient if any rank gave it one."""
        slots, failed, self._failed = list(self.stand_ins), self._failed, False
        if self._agreement.peers.size > 1:
            flags = torch.tensor(
                [failed, *(slot.has_grad for slot in slots), *self._had], dtype=torch.uint8, device="cpu"
            )
            rows = self._agreement.peers.exchange(flags, "ending a backward pass")
            failures, has, had = rows.split([1, len(slots), len(slots)], dim=1)
            for slot, anywhere in zip(slots, has.any(dim=0).tolist(), strict=True):
                if anywhere and not slot.has_grad:
                    slot.has_grad, slot.parameter.grad = True, self.stand_ins[slot]
            if failures.any() and not failed:
                raise ElixirError(
                    f"backward failed on rank {int(failures.argmax())}, so the gradients are incomplete. "
                    "Call zero_grad() on every rank and run the step again"
                )
            if len(differing := (had != had[0]).any(dim=0).nonzero()):
                raise ElixirError(
                    f"only some ranks cleared the gradient of {slots[int(differing[0])].name}. "
                    "Call zero_grad() on every rank"
                )
        if wish.subject:
            self._gradients.reduce_open()
        self._lanes.settled = self._lanes.compute.mark()

    def settle(self) -> None:
        """Meet the other ranks for an update. Afterwards every shard holds its final, averaged gradient."""
        self._collect()
        self._agreement.ask(Wish(Kind.STEP))
        self._apply_edits(1.0)
        self._executor.reduce_waiting()
        self._agreement.ask(Wish(Kind.END_BACKWARD, True))

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        for slot in self.stand_ins:
            slot.parameter.grad = None
        self._nodes.clear()
