"""Sends each chunk's update to the processor that the plan chose, in the order that the next forward needs them.

Note [Update hazards]: an update starts after `ready`, by which time every transfer and kernel that needs its chunks
is complete. Whatever touches the chunk next (a fetch, a gradient buffer, a read) waits for `flat_param.updated`.

Note [Deferred moments]: the next forward pass needs only the new weights, and host memory is idle during backward. So
where the plan says so, the CPU first writes only a chunk's weights, and its moments once all other updates are done.
That second part reads the gradient again, so the next gradient, like any read of the state, waits for
`flat_param.deferred`.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from elixir_planner.plan.placement import SCRATCH_BYTES_PER_ELEMENT, SCRATCH_TILE_NUMEL, Placement, disk_tile_numel
from elixir_planner.plan.storage import BLOCK_NUMEL
from elixir_planner.utils.units import round_up
from elixir_runtime.engine.engine import Engine
from elixir_runtime.engine.grad_reduce import piece_norms
from elixir_runtime.memory.disk import DiskTensor
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot
from elixir_runtime.memory.streams import Event, Stream, wait_on_host
from elixir_runtime.optim.kernels.adam import Part
from elixir_runtime.optim.kernels.args import Operands
from elixir_runtime.utils.observability import profiled

from .step_fn import Rule

_Lanes = Iterator[tuple[Stream, torch.Tensor]]  # Staging streams with their buffers, which take turns.


class _Run(NamedTuple):
    """A stretch of a shard that has one rule."""

    rule: Rule
    start: int
    stop: int


class _Factor(NamedTuple):
    """What multiplies the gradients, for each processor."""

    device: torch.Tensor
    host: torch.Tensor


def _operands(flat_param: FlatParam) -> Operands:
    state, scales = tuple(flat_param.state), tuple(flat_param.scales)
    return Operands(flat_param.weights, flat_param.remainder, flat_param.grad, state, scales)


def _parts(runs: list[_Run], operands: Operands, start: int) -> Iterator[tuple[Rule, Operands]]:
    """What each run has of `operands`, which begin at the element `start` of the shard."""
    for rule, first, stop in runs:
        needed = operands._replace(state=operands.state[: rule.state_count], scales=operands.scales[: rule.state_count])
        yield rule, needed.cut(max(first - start, 0), stop - start)


class Updater:
    def __init__(self, engine: Engine) -> None:
        self._engine, plan, streams = engine, engine.plan, engine.streams
        self._host_factor = torch.ones((), dtype=torch.float64, device="cpu", pin_memory=engine.device.type == "cuda")
        self._one = _Factor(*(torch.ones((), dtype=torch.float64, device=each) for each in (engine.device, "cpu")))
        reduced = dict.fromkeys(a.index for each in plan.passes for a in each.actions if a.kind == "reduce")
        self._by_next_gradient = [engine.flat_params[index] for index in reduced]
        buffers = engine.staging.chunk(len(streams.staging)) if len(engine.staging) else []
        lanes = list(zip(streams.staging, buffers, strict=False))
        # The CPU's thread stages what comes from the disk. Behind the other tiles, it would leave the disk idle.
        apart = int(any(chunk.placement.state == "disk" and chunk.placement.update != "host" for chunk in plan.chunks))
        self._disk_lanes, self._lanes = itertools.cycle(lanes[:apart]), itertools.cycle(lanes[apart:])
        self._small_numel = min(plan.tile_numel, SCRATCH_TILE_NUMEL)
        # An update in the computation's own order runs while the activations' memory is free.
        room = plan.update_room_bytes // (2 * SCRATCH_BYTES_PER_ELEMENT)
        self._large_numel = max(self._small_numel, round_up(room, BLOCK_NUMEL))
        if engine.device.type == "cpu":
            self._large_numel = min(self._large_numel, SCRATCH_TILE_NUMEL)
        self._factor: torch.Tensor | None = None
        self._owned = [
            [s for s in flat_param.slots if s.piece.stop > s.piece.start] for flat_param in engine.flat_params
        ]

    def fence(self) -> None:
        """Order the computation after every transfer, and after the last update."""
        streams = self._engine.streams
        streams.compute.wait([stream.tail for stream in (streams.cpu, *streams.transfers)])

    def grad_norm(self, slots: set[ParamSlot]) -> torch.Tensor:
        """The 2-norm over all ranks, without the loss scale: a float64 on the device, alike on every rank."""
        engine = self._engine
        norms = [torch.zeros(1, device=engine.device, dtype=torch.float64)]
        for flat_param in engine.flat_params:
            chosen = [slot for slot in flat_param.slots if slot in slots]
            if not chosen or not (flat_param.is_sharded or engine.comm.rank == 0):
                continue
            if len(chosen) == len(flat_param.slots) and flat_param.index in engine.gradients.norms:
                norms.append(engine.gradients.norms[flat_param.index])
            elif flat_param.index in engine.gradients.norms:
                taken = zip(flat_param.slots, engine.gradients.norms[flat_param.index].split(1), strict=True)
                norms += [norm for slot, norm in taken if slot in slots]
            else:
                if flat_param.placement.grads == "host":
                    flat_param.wait()
                norms.append(
                    piece_norms(flat_param, [flat_param.grad_pieces[slot] for slot in chosen]).to(engine.device)
                )
        total = torch.cat(norms).square().sum()
        if engine.comm.size > 1:
            streams = engine.streams
            streams.compute.wait(
                [streams.network.run(lambda: engine.comm.all_reduce(total), [streams.compute.record_event()])]
            )
        return total.sqrt() / engine.gradients.scale

    def update(self, rules: dict[ParamSlot, Rule], factor: torch.Tensor, may_defer: bool) -> None:
        """After a `fence`: queue the update of the parameters in `rules`, with their gradients times `factor`."""
        streams = self._engine.streams
        self._factor = factor  # Other streams read it, so the allocator must not reuse it before the next fence.
        self._host_factor.copy_(factor, non_blocking=True)
        self._update(rules, _Factor(factor, self._host_factor), streams.compute.record_event(), may_defer)

    def update_early(self, flat_param: FlatParam, rules: dict[ParamSlot, Rule]) -> None:
        """Queue the update of one chunk, whose gradient is complete and needs no factor, while others are in use."""
        streams = self._engine.streams
        after = [streams.compute.record_event(), flat_param.reduced, flat_param.fetched]
        self._update(rules, self._one, streams.download.run(lambda: None, after), may_defer=False)

    def _update(self, rules: dict[ParamSlot, Rule], factor: _Factor, ready: Event, may_defer: bool) -> None:
        engine, streams = self._engine, self._engine.streams
        flat_params = sorted({slot.flat_param for slot in rules}, key=lambda each: each.index)
        # The CPU's thread is the slowest, and it also has to wait for the disk.
        flat_params.sort(key=lambda each: each.placement.update != "host" and each.placement.state != "disk")
        deferred: dict[FlatParam, list[_Run]] = {}
        for flat_param in flat_params:
            runs = list(self._runs(flat_param, rules))
            with profiled("update", flat_param.name):
                if flat_param.placement.state == "disk":
                    done = self._update_from_disk(flat_param, runs, factor, ready)
                elif may_defer and self._defers(flat_param, runs):
                    deferred[flat_param] = runs
                    done = [streams.cpu.run(self._part(flat_param, runs, factor, Part.WEIGHTS), [ready])]
                else:
                    done = self._update_runs(flat_param.placement, runs, _operands(flat_param), factor, ready)
            flat_param.updated = [ready, *done]
            engine.weights.invalidate(flat_param)
        for flat_param in sorted(deferred, key=self._by_next_gradient.index):
            flat_param.deferred = streams.cpu.run(self._part(flat_param, deferred[flat_param], factor, Part.MOMENTS))
        engine.counts["deferred_updates"] += len(deferred)
        for slot in rules:
            slot.clamped = None
        torch.autograd.graph.increment_version([slot.parameter for slot in rules])
        streams.last_compute = streams.compute.record_event()
        if not streams.overlap:
            wait_on_host([streams.cpu.tail, streams.disk_out.tail])

    def _defers(self, flat_param: FlatParam, runs: list[_Run]) -> bool:
        """See Note [Deferred moments]."""
        if not flat_param.placement.defers_moments or flat_param not in self._by_next_gradient:
            return False
        return all(rule.has_parts(part) for rule, part in _parts(runs, _operands(flat_param), 0))

    def _part(self, flat_param: FlatParam, runs: list[_Run], factor: _Factor, part: Part) -> Callable[[], None]:
        pieces, threads = list(_parts(runs, _operands(flat_param), 0)), self._engine.streams.cpu_threads

        def work() -> None:
            for rule, operands in pieces:
                rule.apply_part(operands, factor.host, threads, part)

        return work

    def _runs(self, flat_param: FlatParam, rules: dict[ParamSlot, Rule]) -> Iterator[_Run]:
        """Neighbours with the same rule are updated as one, the padding between them included."""
        for rule, run in itertools.groupby(self._owned[flat_param.index], rules.get):
            if rule is not None:
                slots = list(run)
                yield _Run(rule, slots[0].piece.start, slots[-1].padded_stop)

    def _update_runs(
        self, placement: Placement, runs: list[_Run], operands: Operands, factor: _Factor, ready: Event
    ) -> list[Event]:
        parts = _parts(runs, operands, 0)
        return [done for rule, part in parts for done in self._dispatch(placement, rule, part, factor, ready)]

    def _update_from_disk(self, flat_param: FlatParam, runs: list[_Run], factor: _Factor, ready: Event) -> list[Event]:
        """Each tile of the state is read into a buffer, updated there or on the device, and written back."""
        engine, whole = self._engine, _operands(flat_param)
        whole = whole._replace(state=whole.state[: max((run.rule.state_count for run in runs), default=0)])
        if whole.remainder is None and not whole.state:
            return self._update_runs(flat_param.placement, runs, whole, factor, ready)
        numel = disk_tile_numel(flat_param.chunk.operands(engine.comm.size), engine.plan.tile_numel)

        def use(start: int, inside: list[_Run], tile: Operands, tensors: list[torch.Tensor], arrived: Event) -> Event:
            remainder = None if tile.remainder is None else tensors.pop(0)
            tile = tile._replace(remainder=remainder, state=tuple(tensors))
            return engine.streams.cpu.run(
                partial(self._update_now, flat_param.placement, inside, tile, start, factor), [ready, arrived]
            )

        done = None
        for start in range(0, flat_param.owned_numel, numel):
            if inside := [run for run in runs if run.start < start + numel and start < run.stop]:
                tile = whole.cut(start, start + numel)
                homes = cast(list[DiskTensor], [each for each in (tile.remainder, *tile.state) if each is not None])
                done = engine.disk_queue.visit(homes, [], partial(use, start, inside, tile), writes_back=True)
        return [done]

    def _update_now(self, placement: Placement, runs: list[_Run], tile: Operands, start: int, factor: _Factor) -> None:
        """In the CPU's thread, so that the training loop's own never waits for the disk."""
        device, threads = self._engine.device, self._engine.streams.cpu_threads
        for rule, part in _parts(runs, tile, start):
            if placement.update == "host":
                rule.apply(part, factor.host, SCRATCH_TILE_NUMEL, threads)
            else:
                with torch.cuda.device(device if device.type == "cuda" else -1):
                    wait_on_host(self._stage(self._disk_lanes, placement, rule, part, factor, None))

    def _dispatch(
        self, placement: Placement, rule: Rule, operands: Operands, factor: _Factor, ready: Event
    ) -> list[Event]:
        streams = self._engine.streams
        if placement.update == "host":
            work = partial(rule.apply, operands, factor.host, SCRATCH_TILE_NUMEL, streams.cpu_threads)
            return [streams.cpu.run(work, [ready])]
        if not placement.offloads:
            return [
                streams.compute.run(
                    partial(rule.apply, operands, factor.device, self._large_numel, streams.cpu_threads)
                )
            ]
        return self._stage(self._lanes, placement, rule, operands, factor, ready)

    def _stage(
        self, lanes: _Lanes, placement: Placement, rule: Rule, operands: Operands, factor: _Factor, ready: Event
    ) -> list[Event]:
        done = {}
        for tile in operands.tiles(self._engine.plan.tile_numel):
            stream, buffer = next(lanes)
            done[stream] = stream.run(partial(self._stream, placement, rule, tile, factor.device, buffer), [ready])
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
            stage(tile.remainder, placement.state),
            stage(tile.grad, placement.grads),
            tuple(stage(tensor, placement.state) for tensor in tile.state),
            tuple(stage(tensor, placement.state) for tensor in tile.scales),
        )
        rule.apply(staged, factor, self._small_numel)
        for home, copied in zip(tile.written, staged.written, strict=True):
            if copied is not home:
                home.copy_(copied, non_blocking=True)
