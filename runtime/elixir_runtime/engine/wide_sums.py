"""Adds up in fp32 the gradients that several micro-batches give a 16-bit weight in one backward pass.

Autograd would add them in the weight's own dtype before any hook on the weight sees them. So each is taken from the
node that makes it, which for a loan that they share is the node before the loan's. A sum is handed over only after its
last term, since a reentrant checkpoint's inner pass may give the weight another gradient meanwhile.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from elixir_runtime.memory.flat_param import ParamSlot
from elixir_runtime.utils.graph import nodes_behind

from .loans import is_shared_loan


class WideSums:
    def __init__(self) -> None:
        self.sums: dict[ParamSlot, torch.Tensor] = {}  # Those that are complete.
        self._partial: dict[ParamSlot, torch.Tensor] = {}
        self._terms_left = Counter[ParamSlot]()
        self._slots: dict[Any, ParamSlot] = {}

    def watch(self, slots: dict[Any, ParamSlot]) -> None:
        """The keys are the nodes that fill the parameters' `.grad`."""
        self._slots = {node: s for node, s in slots.items() if s.flat_param.grad_dtype != s.flat_param.dtype}

    @contextmanager
    def collecting(self, loss: torch.Tensor) -> Iterator[None]:
        for node in nodes_behind(loss) if self._slots else ():
            slots = [self._slot_behind(following) for following, _ in node.next_functions]
            if any(slots) and not is_shared_loan(node):
                self._terms_left.update(slot for slot in slots if slot is not None)
                node.register_hook(partial(self._take, slots))
        try:
            yield
        finally:
            for held in (self.sums, self._partial, self._terms_left):
                held.clear()

    def _slot_behind(self, node: Any) -> ParamSlot | None:
        return self._slots.get(node.next_functions[0][0] if is_shared_loan(node) else node)

    def _take(self, slots: list[ParamSlot | None], grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        for slot, grad in zip(slots, grads, strict=True):
            if slot is None:
                continue
            if grad is not None and slot in self._partial:
                self._partial[slot].add_(grad)
            elif grad is not None:
                self._partial[slot] = grad.to_dense().to(slot.flat_param.grad_dtype)
            self._terms_left[slot] -= 1
            if self._terms_left[slot] <= 0 and slot in self._partial:
                self.sums[slot] = self._partial.pop(slot)
        return tuple(grad if slot is None else None for slot, grad in zip(slots, grads, strict=True))
