"""One way of cutting and scheduling a job, with the choices that are left: placements and block modes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from elixir_planner.cost.chunk_cost import Costs
from elixir_planner.cost.simulator import StageTimes, StepCosts, Stopwatch, step_seconds
from elixir_planner.plan import Plan
from elixir_planner.plan.placement import ALIGN_BYTES, STAGING_STREAMS, Placement
from elixir_planner.plan.schema import Block, Chunk, Mode, Prediction
from elixir_planner.utils.units import round_up

from .budget import Budget
from .chunking import cut_stages
from .scheduling import build_schedule
from .workload import TracedWorkload

Options = Callable[[Chunk], Sequence[Placement]]
BUFFERS = ("weight_cache_bytes", "grad_cache_bytes", "staging_bytes")


@dataclass(frozen=True)
class Option:
    """One placement of one chunk. `reach` is how large it needs each of the shared `BUFFERS` to be."""

    chunk: Chunk
    device_bytes: int
    host_bytes: int
    reach: tuple[int, int, int]
    costs: Costs
    is_watched: bool  # Its weights are stand-ins.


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

    @property
    def needed_bytes(self) -> int:
        return self.device_bytes + self.reserve_bytes

    def fits(self, budget: Budget) -> bool:
        return self.needed_bytes <= budget.device_bytes and self.host_bytes <= budget.host_bytes


class SearchSpace:
    def __init__(self, job: TracedWorkload, chunks: list[Chunk], depth: int, placements: Options) -> None:
        self.job, self.chunks, self.depth = job, chunks, depth
        self._stages = cut_stages(job.trace, job.segments, chunks)
        self.passes = build_schedule(self._stages, chunks, depth)
        tops = {"fetch": [0] * len(chunks), "open": [0] * len(chunks)}
        for action in (action for each in self.passes for action in each.actions if action.kind in tops):
            top = action.offset_bytes + round_up(chunks[action.index].size_bytes, ALIGN_BYTES)
            tops[action.kind][action.index] = max(tops[action.kind][action.index], top)
        self.options = [
            [self._option(replace(chunk, placement=p), tops["fetch"][i], tops["open"][i]) for p in placements(chunk)]
            for i, chunk in enumerate(chunks)
        ]
        self.modes = job.activations.modes

    def _option(self, chunk: Chunk, weight_top: int, grad_top: int) -> Option:
        cluster, placement = self.job.cluster, chunk.placement
        size = chunk.footprint(cluster.nproc, cluster.state_slots)
        reach = (
            weight_top * placement.caches_weights(cluster.nproc),
            grad_top * placement.caches_grads(cluster.nproc),
            STAGING_STREAMS * self.job.tile_numel * size.staged_element_bytes,
        )
        costs, is_plain = cluster.costs(chunk, self.job.tile_numel), placement.is_plain(cluster.nproc, chunk.trainable)
        return Option(chunk, size.device_bytes, size.host_bytes, reach, costs, not is_plain)

    def offloaded_bytes(self, block: str, mode: Mode) -> int:
        return sum(self.modes[block][mode].moved_bytes.values())

    def _picked(self, choice: Assignment) -> list[Option]:
        return [options[index] for options, index in zip(self.options, choice.options, strict=True)]

    def memory(self, choice: Assignment) -> MemoryUse:
        picked, job = self._picked(choice), self.job
        activations = max(job.activations.curve(choice.modes))
        device = sum(option.device_bytes for option in picked) + job.trace.buffer_bytes + activations
        device += sum(map(max, zip(*(option.reach for option in picked), strict=True)))
        host = sum(option.host_bytes for option in picked)
        host += sum(self.offloaded_bytes(block, mode) for block, mode in choice.modes.items())
        return MemoryUse(device, job.reserve_bytes(activations), host * job.cluster.ranks_per_host)

    def workload(
        self, costs: Sequence[Costs], share: Callable[[str, Mode], Any], replayed: Callable[[str, int], Any]
    ) -> StepCosts:
        """`share(block, mode)` is 1 or 0 for a finished choice, and a variable for the ILP.

        So is `replayed(block, chunk)`, for a block that is recomputed while the chunk is watched.
        """
        stages = []
        for _, _, segments in self._stages:
            row = []
            for segment in segments:
                seconds: Any = segment.seconds
                launch: Any = segment.launch_seconds
                launch += sum(each * replayed(*pair) for pair, each in segment.replays.items())
                shared: Any = 0.0
                for block, mode, extra in segment.extras:
                    if mode != "keep":
                        seconds += extra.seconds * share(block, mode)
                        launch += extra.launch_seconds * share(block, mode)
                    if extra.moved_bytes:
                        shared += self.job.cluster.shared_seconds(extra.moved_bytes) * share(block, mode)
                row.append(StageTimes(seconds, shared, launch))
            stages.append(row)
        sizes = [chunk.size_bytes for chunk in self.chunks]
        return StepCosts(self.passes, sizes, costs, stages, self.job.accumulation)

    def _chosen_workload(self, choice: Assignment) -> StepCosts:
        picked = self._picked(choice)
        return self.workload(
            [option.costs for option in picked],
            lambda block, mode: choice.modes[block] == mode,
            lambda block, chunk: "recompute" in choice.modes[block] and picked[chunk].is_watched,
        )

    def seconds(self, choice: Assignment) -> float:
        return float(step_seconds(self._chosen_workload(choice), Stopwatch()))

    def plan(self, choice: Assignment, budget: Budget) -> Plan:
        job, picked, memory, work = (
            self.job,
            self._picked(choice),
            self.memory(choice),
            self._chosen_workload(choice),
        )
        passes = []
        for each, (_, _, segments), times in zip(self.passes, self._stages, work.stages, strict=True):
            moved = [sum(e.moved_bytes for b, mode, e in s.extras if choice.modes[b] == mode) for s in segments]
            stages = zip(each.stages, times, moved, strict=True)
            timed = tuple(replace(s, seconds=t.compute, moved_bytes=n, launch_seconds=t.launch) for s, t, n in stages)
            passes.append(replace(each, stages=timed))
        weight_cache, grad_cache, staging = map(max, zip(*(option.reach for option in picked), strict=True))
        return Plan(
            nproc=job.cluster.nproc,
            ranks_per_host=job.cluster.ranks_per_host,
            precision=job.precision,
            accumulation=job.accumulation,
            optimizer=job.optimizer,
            hardware=job.cluster.hardware,
            input_shapes=job.trace.input_shapes,
            chunks=tuple(option.chunk for option in picked),
            passes=tuple(passes),
            blocks=tuple(Block(b, choice.modes[b], self.offloaded_bytes(b, choice.modes[b])) for b in self.modes),
            weight_cache_bytes=weight_cache,
            grad_cache_bytes=grad_cache,
            staging_bytes=staging,
            tile_numel=job.tile_numel,
            buffer_bytes=job.trace.buffer_bytes,
            cast_buffers=tuple(sorted(job.trace.cast_buffers)),
            predicted=Prediction(
                device_bytes=memory.device_bytes,
                host_bytes=memory.host_bytes,
                step_seconds=self.seconds(choice),
                bound_seconds=job.bound_seconds(budget),
                reserve_bytes=memory.reserve_bytes,
                activation_bytes=tuple(job.activations.curve(choice.modes)),
                launch_seconds=sum(times.launch for row in work.stages for times in row),
            ),
            notes=tuple(job.trace.notes),
            device_budget_bytes=budget.device_bytes,
            host_budget_bytes=budget.host_bytes,
            traced_with=job.trace.libraries,
            uncast_inputs=tuple(sorted(job.trace.input_casts.uncast)),
            widens_losses=job.trace.input_casts.widens_losses,
        )
