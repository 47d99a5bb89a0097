"""Gives a weight that several pipeline stages hold the sum of their gradients, so that its copies stay alike."""

from collections import defaultdict

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils.dtypes import state_dtype
from elixir_runtime.comm.groups import Communicator
from elixir_runtime.engine.param_io import GRAD
from elixir_runtime.engine.param_map import ParamMap
from elixir_runtime.engine.spans import own_span, window_of
from elixir_runtime.memory.flat_param import ParamSlot
from elixir_runtime.utils.torch_compat import has_grad_hooks

_DOING = "adding up tied gradients"
_MAX_TILE_NUMEL = 2**24


def _overlap(span: slice, tile: slice) -> tuple[slice, slice]:
    """Counted from the start of the parameter, and from that of the tile."""
    start = max(span.start, tile.start)
    stop = max(min(span.stop, tile.stop), start)
    return slice(start, stop), slice(start - tile.start, stop - tile.start)


class Ties:
    def __init__(self, param_map: ParamMap) -> None:
        ranks, self._engine = param_map.ranks, param_map.engine
        by_stages = defaultdict(list)
        for info in param_map.by_name.values():
            if info.slot and len(info.stages) > 1 and info.chunk.trainable:
                by_stages[tuple(info.stages)].append(info.slot)
        column = ranks.grid.along(ranks.world.rank, "stage", "data")
        self._groups = [
            (ranks.among([rank for rank in column if ranks.grid.place(rank).stage in stages]), slots)
            for stages, slots in sorted(by_stages.items())
        ]
        self._later = [slot for stages, slots in by_stages.items() if stages[0] != ranks.place.stage for slot in slots]

    def open(self) -> None:
        """Before more gradients are added, only the first stage keeps the sum so far."""
        for slot in (slot for _, slots in self._groups for slot in slots):
            if has_grad_hooks(slot.parameter):
                raise ElixirError(
                    f"{slot.name} is used on several pipeline stages, so its gradient hook would see only parts. "
                    "Edit its .grad after forward_backward() instead"
                )
        for slot in self._later:
            if slot.parameter.grad is not None:
                slot.parameter.grad.zero_()

    def close(self) -> None:
        for comm, slots in self._groups:
            mine = torch.tensor([slot.parameter.grad is not None for slot in slots], dtype=torch.uint8, device="cpu")
            anywhere = comm.all_gather_cpu(mine, _DOING).any(dim=0).tolist()
            graded = [slot for slot, has in zip(slots, anywhere, strict=True) if has]
            for slot in (slot for slot in graded if slot.parameter.grad is None):
                slot.parameter.grad = torch.zeros_like(slot.meta, device=self._engine.device)
            with self._engine.quiesced(_DOING):
                self._engine.prepare_update()
                for slot in graded:
                    self._add_up(comm, slot)

    def _add_up(self, comm: Communicator, slot: ParamSlot) -> None:
        """Stages shard it differently, so each rank gives its piece and takes it back. Activations are free now."""
        engine, numel = self._engine, slot.meta.numel()
        step = min(-(-numel // 4), _MAX_TILE_NUMEL)
        for start in range(0, numel, step or 1):
            tile = slice(start, min(start + step, numel))
            total = torch.zeros(tile.stop - start, dtype=state_dtype(slot.flat_param.dtype), device=engine.device)
            given, at = _overlap(own_span(engine, slot), tile)
            engine.access.read_piece(window_of(slot, given), GRAD, total[at])
            comm.all_reduce(total)
            taken, at = _overlap(slot.part, tile)
            engine.access.write_piece(window_of(slot, taken), GRAD, total[at])
