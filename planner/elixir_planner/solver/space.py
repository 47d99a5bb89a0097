"""A search space: one set of chunks and one schedule, with the decisions that are still open.

Those are a placement for each chunk and a mode for each block. An option is one placement that a chunk may have, and
an assignment makes every decision. The space gives the memory and the time of any assignment, and turns the best into
a plan.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from elixir_planner.cost.chunk_cost import Costs
from elixir_planner.cost.peak import batch_tokens, peak_tensors
from elixir_planner.cost.simulator import SegmentTimes, StepCosts, Stopwatch, Time, step_seconds
from elixir_planner.plan import Plan
from elixir_planner.plan.placement import ALIGN_BYTES, Placement
from elixir_planner.plan.schema import Block, Chunk, Mode, Prediction
from elixir_planner.utils.units import round_up

from .budget import Budget
from .chunking import cut_segments
from .scheduling import build_schedule
from .workload import TracedWorkload

Options = Callable[[Chunk], Sequence[Placement]]
POOLS = ("weight_cache_bytes", "grad_cache_bytes", "staging_bytes")
_ASSUMED_DISK = "The disk is assumed to be an NVMe drive. `elixir-plan calibrate --disk-dir FOLDER` measures yours."


@dataclass(frozen=True)
class Option:
    """One placement of one chunk. `pool_bytes` is how large it needs each of the shared `POOLS` to be."""

    chunk: Chunk
    device_bytes: int
    host_bytes: int
    pool_bytes: tuple[int, int, int]
    costs: Costs
    is_managed: bool  # Its weights are not always present and current, so the runtime intercepts their uses.
    disk_bytes: int
    disk_buffer_bytes: int  # A pool too, but on the host.


@dataclass(frozen=True)
class Assignment:
    """An option number for each chunk, and a mode for each block."""

    options: tuple[int, ...]
    modes: dict[str, Mode]


@dataclass(frozen=True)
class MemoryUse:
    device_bytes: int
    reserve_bytes: int
    host_bytes: int
    disk_bytes: int

    @property
    def needed_bytes(self) -> int:
        return self.device_bytes + self.reserve_bytes

    def fits(self, budget: Budget) -> bool:
        fits_host = self.host_bytes <= budget.host_bytes and self.disk_bytes <= budget.disk_bytes
        return self.needed_bytes <= budget.device_bytes and fits_host


class SearchSpace:
    """`depth` is how many segments ahead chunks are prefetched, and `placements` lists what a chunk may have."""

    def __init__(self, workload: TracedWorkload, chunks: list[Chunk], depth: int, placements: Options) -> None:
        self.workload, self.chunks, self.depth, self.placements = workload, chunks, depth, placements
        self._segments = cut_segments(workload.trace, workload.op_ranges, chunks)
        self.passes = build_schedule(self._segments, chunks, depth)
        tops = {"fetch": [0] * len(chunks), "open": [0] * len(chunks)}
        for action in (action for each in self.passes for action in each.actions if action.kind in tops):
            chunk = chunks[action.index]
            size_bytes = chunk.size_bytes if action.kind == "fetch" else chunk.grad_bytes
            top = action.offset_bytes + round_up(size_bytes, ALIGN_BYTES)
            tops[action.kind][action.index] = max(tops[action.kind][action.index], top)
        self.options = [
            [self._option(replace(chunk, placement=p), tops["fetch"][i], tops["open"][i]) for p in placements(chunk)]
            for i, chunk in enumerate(chunks)
        ]
        self.modes = workload.activations.modes

    def __str__(self) -> str:
        return f"{len(self.chunks)} chunks at prefetch depth {self.depth}"

    def _option(self, chunk: Chunk, weight_top: int, grad_top: int) -> Option:
        cluster, placement = self.workload.cluster, chunk.placement
        size = chunk.footprint(cluster.nproc)
        pool_bytes = (
            weight_top if placement.caches_weights(cluster.nproc) else 0,
            grad_top if placement.caches_grads(cluster.nproc) else 0,
            chunk.staging_bytes(self.workload.tile_numel),
        )
        costs = cluster.costs(chunk, self.workload.tile_numel)
        is_managed = not placement.is_plain(cluster.nproc, chunk.trainable)
        buffers = chunk.disk_buffer_bytes(cluster.nproc, self.workload.tile_numel)
        return Option(
            chunk, size.device_bytes, size.host_bytes, pool_bytes, costs, is_managed, size.disk_bytes, buffers
        )

    def offloaded_bytes(self, block: str, mode: Mode) -> int:
        return self.workload.group_size * sum(self.modes[block][mode].moved_bytes.values())

    def _picked(self, assignment: Assignment) -> list[Option]:
        return [options[index] for options, index in zip(self.options, assignment.options, strict=True)]

    def memory(self, assignment: Assignment) -> MemoryUse:
        picked, workload = self._picked(assignment), self.workload
        activations = max(workload.activations.curve(assignment.modes))
        device = sum(option.device_bytes for option in picked) + workload.trace.buffer_bytes + activations
        device += sum(map(max, zip(*(option.pool_bytes for option in picked), strict=True)))
        host = sum(option.host_bytes for option in picked) + max(option.disk_buffer_bytes for option in picked)
        host += sum(self.offloaded_bytes(block, mode) for block, mode in assignment.modes.items())
        ranks, disk = workload.cluster.ranks_per_host, sum(option.disk_bytes for option in picked)
        return MemoryUse(device, workload.reserve_bytes(activations), host * ranks, disk * ranks)

    def step_costs(
        self, costs: Sequence[Costs], has_mode: Callable[[str, Mode], Any], replayed: Callable[[str, int], Any]
    ) -> StepCosts:
        """The input of the simulator, for a finished assignment or for the ILP.

        `has_mode(block, mode)` says whether the block has that mode. `replayed(block, chunk)` says whether the block
        is recomputed and the chunk is managed. Both give 1 or 0 for an assignment, and a variable for the ILP.
        """
        rows, workload, cluster = [], self.workload, self.workload.cluster
        for phase, _, segments in self._segments:
            row = []
            for segment in segments:
                seconds: Time = segment.seconds
                launch: Time = segment.launch_seconds
                launch += sum(each * replayed(*pair) for pair, each in segment.replays.items())
                shared: Time = 0.0
                copy: Time = 0.0
                stall: Time = 0.0
                for block, mode, extra in segment.extras:
                    if mode != "keep":
                        seconds += extra.seconds * has_mode(block, mode)
                        launch += extra.launch_seconds * has_mode(block, mode)
                    if extra.moved_bytes:
                        shared += cluster.shared_seconds(extra.moved_bytes) * has_mode(block, mode)
                        copy += cluster.copy_seconds(extra.moved_bytes, phase) * has_mode(block, mode)
                    if extra.stall_seconds:
                        stall += extra.stall_seconds * has_mode(block, mode)
                row.append(SegmentTimes(seconds, shared, launch, copy, stall))
            rows.append(row)
        sizes = [chunk.grad_bytes for chunk in self.chunks]
        shares_cores = cluster.hardware.kind == "cpu"
        return StepCosts(self.passes, sizes, costs, rows, workload.accumulation, shares_cores, workload.group_size)

    def _chosen_step_costs(self, assignment: Assignment) -> StepCosts:
        picked = self._picked(assignment)
        return self.step_costs(
            [option.costs for option in picked],
            lambda block, mode: assignment.modes[block] == mode,
            lambda block, chunk: "recompute" in assignment.modes[block] and picked[chunk].is_managed,
        )

    def seconds(self, assignment: Assignment) -> float:
        return float(step_seconds(self._chosen_step_costs(assignment), Stopwatch()))

    def plan(self, assignment: Assignment, budget: Budget) -> Plan:
        workload, picked = self.workload, self._picked(assignment)
        memory, work = self.memory(assignment), self._chosen_step_costs(assignment)
        passes = []
        for each, (_, _, segments), times in zip(self.passes, self._segments, work.segments, strict=True):
            moved = [sum(e.moved_bytes for b, mode, e in s.extras if assignment.modes[b] == mode) for s in segments]
            parts = zip(each.stages, times, moved, strict=True)
            timed = tuple(
                replace(s, seconds=t.compute, moved_bytes=n, launch_seconds=t.launch, stall_seconds=t.stall)
                for s, t, n in parts
            )
            passes.append(replace(each, stages=timed))
        weight_pool, grad_pool, staging = map(max, zip(*(option.pool_bytes for option in picked), strict=True))
        is_disk_measured = workload.cluster.hardware.disk_duplex_bandwidth > 0
        return Plan(
            nproc=workload.cluster.nproc,
            ranks_per_host=workload.cluster.ranks_per_host,
            precision=workload.precision,
            accumulation=workload.accumulation,
            optimizer=workload.optimizer.spec,
            hardware=workload.cluster.hardware,
            input_shapes=workload.trace.input_shapes,
            chunks=tuple(option.chunk for option in picked),
            passes=tuple(passes),
            blocks=tuple(
                Block(b, assignment.modes[b], self.offloaded_bytes(b, assignment.modes[b])) for b in self.modes
            ),
            weight_cache_bytes=weight_pool,
            grad_cache_bytes=grad_pool,
            staging_bytes=staging,
            tile_numel=workload.tile_numel,
            buffer_bytes=workload.trace.buffer_bytes,
            cast_buffers=tuple(sorted(workload.trace.cast_buffers)),
            predicted=Prediction(
                device_bytes=memory.device_bytes,
                host_bytes=memory.host_bytes,
                step_seconds=self.seconds(assignment),
                bound_seconds=workload.bound_seconds(budget),
                reserve_bytes=memory.reserve_bytes,
                activation_bytes=tuple(workload.activations.curve(assignment.modes)),
                launch_seconds=sum(times.launch for row in work.segments for times in row),
                disk_bytes=memory.disk_bytes,
            ),
            notes=(*workload.trace.notes, *([_ASSUMED_DISK] if memory.disk_bytes and not is_disk_measured else [])),
            device_budget_bytes=budget.device_bytes,
            host_budget_bytes=budget.host_bytes,
            disk_budget_bytes=budget.disk_bytes,
            traced_with=workload.trace.libraries,
            compile=workload.trace.compile,
            compiled_blocks=workload.trace.compiled_blocks,
            plain_weight_blocks=workload.trace.plain_weight_blocks,
            tiled=workload.trace.tiled,
            peak_tensors=peak_tensors(workload.trace, workload.activations, assignment.modes, workload.group_size),
            batch_tokens=batch_tokens(workload.trace),
            uncast_inputs=tuple(sorted(workload.trace.input_casts.uncast)),
            widens_losses=workload.trace.input_casts.widens_losses,
            group_size=workload.group_size,
            turn_blocks=workload.turn_blocks,
        )
