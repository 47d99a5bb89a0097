"""One step of the user's optimizer, applied to flat pieces of parameters that share their settings."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from elixir_planner import optimizers
from elixir_planner.errors import ElixirError

from ..core import masters
from ..core.store import History
from . import adam
from .operands import Operands

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class Rule:
    """Takes a snapshot of the settings, so that a scheduler may move on while the update is still under way."""

    def __init__(self, kind: type[torch.optim.Optimizer], options: dict[str, Any], slots: Sequence[History]) -> None:
        # A learning rate may be a tensor, on another processor than the one that updates.
        options = {key: v.item() if torch.is_tensor(v) and v.numel() == 1 else v for key, v in options.items()}
        self._kind, self._options, self._slots = kind, options, slots
        self._keys, self._scalars, self._steps = slots[0].state_keys, slots[0].scalars, slots[0].steps
        self._hyper = adam.hyperparameters(kind, options, self._steps + 1)

    def apply(self, operands: Operands, factor: torch.Tensor, scratch_numel: int, threads: int = 1) -> None:
        """`factor` multiplies the gradient. Temporaries stay within `scratch_numel` elements each."""
        kernel = self._hyper and adam.find_kernel(operands.weights.device, operands.weights.dtype)
        if self._hyper and kernel:
            kernel(operands, self._hyper, factor, threads)
            return
        for tile in operands.tiles(scratch_numel):
            self._apply_with_torch(tile, factor)

    def _apply_with_torch(self, tile: Operands, factor: torch.Tensor) -> None:
        master = masters.join(tile.weights, tile.extra).detach()
        master.grad = tile.grad.to(master.dtype, copy=True).mul_(factor)
        optimizer = optimizers.build(self._kind, [master], self._options)
        fused = self._kind in _FUSED and master.is_floating_point()
        optimizer.param_groups[0].update({"fused": True} if fused else {"foreach": False})
        state = optimizer.state[master]
        if self._steps:  # On the first step the optimizer makes its own state, which need not be zeros.
            state.update(copy.deepcopy(self._scalars), **dict(zip(self._keys, tile.state, strict=True)))
            if self._kind in (torch.optim.Adam, torch.optim.AdamW):
                state["step"] = torch.full(
                    (), self._steps, dtype=torch.float32, device=master.device if fused else "cpu"
                )
        optimizer.step()
        for key, home in zip(self._keys, tile.state, strict=True):
            if (value := state.pop(key, None)) is not None and value is not home:
                home.copy_(value)
        if unplanned := [key for key, value in state.items() if torch.is_tensor(value) and value.shape == master.shape]:
            raise ElixirError(
                f"{self._kind.__name__} began to keep {unplanned[0]!r} after it was wrapped. "
                "Turn that option on before making the ElixirOptimizer"
            )
        for slot in self._slots:
            slot.scalars = {} if fused else state
        if tile.extra is not None:
            masters.split(master, tile.weights, tile.extra)
