"""What one rank holds of one chunk, and where each parameter lies in it."""

from dataclasses import dataclass

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.plan.placement import Tier, scale_tier
from elixir_planner.plan.schema import Chunk
from elixir_planner.plan.storage import BLOCK_NUMEL, SCALE_DTYPE
from elixir_planner.utils.dtypes import dtype_named, master_dtype
from elixir_planner.utils.units import round_up

from .allocator import Allocator
from .blockwise import ZERO_CODES
from .streams import Event, wait_on_host


def changed_in_kind(name: str) -> ElixirError:
    return ElixirError(
        f"the shape, dtype and device of {name} are fixed by the plan. "
        "Call unwrap() first, or change the model before search()"
    )


class FlatParam:
    """One rank's tensors for one chunk, which is a run of parameters that lie in one flat buffer.

    The rank owns the elements `owned` of the chunk: all of them at ZeRO stage 0, and otherwise its shard.

    - `weights` has the owned elements, and is what an update writes. `remainder` has the rest of their master
      weights, if they have 16 bits. See `master_weights`.
    - `device_weights` has the owned elements on the device, if the plan keeps them there. It is the same tensor as
      `weights`, unless the CPU does the update.
    - `grad` has the owned elements of the averaged gradient, and `state` those of the optimizer's tensors. If
      `is_8bit`, those are codes, and `scales` has their scales. See `blockwise`.
    - `full` and `full_grad` are the unsharded weights and gradient, if they stay on the device. They are None if
      they only pass through the buffer pools.

    On the disk, `weights`, `remainder` and `state` are `DiskTensor`s.

    A chunk is persistent if `full` is always up to date. Its parameters are then ordinary tensors that view it, and
    cost nothing extra to use. Those of all other chunks are lazy tensors.
    """

    def __init__(self, index: int, chunk: Chunk, rank: int, nproc: int, memory: Allocator) -> None:
        self.index, self.chunk, self.placement = index, chunk, chunk.placement
        self.name = chunk.members[0].name  # For messages and profiles.
        self.dtype, self._memory = dtype_named(chunk.dtype), memory
        self.grad_dtype = chunk.storage.grad_dtype_for(self.dtype)
        self.is_persistent = chunk.placement.is_plain(nproc, chunk.trainable)
        self.is_sharded = nproc > 1 and chunk.placement.zero > 0
        self.owned_numel = chunk.numel // nproc if self.is_sharded else chunk.numel
        self.owned = self.owned_by(rank)
        self.slots: list[ParamSlot] = []
        p, dtype = chunk.placement, self.dtype

        self.full = None if p.caches_weights(nproc) else memory.zeros("device", chunk.numel, dtype)
        self.device_weights = self._owned_part(self.full, "device", dtype) if p.weights == "device" else None
        if self.device_weights is None or (p.update == "host" and chunk.trainable):
            self.weights = self._owned_part(None, "disk" if p.weights == "disk" else "host", dtype)
        else:
            self.weights = self.device_weights

        self.full_grad: torch.Tensor | None = None
        self.remainder: torch.Tensor | None = None
        self.grad = memory.zeros("device", 0, self.grad_dtype)
        # Views for each slot, made once: a step of a small model has no time to spare on the host.
        self.grad_pieces: dict[ParamSlot, torch.Tensor] = {}  # Of `grad`.
        self.grad_targets: dict[ParamSlot, torch.Tensor] = {}  # Of `full_grad`.
        if chunk.trainable and (remainder_dtype := master_dtype(dtype)) is not None:
            self.remainder = memory.zeros(p.state, self.owned_numel, remainder_dtype, pin=p.update == "device")
        self.state: list[torch.Tensor] = []  # Room for optimizer state. `ShardedState` knows what lies in it.
        self.scales: list[torch.Tensor] = []
        self.is_8bit = chunk.storage.state_codec == "8bit"

        self.updated: list[Event] = []  # The last write of the weights and state.
        self.deferred: Event = None  # The write of moments that an update left for later. It also reads `grad`.
        self.fetched: Event = None  # The last read of them by a stream.
        self.reduced: Event = None  # The last write of `grad`.
        self.stale = False  # `weights` is newer than the copies on the device. Alike on every rank.

    def owned_by(self, rank: int) -> slice:
        start = rank * self.owned_numel if self.is_sharded else 0
        return slice(start, start + self.owned_numel)

    def _owned_part(self, full: torch.Tensor | None, tier: Tier, dtype: torch.dtype) -> torch.Tensor:
        return self._memory.zeros(tier, self.owned_numel, dtype) if full is None else full[self.owned]

    def allocate_gradient(self, nproc: int) -> None:
        if self.chunk.trainable:
            if not self.placement.caches_grads(nproc):
                self.full_grad = self._memory.zeros("device", self.chunk.numel, self.grad_dtype)
                self.grad_targets = {slot: slot.within(self.full_grad) for slot in self.slots}
            self.grad = self._owned_part(self.full_grad, self.placement.grads, self.grad_dtype)
            self.grad_pieces = {slot: self.grad[slot.piece] for slot in self.slots}

    def grow_state(self, count: int) -> None:
        p, dtype = self.placement, self.chunk.storage.slot_dtype_for(self.dtype)
        pin = p.update == "device"
        for number in range(len(self.state), count):
            self.state.append(self._memory.zeros(p.state, self.owned_numel, dtype, pin))
            if self.is_8bit:
                self.state[number].fill_(ZERO_CODES[number])  # Padding must stay zero once its block has a scale.
                self.scales.append(self._memory.zeros(scale_tier(p), self.owned_numel // BLOCK_NUMEL, SCALE_DTYPE, pin))

    def free_training_state(self) -> None:
        """Give up the gradient and the optimizer's state."""
        self.state.clear()
        self.scales.clear()
        self.grad, self.full_grad = self.grad.new_empty(0), None
        self.grad_pieces, self.grad_targets = {}, {}

    def free_weights(self) -> None:
        """Give up the owned copy of the weights. Nothing may read the chunk afterwards."""
        self.weights, self.remainder = self.weights.new_empty(0), None

    def close(self) -> None:
        self.free_training_state()
        self.free_weights()
        self.full = self.device_weights = self.deferred = self.fetched = self.reduced = None
        self.updated = []

    def wait(self) -> None:
        """Wait until no stream touches this chunk's shards."""
        wait_on_host([*self.updated, self.deferred, self.fetched, self.reduced])


@dataclass(eq=False)
class ParamSlot:
    """Where one parameter lies in its chunk. Its elements are in memory order, so a channels-last weight stays so.

    `span` is all of the parameter, counted from the start of the chunk. The elements that this rank owns are `piece`
    when counted from the start of its shard, and `part` when counted from the start of the parameter.
    """

    index: int
    name: str
    flat_param: FlatParam
    offset: int
    meta: torch.Tensor  # Shape, strides and dtype.
    parameter: torch.Tensor
    is_bound: bool = False
    has_grad: bool = False
    state_owner: object = None  # A token of the optimizer whose state lies in this piece of `flat_param.state`.
    # The places in `piece` whose remainder `master_weights.split` had to clamp. They are kept until the first update,
    # so that weights that are loaded and saved again have the same bits.
    clamped: torch.Tensor | None = None

    def __post_init__(self) -> None:
        self.span = slice(self.offset, self.offset + self.meta.numel())
        self.piece, self.part = self.overlap(self.flat_param.owned)
        self.padded_stop = round_up(self.piece.stop, self.flat_param.chunk.storage.align_numel)
        self._address: int | None = None  # Where a persistent parameter's data should be. Every step checks that.
        if self.flat_param.is_persistent and (full := self.flat_param.full) is not None and self.meta.numel():
            self._address = full.data_ptr() + self.offset * full.itemsize

    def overlap(self, owned: slice) -> tuple[slice, slice]:
        """The elements that lie in `owned`: counted from its start, and from the parameter's."""
        start = max(self.span.start, owned.start)
        length = max(min(self.span.stop, owned.stop) - start, 0)
        if length == 0:
            return slice(0, 0), slice(0, 0)
        here, there = start - owned.start, start - self.offset
        return slice(here, here + length), slice(there, there + length)

    def within(self, full: torch.Tensor) -> torch.Tensor:
        """This parameter as a view of a full chunk."""
        return full.as_strided(self.meta.shape, self.meta.stride(), full.storage_offset() + self.offset)

    def alias(self) -> torch.Tensor:
        """Unlike a view, this has a version counter of its own, so writes to its neighbours do not upset autograd."""
        assert self.flat_param.full is not None
        return self.within(self.flat_param.full).data

    def is_repointed(self) -> bool:
        """Whether this is a persistent parameter that was pointed at other memory, as by `p.data = x` or cuDNN's
        RNNs.
        """
        flat_param, parameter = self.flat_param, self.parameter
        if self._address is None or not self.is_bound or flat_param.full is None:
            return False
        if parameter.data_ptr() == self._address:
            return False
        planned = self.meta.shape, flat_param.dtype, flat_param.full.device
        if (parameter.shape, parameter.dtype, parameter.device) != planned:
            raise changed_in_kind(self.name)
        return True

    def write_back(self) -> None:
        """Copy a repointed parameter's values into the chunk, and point it there again.

        This is done as late as possible, since it overwrites what `backup = p.data` still shows.
        """
        if self.is_repointed():
            home, values = self.alias(), self.parameter.data
            if self.flat_param.remainder is not None:
                self.flat_param.remainder[self.piece].masked_fill_(self.flattened(home != values)[self.part], 0)
            self.parameter.data = home.copy_(values)

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        """The parameter's elements, given in memory order, in its shape. `flattened` is the reverse."""
        return flat.as_strided(self.meta.shape, self.meta.stride())

    def flattened(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.stride() != self.meta.stride():
            tensor = torch.empty_like(self.meta, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        return tensor.as_strided((tensor.numel(),), (1,))
