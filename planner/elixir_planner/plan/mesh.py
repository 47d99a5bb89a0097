"""What a plan says of tensor and pipeline parallelism.

- The grid arranges the ranks by pipeline stage, by data rank, and along two tensor axes, the rows and the columns.
- A cut says along which dimension a tensor is sharded over one tensor axis.
- A unit is a submodule that a pipeline stage runs or skips as a whole.
- A boundary is the call of a unit at which a stage starts, and a crossing is a tensor that is sent across it.
- The mesh is all of these together, with the number of micro-batches and their schedule.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Schedule = Literal["gpipe", "1f1b"]
Dimension = Literal["stage", "data", "row", "column"]
TENSOR_AXES: tuple[Dimension, ...] = ("row", "column")


class Coordinate(NamedTuple):
    """Where a rank is in the grid."""

    stage: int
    data: int
    row: int
    column: int


@dataclass(frozen=True)
class Grid:
    """The number of ranks along each dimension.

    Neighbouring ranks differ along the tensor axes. These exchange the most data, and so end up on the same host.
    """

    stages: int = 1
    data: int = 1
    rows: int = 1
    columns: int = 1

    @property
    def sizes(self) -> Coordinate:
        return Coordinate(self.stages, self.data, self.rows, self.columns)

    @property
    def nproc(self) -> int:
        return math.prod(self.sizes)

    @property
    def tensor(self) -> tuple[int, int]:
        return self.rows, self.columns

    def stride(self, dimension: Dimension) -> int:
        return math.prod(self.sizes[Coordinate._fields.index(dimension) + 1 :])

    def place(self, rank: int) -> Coordinate:
        return Coordinate(*(rank // self.stride(name) % size for name, size in self.sizes._asdict().items()))  # type: ignore[arg-type]

    def along(self, rank: int, *dimensions: Dimension) -> list[int]:
        """The ranks that differ from `rank` in these dimensions only."""
        ranks, place = [rank], self.place(rank)
        for name in dimensions:
            steps = range(-getattr(place, name), getattr(self.sizes, name) - getattr(place, name))
            ranks = [other + step * self.stride(name) for other in ranks for step in steps]
        return sorted(ranks)

    def __str__(self) -> str:
        tensor = f"{self.rows}x{self.columns}" if self.columns > 1 else self.rows
        return f"{self.data} data x {tensor} tensor x {self.stages} pipeline"


@dataclass(frozen=True)
class Cut:
    """Dimension `dim` is `groups` equal parts, such as a fused query, key and value, and each is sharded."""

    dim: int
    groups: int = 1


Cuts = tuple[Cut | None, ...]  # One for each tensor axis.
UNCUT: Cuts = (None, None)


def local_shape(shape: Sequence[int], cuts: Cuts, sizes: Sequence[int]) -> tuple[int, ...]:
    parts = {cut.dim: size for cut, size in zip(cuts, sizes, strict=True) if cut}
    return tuple(length // parts.get(dim, 1) for dim, length in enumerate(shape))


def full_shape(shape: Sequence[int], cuts: Cuts, sizes: Sequence[int]) -> tuple[int, ...]:
    parts = {cut.dim: size for cut, size in zip(cuts, sizes, strict=True) if cut}
    return tuple(length * parts.get(dim, 1) for dim, length in enumerate(shape))


@dataclass(frozen=True)
class WeightSplit:
    """A column split shards a layer's outputs, and a row split its inputs. `gathers` all-gathers its result."""

    name: str
    kind: Literal["column", "row", "bias"]
    cuts: Cuts
    gathers: bool = False


@dataclass(frozen=True)
class Replica:
    """A weight matrix that every tensor rank holds in full."""

    name: str
    reason: str


@dataclass(frozen=True)
class Unit:
    """A submodule that later stages skip. `stage` runs its last call, and so has its buffers."""

    name: str
    stage: int


@dataclass(frozen=True)
class Crossing:
    """A tensor that passes a boundary: the one at `position` on one side of a unit's call number `call`."""

    unit: str
    call: int
    side: Literal["input", "output"]
    position: int


@dataclass(frozen=True)
class Boundary:
    """A stage starts at this call of this unit."""

    unit: str
    call: int
    crossings: tuple[Crossing, ...]
    size_bytes: int


@dataclass(frozen=True)
class Mesh:
    grid: Grid
    microbatches: int = 1
    schedule: Schedule = "gpipe"
    splits: tuple[WeightSplit, ...] = ()
    replicas: tuple[Replica, ...] = ()
    units: tuple[Unit, ...] = ()
    boundaries: tuple[Boundary, ...] = ()
    bubble_seconds: float = 0.0  # Per update: the slowest stage waits while the pipeline fills and drains.
    tie_seconds: float = 0.0  # Per update: summing the gradients of weights that several stages hold.

    def in_flight(self, stage: int) -> int:
        """How many micro-batches' activations a stage holds at once."""
        if self.grid.stages == 1:
            return 1
        return self.microbatches if self.schedule == "gpipe" else min(self.microbatches, self.grid.stages - stage)


@dataclass(frozen=True)
class Candidate:
    """A mesh that "auto" looked at. For one that cannot win, `step_seconds` is the bound that showed it."""

    grid: Grid
    verdict: Literal["simulated", "bounded", "does not fit", "cannot be made"]
    step_seconds: float = 0.0
