"""Sends each chunk's update to the processor that the plan chose, in the order that the next forward needs them.

Note [Update hazards]: an update starts after `ready`, by which time every transfer and kernel of the step is
complete. Whatever touches the chunk next (a fetch, a gradient buffer, a read) waits for `store.updated`.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from elixir_planner.plan.placement import ALIGN_NUMEL, SCRATCH_BYTES_PER_ELEMENT, SCRATCH_TILE_NUMEL, Placement
from elixir_planner.utils.units import round_up
from elixir_runtime.engine.engine import Engine
from elixir_runtime.engine.grad_reduce import piece_norms
from elixir_runtime.memory.flat_param import Slot, Store
from elixir_runtime.memory.streams import Done, wait_on_host
from elixir_runtime.optim.kernels.args import Operands

from .step_fn import Rule


class Updater:
    def __init__(self, engine: Engine) -> None:
        self._engine, plan, lanes = engine, engine.plan, engine.lanes
        self._host_factor = torch.ones((), dtype=torch.float64, device="cpu", pin_memory=engine.device.type == "cuda")
        buffers = engine.staging.chunk(len(lanes.staging)) if len(engine.staging) else []
        self._staging = itertools.cycle(zip(lanes.staging, buffers, strict=False))
        self._small_numel = min(plan.tile_numel, SCRATCH_TILE_NUMEL)
        # An update in the computation's own order runs while the activations' memory is free.
        room = max(plan.predicted.activation_bytes, default=0) // (2 * SCRATCH_BYTES_PER_ELEMENT)
        self._large_numel = max(self._small_numel, round_up(room, ALIGN_NUMEL))
        if engine.device.type == "cpu":
            self._large_numel = min(self._large_numel, SCRATCH_TILE_NUMEL)
        self._factor: torch.Tensor | None = None
        self._owned = [[s for s in store.slots if s.piece.stop > s.piece.start] for store in engine.stores]

    def fence(self) -> None:
        """Order the computation after every transfer, and after the last update."""
        lanes = self._engine.lanes
        lanes.compute.wait([lane.tail for lane in (lanes.cpu, *lanes.transfers)])

    def grad_norm(self, slots: set[Slot]) -> torch.Tensor:
        """The 2-norm over all ranks, without the loss scale: a float64 on the device, alike on every rank."""
        engine = self._engine
        norms = [torch.zeros(1, device=engine.device, dtype=torch.float64)]
        for store in engine.stores:
            chosen = [slot for slot in store.slots if slot in slots]
            if not chosen or not (store.is_sharded or engine.peers.rank == 0):
                continue
            if len(chosen) == len(store.slots) and store.index in engine.gradients.norms:
                norms.append(engine.gradients.norms[store.index])
            elif store.index in engine.gradients.norms:
                taken = zip(store.slots, engine.gradients.norms[store.index].split(1), strict=True)
                norms += [norm for slot, norm in taken if slot in slots]
            else:
                if store.placement.grads == "host":
                    store.settle()
                norms.append(piece_norms(store, [store.grad_pieces[slot] for slot in chosen]).to(engine.device))
        total = torch.cat(norms).square().sum()
        if engine.peers.size > 1:
            lanes = engine.lanes
            lanes.compute.wait([lanes.network.run(lambda: engine.peers.all_reduce(total), [lanes.compute.mark()])])
        return total.sqrt() / engine.gradients.scale

    def update(self, rules: dict[Slot, Rule], factor: torch.Tensor) -> None:
        """Queue the update of the parameters in `rules`, with their gradients times `factor`."""
        engine, lanes = self._engine, self._engine.lanes
        self._factor = factor  # Other streams read it, so the allocator must not reuse it before the next fence.
        self._host_factor.copy_(factor, non_blocking=True)
        ready = lanes.compute.mark()
        stores = [store for store in engine.stores if any(slot in rules for slot in store.slots)]
        for store in sorted(stores, key=lambda store: store.placement.update != "host"):  # The CPU is the slowest.
            store.updated = [ready]
            for rule, operands in self._runs(store, rules):
                store.updated += self._dispatch(store.placement, rule, operands, factor, ready)
            engine.weights.outdate(store)
        for slot in rules:
            slot.short = None
        torch.autograd.graph.increment_version([slot.parameter for slot in rules])
        lanes.settled = lanes.compute.mark()
        if not lanes.overlap:
            wait_on_host([lanes.cpu.tail])

    def _runs(self, store: Store, rules: dict[Slot, Rule]) -> Iterator[tuple[Rule, Operands]]:
        """Neighbours with the same rule are updated as one, the padding between them included."""
        for rule, run in itertools.groupby(self._owned[store.index], rules.get):
            if rule is not None:
                slots = list(run)
                operands = Operands(store.weights, store.extra, store.grad, tuple(store.state[: rule.state_count]))
                yield rule, operands.cut(slots[0].piece.start, slots[-1].padded_stop)

    def _dispatch(
        self, placement: Placement, rule: Rule, operands: Operands, factor: torch.Tensor, ready: Done
    ) -> list[Done]:
        lanes = self._engine.lanes
        if placement.update == "host":
            work = partial(rule.apply, operands, self._host_factor, SCRATCH_TILE_NUMEL, lanes.cpu_threads)
            return [lanes.cpu.run(work, [ready])]
        if not placement.offloads:
            return [lanes.compute.run(partial(rule.apply, operands, factor, self._large_numel, lanes.cpu_threads))]
        done = {}
        for tile in operands.tiles(self._engine.plan.tile_numel):
            lane, buffer = next(self._staging)
            done[lane] = lane.run(partial(self._stream, placement, rule, tile, factor, buffer), [ready])
        return list(done.values())

    def _stream(
        self, placement: Placement, rule: Rule, tile: Operands, factor: torch.Tensor, buffer: torch.Tensor
    ) -> None:
        """Upload what is on the host, update it on the device, and write it back."""
        used = 0

        def stage(tensor: Any, tier: str) -> Any:
            nonlocal used
            if tensor is None or tier == "device":
                return tensor
            used += tensor.nbytes
            return buffer[used - tensor.nbytes : used].view(tensor.dtype).copy_(tensor, non_blocking=True)

        staged = Operands(
            stage(tile.weights, placement.weights),
            stage(tile.extra, placement.state),
            stage(tile.grad, placement.grads),
            tuple(stage(tensor, placement.state) for tensor in tile.state),
        )
        rule.apply(staged, factor, self._small_numel)
        for home, copied in zip(tile.written, staged.written, strict=True):
            if copied is not home:
                home.copy_(copied, non_blocking=True)
