"""The cost model of a mesh.

It turns each stage's local trace into a workload for the data-parallel search, by adding the waits for collectives
and the activations of the micro-batches in flight. Then it joins the stages' plans into one, and adds the bubble,
which is the time that the pipeline needs to fill and drain.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from elixir_planner.cost.chunk_cost import ASSUMED_DISK_DUPLEX_BANDWIDTH, ASSUMED_DISK_READ_BANDWIDTH, Cluster
from elixir_planner.cost.simulator import Stopwatch, step_costs_of, step_seconds
from elixir_planner.parallel.pp import p2p_buffer
from elixir_planner.plan import Plan
from elixir_planner.plan.mesh import TENSOR_AXES, Dimension, Mesh
from elixir_planner.plan.placement import ALIGN_BYTES
from elixir_planner.solver.budget import Budget, communicator_bytes
from elixir_planner.solver.config import SearchConfig
from elixir_planner.solver.workload import TracedWorkload
from elixir_planner.tracing.blocks import find_blocks
from elixir_planner.tracing.ir import Trace
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.units import format_bytes, round_up

from .local_trace import LocalTrace


class MeshCostModel:
    """Each stage is planned as if one rank had a host to itself, with a matching fraction of its memory and speed."""

    def __init__(self, config: SearchConfig, mesh: Mesh, budget: Budget) -> None:
        self._config, self.mesh, self._budget, grid = config, mesh, budget, mesh.grid
        self._ranks_per_host = ranks = config.ranks_per_host(grid.nproc)
        capacity = budget.capacity_bytes
        if capacity is not None:
            further = max(sum(size > 1 for size in grid.sizes) - 1, 0)  # Each dimension has its own communicator.
            capacity = max(capacity - further * communicator_bytes(config.hardware), 0)
        device_bytes = budget.device_bytes if capacity is None else min(budget.device_bytes, capacity)
        self.local_budget = Budget(device_bytes, budget.host_bytes // ranks, capacity, budget.disk_bytes // ranks)

    def cluster(self, dimension: Dimension) -> Cluster:
        """The ranks along one dimension. They use the network unless every such group lies within a host."""
        hardware, grid, ranks = self._config.hardware, self.mesh.grid, self._ranks_per_host
        size, bandwidth = getattr(grid.sizes, dimension), hardware.link_bandwidth
        if grid.nproc > ranks and ranks % (size * grid.stride(dimension)):
            bandwidth = min(bandwidth, hardware.network_bandwidth)
        own = replace(
            hardware,
            link_bandwidth=bandwidth,
            network_bandwidth=bandwidth,
            host_bandwidth=max(hardware.host_bandwidth / ranks, 1),
            disk_read_bandwidth=(hardware.disk_read_bandwidth or ASSUMED_DISK_READ_BANDWIDTH) / ranks,
            disk_duplex_bandwidth=(hardware.disk_duplex_bandwidth or ASSUMED_DISK_DUPLEX_BANDWIDTH) / ranks,
            host_update_rate=max(hardware.host_update_rate / ranks, 1),
        )
        return Cluster(own, size, 1)

    def _send_seconds(self, size_bytes: int) -> float:
        hardware = self.cluster("stage").hardware
        return hardware.collective_seconds + size_bytes / hardware.link_bandwidth if size_bytes else 0.0

    def add_waits(self, local: LocalTrace, stage: int = 0) -> None:
        """The computation waits for each collective along a tensor axis, and for each message that it receives."""
        trace, axes = local.trace, [self.cluster(axis) for axis in TENSOR_AXES]
        for op in trace.ops:
            op.waiting_seconds = 0.0
        for op, axis, size_bytes in local.collectives:
            op.waiting_seconds += axes[axis].collective_seconds(size_bytes)
        received, sent = self._message_bytes(stage)
        trace.ops[0].waiting_seconds += self._send_seconds(received)
        trace.ops[_turn(trace)].waiting_seconds += self._send_seconds(sent)

    def _message_bytes(self, stage: int) -> list[int]:
        sizes = [
            round_up(b.size_bytes + p2p_buffer.ALIGN_BYTES * len(b.crossings) + 1, ALIGN_BYTES)
            for b in self.mesh.boundaries
        ]
        return [0, *sizes, 0][stage : stage + 2]

    def workload(self, local: LocalTrace, stage: int) -> TracedWorkload:
        config, mesh, trace = self._config, self.mesh, local.trace
        self.add_waits(local, stage)
        in_flight, count = mesh.in_flight(stage), mesh.microbatches
        # A block has one place on the host, which serves one micro-batch at a time.
        modes = tuple(mode for mode in config.modes if in_flight == 1 or "offload" not in mode)
        turn = _mark_turn(trace) if in_flight > 1 else 0
        workload = TracedWorkload(
            trace, self.cluster("data"), config.optimizer, config.precision, config.accumulation * count, modes
        )
        # torch keeps a buffer for each micro-batch's message from either side. Those that are sent wait for the
        # receiver: under GPipe, until the end.
        received, sent = self._message_bytes(stage)
        fixed = count * (received + sent) + (count if mesh.schedule == "gpipe" else 2) * received + sent
        if count > 1:  # The full batch stays on the device while its parts run.
            fixed += sum(tensor.nbytes for tensor in tensors_in(config.inp))
        activations = workload.activations
        waiting = (in_flight - 1) * (activations.base[turn] - config.hardware.library_bytes)
        activations.base = [peak + fixed + waiting for peak in activations.base]
        if in_flight > 1:
            for cost in (cost for costs in activations.modes.values() for cost in costs.values()):
                held = sum(change for interval, change in cost.steps.items() if interval <= turn)
                cost.steps[0] = cost.steps.get(0, 0) + (in_flight - 1) * held
        return workload

    def _tie_seconds(self, plans: Sequence[Plan]) -> float:
        """Each set of stages adds up the fp32 gradients of the weights that it shares, over all its data ranks."""
        holders, numel = defaultdict(list), Counter[tuple[int, ...]]()
        for stage, plan in enumerate(plans):
            for member in (member for chunk in plan.chunks if chunk.trainable for member in chunk.members):
                holders[member.name, member.numel].append(stage)
        for (_, count), stages in holders.items():
            if len(stages) > 1:
                numel[tuple(stages)] += count
        link, data = self.cluster("stage"), self.mesh.grid.data
        return sum(replace(link, nproc=len(s) * data).collective_seconds(8 * n) for s, n in numel.items() if n)

    def pipeline_seconds(self, plans: Sequence[Plan]) -> float:
        """The slowest stage waits only for one micro-batch of each batch to pass the others, forward and backward."""
        passes = [self._config.accumulation * _microbatch_seconds(plan) for plan in plans]
        return sum(passes) + max(plan.predicted.step_seconds - own for plan, own in zip(plans, passes, strict=True))

    def plan(self, plans: Sequence[Plan]) -> Plan:
        config, grid, ranks = self._config, self.mesh.grid, self._ranks_per_host
        seconds = [plan.predicted.step_seconds for plan in plans]
        bubble = max(self.pipeline_seconds(plans) - max(seconds), 0.0) if len(plans) > 1 else 0.0
        ties = config.accumulation * self._tie_seconds(plans)
        fullest = max(plans, key=lambda plan: plan.predicted.device_bytes)
        predicted = replace(
            fullest.predicted,
            host_bytes=ranks * max(plan.predicted.host_bytes for plan in plans),
            disk_bytes=ranks * max(plan.predicted.disk_bytes for plan in plans),
            step_seconds=max(seconds) + bubble + ties,
            bound_seconds=max(plan.predicted.bound_seconds for plan in plans),
        )
        notes = [*(note for plan in plans for note in plan.notes), *config.notes]
        if (left := self.local_budget.device_bytes) < self._budget.device_bytes:
            notes.append(f"The device budget was cut to {format_bytes(left)}, for NCCL's buffers along each dimension.")
        return replace(
            fullest,
            chunks=(),
            passes=(),
            blocks=(),
            baselines=(),
            cast_buffers=(),
            weight_cache_bytes=0,
            grad_cache_bytes=0,
            staging_bytes=0,
            buffer_bytes=0,
            nproc=grid.nproc,
            ranks_per_host=ranks,
            accumulation=config.accumulation,
            hardware=config.hardware,
            input_shapes=config.input_shapes,
            predicted=predicted,
            notes=tuple(dict.fromkeys(notes)),
            mesh=replace(self.mesh, bubble_seconds=bubble, tie_seconds=ties),
            local_plans=tuple(plans),
            host_budget_bytes=self._budget.host_bytes,
            disk_budget_bytes=self._budget.disk_bytes,
        )


def _microbatch_seconds(plan: Plan) -> float:
    """What one more adds to a step."""
    one, two = (step_seconds(replace(step_costs_of(plan), accumulation=count), Stopwatch()) for count in (1, 2))
    return float(two - one)


def _turn(trace: Trace) -> int:
    """The last operator before the backward pass. What is alive then stays so while a micro-batch waits."""
    ticks = (tick for tick, op in enumerate(trace.ops) if trace.passes[op.pass_index][0] == "backward")
    return max(next(ticks, len(trace.ops)) - 1, 0)


def _mark_turn(trace: Trace) -> int:
    """Give that operator an interval of the activation curve to itself, and return its number."""
    tick, owners = _turn(trace), find_blocks(trace)
    op = trace.ops[tick]
    if tick and trace.ops[tick - 1].pass_index == op.pass_index and not op.uses:
        op.pass_index = len(trace.passes)
        trace.passes.append(("forward", True))
    keys = ((owners[op.call], op.pass_index) for op in trace.ops[: tick + 1])
    return sum(1 for _ in itertools.groupby(keys)) - 1
