"""The cost model of a chunk: how many seconds each of its transfers and its update take under a placement.

The costs are split by the resource that they occupy, so that the simulator can overlap them. The host's own work is
counted in launches: one launch is the time that it needs to issue one plain kernel.
"""

from dataclasses import dataclass
from typing import NamedTuple

from elixir_planner.plan.hardware import Hardware
from elixir_planner.plan.schema import Chunk, Phase
from elixir_planner.plan.storage import WholeStep
from elixir_planner.utils.dtypes import dtype_named, state_dtype

# AdamW on a bf16 weight reads and writes its master and two moments, and reads its gradient.
# A profile's update rates are for that; other dtypes and optimizers scale by their bytes.
UPDATE_BYTES = 26
# For a profile without a disk: about what a consumer NVMe drive keeps up once its write cache is full.
ASSUMED_DISK_READ_BANDWIDTH, ASSUMED_DISK_DUPLEX_BANDWIDTH = 3e9, 1e9
# The runtime's own work on the host, in operator launches.
_WATCH_LAUNCHES = 8.0  # Intercepting one weight's uses in a pass.
_EVENT_LAUNCHES = 4.0  # On a GPU, recording an event after them.
_DEPOSIT_LAUNCHES = 2.5  # Taking one weight's gradient from autograd.
_STEP_LAUNCHES = 0.5  # One weight's bookkeeping in `step()` and `zero_grad()`.
_TRANSFER_LAUNCHES = 10.0  # Queueing one chunk's fetch, or its reduction.
_UPDATE_LAUNCHES = 12.0  # One chunk's norm and update.
_TILE_LAUNCHES = 20.0  # Streaming one tile of a chunk's state through the device.
_PAGING_LAUNCHES = 6.0  # One operator of a step on whole parameters.
_GATHER_LAUNCHES = 25.0  # Gathering one whole tensor for such a step, and putting it back.
_CONVERSION_TRAFFIC = 80  # The bytes of device memory that an element's master takes to join and to split.


class Costs(NamedTuple):
    """Seconds. `shared` is the path to the host, which uploads, downloads and the CPU's update all compete for."""

    update_compute: float = 0.0
    update_cpu: float = 0.0
    update_shared: float = 0.0
    deferred_cpu: float = 0.0  # The update's second sweep, for the moments.
    deferred_shared: float = 0.0
    refresh_upload: float = 0.0  # The first fetch after an update.
    refresh_network: float = 0.0
    fetch_upload: float = 0.0  # Any later fetch.
    fetch_network: float = 0.0
    grad_upload: float = 0.0  # Bringing back the sum so far, when accumulating.
    grad_download: float = 0.0
    reduce_network: float = 0.0
    accumulate_network: float = 0.0  # A reduction under `no_sync`.
    refresh_shared: float = 0.0
    fetch_shared: float = 0.0
    grad_shared: float = 0.0
    update_launch: float = 0.0
    use_launch: float = 0.0  # In each pass that reads the chunk.
    grad_launch: float = 0.0


@dataclass(frozen=True)
class Cluster:
    """The data-parallel ranks, with their hardware."""

    hardware: Hardware
    nproc: int
    ranks_per_host: int

    def collective_seconds(self, size_bytes: int) -> float:
        """A ring all-gather or reduce-scatter, paced by its slowest link."""
        if self.nproc == 1:
            return 0.0
        hardware = self.hardware
        bandwidth = hardware.link_bandwidth
        if self.nproc > self.ranks_per_host:
            bandwidth = min(bandwidth, hardware.network_bandwidth)
        return hardware.collective_seconds + size_bytes * (self.nproc - 1) / self.nproc / bandwidth

    def shared_seconds(self, moved_bytes: float, cpu_bytes: float = 0.0) -> float:
        """Each rank has a link of its own, but all on a host share its memory."""
        memory = (moved_bytes + cpu_bytes) * self.ranks_per_host / self.hardware.host_bandwidth
        return max(moved_bytes / (2 * self.hardware.duplex_bandwidth), memory)

    def copy_seconds(self, moved_bytes: float, phase: Phase) -> float:
        """Offloaded activations go to the host in forward, and return in backward."""
        hardware = self.hardware
        return moved_bytes / (hardware.download_bandwidth if phase == "forward" else hardware.upload_bandwidth)

    def _whole_step_seconds(self, chunk: Chunk, step: WholeStep) -> float:
        """Nothing overlaps such a step, and its parts do not overlap each other."""
        hardware, tensors = self.hardware, 2 + chunk.storage.state_slots
        compute = step.half_flops / hardware.half_flops + step.float_flops / hardware.float_flops
        compute += (step.traffic + _CONVERSION_TRAFFIC) / hardware.memory_bandwidth
        launches = len(chunk.members) * (_PAGING_LAUNCHES * step.operators + _GATHER_LAUNCHES * tensors)
        seconds = chunk.numel * compute + launches * hardware.launch_seconds
        if chunk.placement.zero > 0:  # Each tensor is gathered by an all-reduce.
            itemsize = state_dtype(dtype_named(chunk.dtype)).itemsize
            seconds += sum(2 * tensors * self.collective_seconds(member.numel * itemsize) for member in chunk.members)
        return seconds

    def _in_two_sweeps(self, whole: Costs, touched_bytes: int, moment_bytes: int, grad_bytes: int) -> Costs:
        """The first writes no moments. The second reads the gradient and the moments again, and writes those.

        Each keeps the host's memory as busy as a whole update does, for as long as it lasts.
        """
        first_speed = self.hardware.host_weights_speed or touched_bytes / (touched_bytes - moment_bytes)
        second_speed = self.hardware.host_moments_speed or touched_bytes / (grad_bytes + 2 * moment_bytes)
        second_bytes = int(touched_bytes / second_speed)  # As far as other traffic can tell.
        return whole._replace(
            update_cpu=whole.update_cpu / first_speed,
            update_shared=whole.update_shared / first_speed,
            # New gradients arrive meanwhile, and slow the second sweep down.
            deferred_cpu=max(whole.update_cpu / second_speed, self.shared_seconds(grad_bytes, second_bytes)),
            deferred_shared=self.shared_seconds(0, second_bytes),
        )

    def costs(self, chunk: Chunk, tile_numel: int) -> Costs:
        hardware, p, nproc = self.hardware, chunk.placement, self.nproc
        dtype, shard_bytes = dtype_named(chunk.dtype), chunk.size_bytes // nproc
        collective = self.collective_seconds(chunk.size_bytes)
        fetched = shard_bytes if p.weights != "device" else 0
        on_disk = chunk.footprint(nproc)
        read_seconds = (
            on_disk["disk", "weights"]
            * self.ranks_per_host
            / (hardware.disk_read_bandwidth or ASSUMED_DISK_READ_BANDWIDTH)
        )
        fetch_upload = max(fetched / hardware.upload_bandwidth, read_seconds)
        fetch_network = collective if p.zero == 3 else 0.0
        members = len(chunk.members)
        watch_launches = _WATCH_LAUNCHES + (_EVENT_LAUNCHES if hardware.kind == "cuda" else 0.0)
        use_launches = 0.0 if p.is_plain(nproc, chunk.trainable) else _TRANSFER_LAUNCHES + watch_launches * members
        costs = Costs(
            refresh_upload=fetch_upload,
            refresh_network=fetch_network,
            refresh_shared=self.shared_seconds(fetched),
            fetch_upload=fetch_upload,
            fetch_network=fetch_network,
            fetch_shared=self.shared_seconds(fetched),
            use_launch=use_launches * hardware.launch_seconds,
        )
        if not chunk.trainable:
            return costs
        owned_numel = chunk.numel if p.zero == 0 else chunk.numel // nproc
        state_bytes = chunk.storage.state_bytes(owned_numel, dtype)
        grad_bytes = owned_numel * chunk.storage.grad_dtype_for(dtype).itemsize
        touched = 2 * state_bytes + 2 * owned_numel * dtype.itemsize + grad_bytes
        work = touched / UPDATE_BYTES
        cpu_work = owned_numel / (hardware.host_8bit_speed or 1) if chunk.storage.state_codec == "8bit" else work
        # The disk's tiles queue up with the CPU's work, and overlap it.
        disk_seconds = (
            on_disk["disk", "state"]
            * self.ranks_per_host
            / (hardware.disk_duplex_bandwidth or ASSUMED_DISK_DUPLEX_BANDWIDTH)
        )
        returned = fetched + (state_bytes if p.state != "device" else 0)
        parked = grad_bytes if p.grads == "host" else 0
        reduction = self.collective_seconds(chunk.grad_bytes)
        norm_seconds = 4 * hardware.kernel_seconds + grad_bytes / hardware.memory_bandwidth
        if whole := chunk.storage.whole_step:
            copies = (
                disk_seconds + (returned + parked) / hardware.upload_bandwidth + returned / hardware.download_bandwidth
            )
            costs = costs._replace(update_compute=norm_seconds + copies + self._whole_step_seconds(chunk, whole))
        elif p.update == "host":
            costs = costs._replace(
                update_compute=norm_seconds,
                update_cpu=max(cpu_work * self.ranks_per_host / hardware.host_update_rate, disk_seconds),
                update_shared=self.shared_seconds(0, touched),
                refresh_upload=shard_bytes / hardware.upload_bandwidth,
                refresh_shared=shard_bytes * self.ranks_per_host / hardware.host_bandwidth,
            )
            if p.defers_moments:
                moment_bytes = chunk.storage.state_slots * owned_numel * state_dtype(dtype).itemsize
                costs = self._in_two_sweeps(costs, touched, moment_bytes, grad_bytes)
        else:
            costs = costs._replace(
                update_cpu=disk_seconds,
                update_compute=norm_seconds + work / hardware.device_update_rate,
                update_shared=max(
                    self.shared_seconds(2 * returned + parked),
                    (returned + parked) / hardware.upload_bandwidth,
                ),
            )
        tiles = -(-owned_numel // tile_numel) if p.offloads and p.update == "device" and not whole else 0
        update_launches = _UPDATE_LAUNCHES + _STEP_LAUNCHES * members + _TILE_LAUNCHES * tiles
        grad_launches = _DEPOSIT_LAUNCHES * members
        if p.grads == "host" or nproc > 1:
            grad_launches += _TRANSFER_LAUNCHES
        return costs._replace(
            update_launch=update_launches * hardware.launch_seconds,
            grad_launch=grad_launches * hardware.launch_seconds,
            refresh_network=collective if p.zero > 0 else 0.0,
            grad_upload=parked / hardware.upload_bandwidth,
            grad_download=parked / hardware.download_bandwidth,
            grad_shared=self.shared_seconds(parked),
            reduce_network=reduction * (2 if p.zero == 0 else 1),
            accumulate_network=reduction if p.zero >= 2 else 0.0,
        )
