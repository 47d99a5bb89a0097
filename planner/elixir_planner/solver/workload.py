"""A workload is a traced step on given hardware: all that is known before the weights are cut into chunks.

Every search space of a search shares one. It also sizes the reserve, which is the device memory that a plan leaves
free for the allocator's fragmentation and for the update's temporaries.
"""

from elixir_planner.cost.activation_memory import model_activations
from elixir_planner.cost.chunk_cost import UPDATE_BYTES, Cluster
from elixir_planner.cost.group_memory import Group
from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe.describe import OptimizerNeeds
from elixir_planner.plan.placement import SCRATCH_BYTES_PER_ELEMENT, SCRATCH_TILE_NUMEL, STAGING_STREAMS
from elixir_planner.plan.schema import Mode, Precision
from elixir_planner.tracing.blocks import find_blocks
from elixir_planner.tracing.ir import Trace
from elixir_planner.utils.dtypes import state_dtype
from elixir_planner.utils.units import MIB

from .budget import Budget
from .op_ranges import op_ranges_of

_GPU_SLACK_BYTES = 128 * MIB  # Partly used pages of the allocator, on every stream.
_GPU_SLACK_FRACTION = 1 / 16  # Holes between activations.
_MAX_TILE_NUMEL = 2**23
# The ranks negotiate each pass, and the update, in blocking all-gathers on the CPU. gloo sends one round a ring.
_EXCHANGES_PER_PASS, _HOP_SECONDS = 2, 1e-4


class TracedWorkload:
    def __init__(
        self,
        trace: Trace,
        cluster: Cluster,
        optimizer: OptimizerNeeds,
        precision: Precision | None,
        accumulation: int,
        modes: tuple[Mode, ...],
        group_size: int = 1,
    ) -> None:
        self.trace, self.cluster, self.optimizer = trace, cluster, optimizer
        self.precision, self.accumulation, self.modes = precision, accumulation, modes
        self.group_size, self.groups = group_size, -(-accumulation // group_size)
        if not any(op.uses for op in trace.ops):
            raise ElixirError("the step used none of the model's weights. step_fn must call the model that it is given")
        if trace.reset_weights and cluster.nproc > 1:
            raise ElixirError(
                f"the step calls set_() on the trainable {min(trace.reset_weights)}, as registering a parametrization "
                "does. torch then drops the hooks that average its gradient, under DDP too. Register the "
                "parametrization once, before search(), or use torch.func.functional_call, or freeze that weight"
            )
        owners = find_blocks(trace)
        self.turn_blocks = tuple(filter(None, dict.fromkeys(owners))) if group_size > 1 else ()
        group = Group(group_size, optimizer.fp32_gradients) if group_size > 1 else None
        self.activations = model_activations(trace, owners, modes, group)
        trace.notes += [note for note in self.activations.notes() if note not in trace.notes]
        self.op_ranges = op_ranges_of(trace, owners, self.activations, cluster.hardware, group_size > 1)
        for first in {op_range.pass_index: op_range for op_range in reversed(self.op_ranges)}.values():
            first.launch_seconds += _EXCHANGES_PER_PASS * (cluster.nproc - 1) * _HOP_SECONDS
        self.launch_seconds = sum(op_range.launch_seconds for op_range in self.op_ranges)
        self.weight_bytes = sum(weight.size_bytes for weight in trace.weights)
        owned_numel = sum(w.size_bytes // w.dtype.itemsize for w in trace.weights if w.trainable) // cluster.nproc
        self.tile_numel = min(max(1 << (owned_numel // 256).bit_length(), 1024), _MAX_TILE_NUMEL)
        on_gpu = cluster.hardware.kind == "cuda"
        self.may_defer_moments = optimizer.can_defer_moments and on_gpu  # Without a GPU, no core idles in backward.
        lasting_bytes = cluster.hardware.library_bytes + optimizer.kept_bytes
        self.activations.base = [peak + lasting_bytes for peak in self.activations.base]
        self.activations.base[-1] += optimizer.scratch_bytes  # The update follows the last interval.
        scratch_bytes = (STAGING_STREAMS + 1) * min(self.tile_numel, SCRATCH_TILE_NUMEL) * SCRATCH_BYTES_PER_ELEMENT
        self.fixed_reserve_bytes = scratch_bytes + (_GPU_SLACK_BYTES if on_gpu else 0)
        self.reserve_fraction = _GPU_SLACK_FRACTION if on_gpu else 0.0

    def reserve_bytes(self, activation_bytes: int) -> int:
        return self.fixed_reserve_bytes + int(activation_bytes * self.reserve_fraction)

    def bound_seconds(self, budget: Budget) -> float:
        """A step time that no plan can beat, from the hardware's ceilings alone.

        All the compute must happen. All state must be read and written after the last gradient gives the norm: on
        the device, or in host memory before the next backward pass, as must all that exceeds the device budget. Only
        the writing of deferred moments can come later. Gradients and new weights must cross the network.
        """
        cluster, trace = self.cluster, self.trace
        compute = sum(op_range.seconds for op_range in self.op_ranges)
        forward = sum(s.seconds for s in self.op_ranges if trace.passes[s.pass_index][0] == "forward")
        trained = [weight for weight in trace.weights if weight.trainable]
        trained_bytes = sum(weight.size_bytes for weight in trained)
        state_bytes = trained_bytes + sum(self.optimizer.storage_of(w).state_bytes(w.numel, w.dtype) for w in trained)
        shard, hardware = state_bytes / cluster.nproc, cluster.hardware
        deferred_bytes = sum(2 * w.numel * state_dtype(w.dtype).itemsize for w in trained if self.may_defer_moments)
        whole = 2 * cluster.ranks_per_host / hardware.host_bandwidth  # Seconds for a byte.
        on_host = whole * (1 - deferred_bytes / max(2 * state_bytes, 1))
        on_device = 2 / max(hardware.memory_bandwidth, UPDATE_BYTES * hardware.device_update_rate)
        # With this much on the host, both end together.
        balanced = (shard * on_device + self.group_size * forward) / (on_host + on_device)
        spilled = max(shard - budget.device_bytes, balanced)
        serial = self.accumulation * compute + max(spilled * on_host - self.group_size * forward, 0)
        serial = max(serial, (shard - budget.device_bytes) * whole)
        return max(serial, 2 * cluster.collective_seconds(trained_bytes), self.accumulation * self.launch_seconds)
