"""Where a chunk's tensors live, and the bytes that follow from that. The runtime allocates from these."""

from dataclasses import dataclass
from typing import Literal

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils.dtypes import state_element_bytes

Tier = Literal["device", "host"]
ALIGN_NUMEL = 64  # Every parameter and shard starts on a multiple of this, as vectorised kernels want.
ALIGN_BYTES = 512
MIN_OFFLOAD_BYTES = 8 * ALIGN_BYTES
STAGING_STREAMS = 3  # One tile uploads while one is updated and one downloads.
SCRATCH_BYTES_PER_ELEMENT = 24  # An fp32 master and gradient, and an optimizer's temporaries.
SCRATCH_TILE_NUMEL = 2**20


@dataclass(frozen=True)
class Placement:
    """`zero` says what is sharded: 1 the optimizer state, 2 the gradients too, 3 the weights too.

    The tiers say where each of this rank's parts waits, and `update` which processor applies the optimizer.
    Weights stay gathered on the device below level 3.
    """

    zero: int = 0
    weights: Tier = "device"
    grads: Tier = "device"
    state: Tier = "device"
    update: Tier = "device"

    def __post_init__(self) -> None:
        least = 3 if self.weights == "host" else 2 if self.grads == "host" else 1 if self.state == "host" else 0
        if not least <= self.zero <= 3:
            raise ElixirError(f"{self} needs a ZeRO level from {least} to 3: only shards can live on the host")
        if self.update == "host" and "device" in (self.grads, self.state):
            raise ElixirError(f"{self} updates on the host, so its gradients and state must be there")

    @property
    def offloads(self) -> bool:
        return "host" in (self.weights, self.grads, self.state)

    def caches_weights(self, nproc: int) -> bool:
        """Whether the whole weights exist only while they are in the weight cache."""
        return self.weights == "host" or (self.zero == 3 and nproc > 1)

    def caches_grads(self, nproc: int) -> bool:
        """Whether the whole gradient exists only while it is in the gradient cache."""
        return self.grads == "host" or (self.zero >= 2 and nproc > 1)

    def is_plain(self, nproc: int, trainable: bool) -> bool:
        """Whether the weights are always present and current, so that their uses need no watching."""
        settled = not self.offloads and (self.zero == 0 or nproc == 1)
        return not self.caches_weights(nproc) and (settled or not trainable)


@dataclass(frozen=True)
class Footprint:
    """The bytes that one rank holds for one chunk all through training."""

    device_weights: int
    device_grads: int
    device_state: int
    host_weights: int
    host_grads: int
    host_state: int
    staged_element_bytes: int  # What an update on the device must first upload, per element.

    @property
    def device_bytes(self) -> int:
        return self.device_weights + self.device_grads + self.device_state

    @property
    def host_bytes(self) -> int:
        return self.host_weights + self.host_grads + self.host_state


def footprint(
    placement: Placement, numel: int, dtype: torch.dtype, trainable: bool, nproc: int, state_slots: int
) -> Footprint:
    p, full_bytes = placement, numel * dtype.itemsize
    owned_numel = numel if p.zero == 0 else numel // nproc
    weights = full_bytes // nproc if p.zero == 3 else full_bytes
    grads = trainable * (full_bytes // nproc if p.zero >= 2 else full_bytes)
    element_bytes = state_element_bytes(dtype, state_slots) if trainable else 0  # float8 has no state dtype.
    state = owned_numel * element_bytes
    # The CPU needs its own copy of weights that otherwise stay on the device.
    mirror = trainable * (p.update == "host" and p.weights == "device") * full_bytes // nproc
    staged = dtype.itemsize * ((p.weights == "host") + (p.grads == "host"))
    staged += element_bytes * (p.state == "host")
    return Footprint(
        device_weights=weights * (p.weights == "device"),
        device_grads=grads * (p.grads == "device"),
        device_state=state * (p.state == "device"),
        host_weights=weights * (p.weights == "host") + mirror,
        host_grads=grads * (p.grads == "host"),
        host_state=state * (p.state == "host"),
        staged_element_bytes=staged * (trainable and p.update == "device"),
    )
