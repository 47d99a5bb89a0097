"""The plain, frozen data that a plan is made of. The validator, the simulator and the runtime all read it.

- A chunk is a flat buffer of parameters, its members, that are placed and moved together.
- A pass is one forward or backward run. It is a list of segments, and of the actions that move chunks between them.
- A segment is a stretch of a pass during which the same chunks are needed.
- A block is a repeated submodule, such as a transformer layer. Its mode says what happens to its activations.
- A group is some micro-batches that pass through each block together, under `train_step`.
- A buffer pool is a fixed piece of device memory in which chunks take turns. The fields call it a cache.

The names of the fields are the keys of a plan's file, so they cannot change within a format version.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, Self, cast

from elixir_planner.utils.dtypes import dtype_named

from .hardware import Hardware
from .limits import MAX_CHUNKS
from .mesh import Candidate, Grid, Mesh
from .placement import STAGING_STREAMS, Footprint, Operand, Placement, disk_buffer_bytes, footprint, operands
from .storage import Storage

FORMAT_VERSION = 2
Mode = Literal["keep", "recompute", "offload", "recompute+offload"]
Phase = Literal["forward", "backward"]
Precision = Literal["bf16", "fp16", "fp32"]
ActionKind = Literal["fetch", "open", "compute", "reduce", "release", "update"]


@dataclass(frozen=True)
class OptimizerSpec:
    """`state_slots` counts the tensors, each the size of a parameter, that the optimizer keeps at most."""

    name: str
    state_slots: int


@dataclass(frozen=True)
class Member:
    """A parameter, `offset` elements into its chunk."""

    name: str
    shape: tuple[int, ...]
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Chunk:
    """Parameters that move together in one flat buffer, which splits into `nproc` equal shards."""

    dtype: str
    trainable: bool
    numel: int
    members: tuple[Member, ...]
    placement: Placement = Placement()
    storage: Storage = Storage()

    @property
    def size_bytes(self) -> int:
        return self.numel * dtype_named(self.dtype).itemsize

    @property
    def grad_bytes(self) -> int:
        return self.numel * self.storage.grad_dtype_for(dtype_named(self.dtype)).itemsize

    def operands(self, nproc: int) -> list[Operand]:
        return operands(self.placement, self.storage, self.numel, dtype_named(self.dtype), self.trainable, nproc)

    def footprint(self, nproc: int) -> Footprint:
        return footprint(self.operands(nproc))

    def staging_bytes(self, tile_numel: int) -> int:
        """The device memory through which its tiles pass, if the device updates what waits elsewhere."""
        if not self.trainable or self.placement.update == "host":
            return 0
        tile = footprint(operands(self.placement, self.storage, tile_numel, dtype_named(self.dtype), True, 1))
        return STAGING_STREAMS * (tile.host_bytes + tile.disk_bytes)

    def disk_buffer_bytes(self, nproc: int, tile_numel: int) -> int:
        return disk_buffer_bytes(self.operands(nproc), tile_numel)


@dataclass(frozen=True)
class Segment:
    """A stretch of computation: the chunks that it reads, and those that it gives gradients to."""

    uses: tuple[int, ...]
    grads: tuple[int, ...]
    seconds: float = 0.0
    moved_bytes: int = 0  # Activations offloaded or brought back.
    launch_seconds: float = 0.0  # What the host needs to issue its operators.
    stall_seconds: float = 0.0  # The part of `seconds` in which the device waits for those activations.
    first_block: str = ""  # The segment starts when the pass comes to this block. Empty if no block marks that.


@dataclass(frozen=True)
class Action:
    """One entry of the schedule. `index` is a segment for `compute` and a chunk otherwise.

    `fetch` makes the full weights present and current, and `release` gives them up. `open` readies a buffer for
    the full gradient, and `reduce` averages it into the shards. `offset_bytes` is the place in the weight or
    gradient buffer pool. An action costs nothing where the chunk's placement leaves it nothing to do.

    `update` starts the chunk's update early. It is carried out only in the last pass of a step that does not clip.
    """

    kind: ActionKind
    index: int
    offset_bytes: int = 0


@dataclass(frozen=True)
class Pass:
    """One forward or backward pass of a step. A `loose` one uses weights outside a call of the model."""

    phase: Phase
    loose: bool
    stages: tuple[Segment, ...]  # Named as in the file. These are neither pipeline stages nor ZeRO stages.
    actions: tuple[Action, ...]


@dataclass(frozen=True)
class Block:
    """A submodule, and what happens to the activations that it saves for backward."""

    name: str
    mode: Mode
    host_bytes: int = 0


@dataclass(frozen=True)
class TiledModule:
    """An output head with its loss, or a token-wise part of a block, that runs on a slice of the tokens at a time.

    A head's slices have at most `tokens`. A part's are longer where there would be more than eight of them.

    A head that `recomputes` makes its logits again in backward. So it holds no gradient until then, which in a group
    each micro-batch would.
    """

    name: str
    kind: Literal["head", "part"]
    tokens: int
    recomputes: bool = False


@dataclass(frozen=True)
class PeakTensors:
    """`count` alike activations that exist at the peak of a step, where they come from, and their total size."""

    origin: str
    shape: tuple[int, ...]
    dtype: str  # Empty for memory that is no one tensor, such as a workspace.
    count: int
    size_bytes: int


@dataclass(frozen=True)
class Prediction:
    """Peak memory per device and per host, and the time of one update with all its micro-batches."""

    device_bytes: int
    host_bytes: int
    step_seconds: float
    bound_seconds: float  # No placement that the search considers can be faster within these budgets.
    reserve_bytes: int  # Left free beyond `device_bytes`, for the allocator's slack.
    activation_bytes: tuple[int, ...]  # Activations and workspaces over the step, one peak per interval.
    launch_seconds: float  # What the host needs to issue one micro-batch's operators.
    # The least and the most to expect, unless the rates were measured on the GPU of the machine that searched.
    step_range_seconds: tuple[float, ...] = field(default=(), compare=False)
    disk_bytes: int = 0  # Per host.
    unclipped_seconds: float = 0.0  # The step with its early updates, or 0 if it has none.


@dataclass(frozen=True)
class Baseline:
    """What a classic placement would cost. If it does not fit, these are its smallest sizes."""

    name: str
    fits: bool
    device_bytes: int
    host_bytes: int
    step_seconds: float


@dataclass(frozen=True)
class Library:
    """A package whose code was traced, and its version as major.minor."""

    name: str
    version: str


@dataclass(frozen=True)
class PlanData:
    """The fields of a `Plan`, without its checks and its methods for files and printing.

    With a `mesh`, the chunks, passes and blocks are in `local_plans`, and `predicted` is for the fullest rank.
    """

    nproc: int
    ranks_per_host: int
    precision: Precision | None
    accumulation: int
    optimizer: OptimizerSpec
    hardware: Hardware
    input_shapes: tuple[tuple[int, ...], ...]
    chunks: tuple[Chunk, ...] = field(metadata={"most": MAX_CHUNKS})
    passes: tuple[Pass, ...]
    blocks: tuple[Block, ...]
    weight_cache_bytes: int  # The buffer pool for weights.
    grad_cache_bytes: int  # The buffer pool for gradients.
    staging_bytes: int  # Device memory through which offloaded state passes, for an update on the device.
    tile_numel: int  # How many elements of a chunk pass through it at a time.
    buffer_bytes: int  # The model's own buffers, such as BatchNorm's statistics.
    cast_buffers: tuple[str, ...]  # Buffers that `precision` must cast too, because kernels mix them with weights.
    predicted: Prediction
    notes: tuple[str, ...] = ()
    mesh: Mesh | None = None
    local_plans: tuple["PlanData", ...] = ()  # For each pipeline stage, the plan of one rank's part of the model.
    # Default budgets follow the memory that is free at the moment, which must not make equal plans differ.
    device_budget_bytes: int = field(default=0, compare=False)
    host_budget_bytes: int = field(default=0, compare=False)
    baselines: tuple[Baseline, ...] = field(default=(), compare=False)
    candidates: tuple[Candidate, ...] = field(default=(), compare=False)
    traced_with: tuple[Library, ...] = field(default=(), compare=False)
    uncast_inputs: tuple[str, ...] = ()  # Float inputs that `precision` leaves alone, such as targets.
    widens_losses: bool = False  # Whether a loss function meets one of those and a 16-bit prediction.
    disk_budget_bytes: int = field(default=0, compare=False)
    compile: bool = False  # The argument of `search`.
    compiled_blocks: tuple[str, ...] = ()  # Those that are priced as compiled. The runtime sees to it that they are.
    plain_weight_blocks: tuple[str, ...] = ()  # Those that get ordinary tensors in the place of lazy weights.
    tiled: tuple[TiledModule, ...] = ()
    peak_tensors: tuple[PeakTensors, ...] = field(default=(), compare=False)  # The largest first.
    batch_tokens: int = field(default=0, compare=False)  # Of the traced batch, or 0 if it has none.
    train_step: bool = False  # The argument of `search`.
    group_size: int = 1  # The most micro-batches in a group.
    turn_blocks: tuple[str, ...] = ()  # Where the micro-batches of a group take turns, in the order of their calls.

    @property
    def grid(self) -> Grid:
        return self.mesh.grid if self.mesh else Grid(data=self.nproc)

    @property
    def disk_buffer_bytes(self) -> int:
        """The host memory of one rank through which all that is on its disk passes."""
        return max((chunk.disk_buffer_bytes(self.nproc, self.tile_numel) for chunk in self.chunks), default=0)

    @property
    def update_room_bytes(self) -> int:
        """What the activations leave free on the device between two steps."""
        return max(max(self.predicted.activation_bytes, default=0) - self.hardware.library_bytes, 0)

    @property
    def microbatches(self) -> int:
        return self.mesh.microbatches if self.mesh else 1

    @property
    def rank_plans(self) -> tuple[Self, ...]:
        """The plan that the ranks of each pipeline stage run."""
        return cast(tuple[Self, ...], self.local_plans) or (self,)
