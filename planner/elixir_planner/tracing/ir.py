"""The trace: what the search knows of a step once it has run.

A trace lists operators, module calls, storages, and the saves by which autograd keeps storages for backward. They
refer to each other, and to weights, by their positions in those lists. Time is counted in ticks: tick n is the n-th
operator. To replay a call is to run its forward again during backward, which is what recomputation does.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch

from elixir_planner.modeling.input_casts import InputCasts
from elixir_planner.modeling.weights import Weight
from elixir_planner.plan.schema import Library, Phase, TiledModule

FOREVER = 2**62
WorkKind = Literal["half", "float", "attention", "convolution", "dense", "strided", "view"]


@dataclass(slots=True)
class Op:
    """`call` is the innermost module call that ran the operator, or whose backward it belongs to."""

    name: str
    call: int
    pass_index: int
    kind: WorkKind = "view"
    flops: float = 0.0
    moved_bytes: int = 0
    workspace_bytes: int = 0
    waiting_seconds: float = 0.0  # What the device waits for beside its own work, such as a collective.
    extra_launches: float = 0.0  # The host's work around it, such as that for a split tensor.
    uses: tuple[int, ...] = ()
    grads: tuple[int, ...] = ()
    is_triton: bool = False
    float_flops: float = 0.0  # It also takes as long as this much arithmetic in fp32, if its kernel is a slow one.


@dataclass(slots=True)
class Save:
    """Autograd keeps a storage for backward."""

    storage: int
    call: int
    packed: int
    unpacked: int = FOREVER
    released: int = FOREVER


@dataclass(slots=True)
class Storage:
    """Alive from `born` until `died`, leaving aside what autograd saves. Its first tensor had `shape` and `dtype`."""

    size_bytes: int
    born: int
    died: int = FOREVER
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.uint8


@dataclass(slots=True)
class Call:
    """One call of a submodule. After the tick `replayable_until`, running it again could give another result."""

    name: str
    parent: int
    start: int
    in_backward: bool
    inputs: tuple[int, ...]  # Storages passed directly, which can be offloaded.
    reachable: tuple[int, ...]  # Those, and storages inside argument objects.
    buffer_bytes: int = 0  # Of the tensors that recomputation copies.
    stop: int = FOREVER
    replayable_until: int = FOREVER
    obstacle: str = ""  # Why, if the user should know.

    def forbid_replay(self, obstacle: str = "", after: int = -1) -> None:
        if after < self.replayable_until:
            self.replayable_until, self.obstacle = after, obstacle


@dataclass
class Trace:
    """Call 0 stands for everything outside the model's submodules."""

    weights: list[Weight] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    passes: list[tuple[Phase, bool]] = field(default_factory=list)
    input_shapes: tuple[tuple[int, ...], ...] = ()
    buffer_bytes: int = 0
    cast_buffers: set[str] = field(default_factory=set)
    reset_weights: set[str] = field(default_factory=set)  # Trainable ones on which the step calls `set_`.
    edited_weights: set[str] = field(default_factory=set)  # Those that the step changes in place.
    custom_ops: set[str] = field(default_factory=set)  # Operators that are not torch's own.
    compile: bool = False  # The argument of `search`.
    compiled_blocks: tuple[str, ...] = ()  # Those that are priced as compiled.
    plain_weight_blocks: tuple[str, ...] = ()  # Those that need ordinary tensors as their weights.
    tiled: tuple[TiledModule, ...] = ()
    last_output_bytes: int = 0  # What a loop still holds of the step before, until backward starts.
    input_casts: InputCasts = InputCasts(None)
    notes: list[str] = field(default_factory=list)
    libraries: tuple[Library, ...] = ()
    order_obstacle: str = ""  # Why micro-batches cannot pass through the blocks together, if the recorder saw a reason.

    @property
    def backward_start(self) -> int:
        """The first tick of a backward pass, or the end if there is none."""
        ticks = (tick for tick, op in enumerate(self.ops) if self.passes[op.pass_index][0] == "backward")
        return next(ticks, max(len(self.ops), 1))
