"""Replays a schedule to find the time of a step.

A resource is something that does one thing at a time, side by side with the others: the device's compute, the host
thread that launches kernels, uploads, downloads, the network, the CPU's update, and the path to host memory that
several of these share. Work starts when its resource is free and its inputs are ready.

The replay uses only sums and maxima, which it leaves to a `Clock`. Run on numbers it is the simulator. Run on linear
expressions, with a new variable for each maximum, it writes the ILP's constraints. So the ILP minimises the very time
that is predicted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from elixir_planner.plan import Plan
from elixir_planner.plan.schema import Action, Pass, Phase, Segment

from .chunk_cost import Cluster, Costs

Time = Any  # A float or a linear expression.
_RESOURCES = ("compute", "launch", "upload", "download", "network", "cpu", "shared")
# The fraction of the host's work that comes in pauses, such as garbage collections, long enough to starve the device.
_PAUSE_FRACTION = 0.08
# Even where the replay hides the CPU's update behind kernels, measured steps lose about this fraction of its time.
_EXPOSED_UPDATE_FRACTION = 0.1
# Beside the CPU's update, which takes the caches and the memory, a launch takes 1.7 times as long. So the host thread
# loses this fraction of the update's time, if it has work for all of that time.
_CONTENTION_FRACTION = 1 - 1 / 1.7


class Clock(Protocol):
    def latest(self, *times: Time) -> Time: ...

    def spend(self, resource: str, action: Action | None, start: Time, seconds: Time) -> Time: ...


@dataclass(frozen=True)
class Span:
    """`action` is None for the optimizer's update."""

    resource: str
    action: Action | None
    start: float
    stop: float


class Stopwatch:
    """The clock for numbers. It also keeps what ran when."""

    def __init__(self, keep: bool = False) -> None:
        self.keep = keep
        self.spans: list[Span] = []

    def latest(self, *times: float) -> float:
        return max(times)

    def spend(self, resource: str, action: Action | None, start: float, seconds: float) -> float:
        if self.keep and seconds:
            self.spans.append(Span(resource, action, start, start + seconds))
        return start + seconds


class SegmentTimes(NamedTuple):
    """What one micro-batch's segment asks of the device, of the shared path, and of the thread that issues it.

    `copy` is the download of its offloaded activations in forward, or their upload in backward. `stall` is the part of
    `compute` in which the device only waits for that.
    """

    compute: Time
    shared: Time
    launch: Time
    copy: Time
    stall: Time


@dataclass(frozen=True)
class StepCosts:
    """All that the replay needs. `costs` has an entry for each chunk, and `segments` a row for each pass."""

    passes: Sequence[Pass]
    grad_bytes: Sequence[int]
    costs: Sequence[Costs]
    segments: Sequence[Sequence[SegmentTimes]]
    accumulation: int
    shares_cores: bool = False  # Without a GPU, all the resources are made of the same cores.
    group_size: int = 1
    updates_early: bool = False  # Whether the schedule's `update` actions are carried out.

    @property
    def groups(self) -> int:
        return -(-self.accumulation // self.group_size)

    def scaled(self, factor: float) -> "StepCosts":
        """The same work in another unit of time."""
        return replace(
            self,
            costs=[Costs(*(seconds * factor for seconds in costs)) for costs in self.costs],
            segments=[
                [SegmentTimes(*(seconds * factor for seconds in times)) for times in row] for row in self.segments
            ],
        )

    def with_shorter_stalls(self, phase: Phase, factor: float) -> "StepCosts":
        def shortened(times: SegmentTimes) -> SegmentTimes:
            return times._replace(compute=times.compute - (1 - factor) * times.stall, stall=factor * times.stall)

        rows = zip(self.passes, self.segments, strict=True)
        return replace(self, segments=[list(map(shortened, row)) if each.phase == phase else row for each, row in rows])

    def with_slower_host(self, factor: float) -> "StepCosts":
        """The same work where launches and the CPU's update take `factor` times as long."""

        def slowed(costs: Costs) -> Costs:
            names = ["update_launch", "use_launch", "grad_launch"]
            names += ["update_cpu", "update_shared", "deferred_cpu", "deferred_shared"] if costs.update_cpu else []
            return costs._replace(**{name: factor * getattr(costs, name) for name in names})

        segments = [[times._replace(launch=factor * times.launch) for times in row] for row in self.segments]
        return replace(self, costs=list(map(slowed, self.costs)), segments=segments)


class GroupKind(NamedTuple):
    """`count` groups of a step that take the same time. In the plain order, each micro-batch is a group."""

    is_first: bool
    is_last: bool  # It matters only with early updates.
    count: int  # type: ignore[assignment]


def group_kinds(work: StepCosts) -> list[GroupKind]:
    if work.groups == 1:
        return [GroupKind(True, work.updates_early, 1)]
    last = [GroupKind(False, True, 1)] if work.updates_early else []
    between = work.groups - 1 - len(last)
    return [GroupKind(True, False, 1), *([GroupKind(False, False, between)] if between else []), *last]


def group_seconds(work: StepCosts, clock: Clock, kind: GroupKind) -> Time:
    return _Group(work, clock, kind).run()


def step_seconds(work: StepCosts, clock: Clock) -> Time:
    """From the start of one update to the start of the next."""
    return sum(kind.count * group_seconds(work, clock, kind) for kind in group_kinds(work))


def _is_free(seconds: Time) -> bool:
    return isinstance(seconds, int | float) and seconds == 0


class _Group:
    """The first group of a step overlaps the update; the others add to gradients that already exist.

    A group computes each segment once for each of its micro-batches, and moves each chunk once.
    """

    def __init__(self, work: StepCosts, clock: Clock, kind: GroupKind) -> None:
        self.work, self.clock, self.first, self.last = work, clock, kind.is_first, kind.is_last
        self.size = work.accumulation / work.groups
        self.resources: dict[str, Time] = dict.fromkeys(_RESOURCES, 0.0)
        self.stale = set(range(len(work.costs))) if self.first else set()
        self.unwritten = set(self.stale)  # Those whose moments, if they are deferred, are still to come.
        updates = (action.index for action in work.passes[-1].actions if action.kind == "update")
        self.early = set(updates) if work.updates_early else set()
        self.reduced: dict[int, Time] = {}
        self.early_done: Time = 0.0
        self.early_shared: Time = 0.0
        self.started: Time = 0.0  # When the latest segment did.
        self.arriving: dict[tuple[str, int], Time] = {}
        self.updating: dict[int, Time] = {}  # When the CPU is done with each chunk that is yet to be used.
        self.opened: dict[int, int] = {}
        self.draining: list[tuple[int, int, Time]] = []  # Ranges of the gradient buffer pool, and when each is free.
        self.taken: Time = 0.0  # From the computation, by other work on its cores.
        self.contended: Time = 0.0  # When this pass's launches would end if they never paused, beside the update.

    def _queue(self, resource: str, action: Action | None, ready: Time, seconds: Time) -> Time:
        if _is_free(seconds):
            return ready
        if self.work.shares_cores and resource not in ("compute", "shared"):
            self.taken = self.taken + seconds
        elif resource == "cpu":
            self.resources["compute"] = self.resources["compute"] + _EXPOSED_UPDATE_FRACTION * seconds
        if resource in ("launch", "cpu"):
            self.contended = self.contended + (seconds if resource == "launch" else _CONTENTION_FRACTION * seconds)
        self.resources[resource] = self.clock.spend(
            resource, action, self.clock.latest(self.resources[resource], ready), seconds
        )
        return self.resources[resource]

    def _queue_shared(self, action: Action | None, seconds: Time) -> Time:
        """Work on the shared path interleaves, so it only has to add up."""
        return self._queue("shared", action, 0.0, seconds)

    def run(self) -> Time:
        if self.first:
            self._queue("compute", None, 0.0, sum(costs.update_compute for costs in self.work.costs))
            self._queue("launch", None, 0.0, sum(costs.update_launch for costs in self.work.costs))
        for index, each in enumerate(self.work.passes):
            if index:
                self.resources["shared"] = self.clock.latest(self.resources["shared"], self.resources["compute"])
            used: set[int] = set()
            for action in each.actions:
                if action.kind == "compute":
                    segment = each.stages[action.index]
                    watching = sum(self.work.costs[chunk].use_launch for chunk in segment.uses if chunk not in used)
                    used.update(segment.uses)
                    times = self.work.segments[index][action.index]
                    self._compute(action, segment, each.phase, times._replace(launch=times.launch + watching))
                elif action.kind != "release":
                    getattr(self, f"_{action.kind}")(action, self.work.costs[action.index])
            if not self.work.shares_cores:
                self.contended = self.resources["launch"] = self.clock.latest(self.resources["launch"], self.contended)
        self._queue_shared(None, self.early_shared)
        return self.clock.latest(*self.resources.values(), self.early_done) + self.taken

    def _compute(self, action: Action, segment: Segment, phase: Phase, times: SegmentTimes) -> None:
        """The device can wait for a transfer on its own. For the CPU's update the host waits, and so loses its lead."""
        updates = [self.updating.pop(chunk) for chunk in segment.uses if chunk in self.updating]
        issued = self.clock.latest(self.resources["launch"], *updates)
        compute, shared, launch, copy, stall = times if self.size == 1 else (self.size * seconds for seconds in times)
        self.resources["launch"] = self.clock.spend("launch", action, issued, launch)
        self.contended = self.contended + launch
        needs = [("fetch", chunk) for chunk in segment.uses] + [("open", chunk) for chunk in segment.grads]
        waits = [self.arriving.pop(need) for need in needs if need in self.arriving]
        self._queue_shared(action, shared)
        paused = launch if self.work.shares_cores else _PAUSE_FRACTION * launch
        start = self.clock.latest(self.resources["compute"], issued, *waits) + paused
        self.resources["compute"] = self.clock.spend("compute", action, start + stall, compute - stall)
        # The stall is worked out block by block beforehand. Here the copies only hold up the other transfers.
        if phase == "forward":
            self._queue("download", action, start, copy)
        else:
            self._queue("upload", action, self.started, copy)
        self.started = start

    def _fetch(self, action: Action, costs: Costs) -> None:
        ready = self.resources["compute"]
        upload, network, shared = costs.fetch_upload, costs.fetch_network, costs.fetch_shared
        if action.index in self.stale:
            self.stale.remove(action.index)
            upload, network, shared = costs.refresh_upload, costs.refresh_network, costs.refresh_shared
            if action.index not in self.early:
                self.updating[action.index] = updated = self._queue("cpu", None, 0.0, costs.update_cpu)
                ready = self.clock.latest(ready, updated, self._queue_shared(None, costs.update_shared))
        ready = self.clock.latest(self._queue("upload", action, ready, upload), self._queue_shared(action, shared))
        self.arriving["fetch", action.index] = self._queue("network", action, ready, network)

    def _open(self, action: Action, costs: Costs) -> None:
        start = self.opened[action.index] = action.offset_bytes
        stop = start + self.work.grad_bytes[action.index]
        waits = [free for low, high, free in self.draining if low < stop and start < high]
        self.draining = [entry for entry in self.draining if not start <= entry[0] < entry[1] <= stop]
        ready = self.clock.latest(self.resources["compute"], *waits)
        if not self.first:
            ready = self._queue("upload", action, ready, costs.grad_upload)
            ready = self.clock.latest(ready, self._queue_shared(action, costs.grad_shared))
        self.arriving["open", action.index] = ready

    def _reduce(self, action: Action, costs: Costs) -> None:
        writable = self._write_moments(action.index, costs)
        self._queue("launch", action, writable, costs.grad_launch)
        network = costs.reduce_network if self.first else costs.accumulate_network
        done = self._queue("network", action, self.resources["compute"], network)
        done = self._queue("download", action, self.clock.latest(done, writable), costs.grad_download)
        self._queue_shared(action, costs.grad_shared)
        start = self.opened.pop(action.index)
        self.draining.append((start, start + self.work.grad_bytes[action.index], done))
        self.reduced[action.index] = done

    def _write_moments(self, chunk: int, costs: Costs) -> Time:
        """Deferred moments are made from the last gradient, so the host holds the next one back until they are."""
        if chunk not in self.unwritten or _is_free(costs.deferred_cpu):
            return 0.0
        self.unwritten.remove(chunk)
        self._queue_shared(None, costs.deferred_shared)
        return self._queue("cpu", None, 0.0, costs.deferred_cpu)

    def _update(self, action: Action, costs: Costs) -> None:
        if self.last:
            ready = self.clock.latest(self.resources["compute"], self.reduced.get(action.index, 0.0))
            self._queue("cpu", None, ready, costs.update_cpu)
            # On the shared path it holds up none of backward's transfers, and only has to add up with them.
            self.early_done = self.clock.latest(self.early_done, ready) + costs.update_shared
            self.early_shared = self.early_shared + costs.update_shared


def step_costs_of(plan: Plan, updates_early: bool = False) -> StepCosts:
    """A step with early updates defers no moments."""
    cluster, chunks = Cluster(plan.hardware, plan.nproc, plan.ranks_per_host), plan.chunks
    if updates_early:
        chunks = tuple(replace(chunk, placement=replace(chunk.placement, defers_moments=False)) for chunk in chunks)

    def times(segment: Segment, phase: Phase) -> SegmentTimes:
        shared, copy = cluster.shared_seconds(segment.moved_bytes), cluster.copy_seconds(segment.moved_bytes, phase)
        return SegmentTimes(segment.seconds, shared, segment.launch_seconds, copy, segment.stall_seconds)

    return StepCosts(
        plan.passes,
        [chunk.grad_bytes for chunk in plan.chunks],
        [cluster.costs(chunk, plan.tile_numel) for chunk in chunks],
        [[times(segment, each.phase) for segment in each.stages] for each in plan.passes],
        plan.accumulation,
        plan.hardware.kind == "cpu",
        plan.group_size,
        updates_early,
    )
