"""Reads `tensor`, `pipeline`, `microbatches`, `schedule` and `splits` as people type them.

An override is one entry of `splits`: a pattern of weight names, and the split that the user wants for them.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from elixir_planner.errors import ElixirError
from elixir_planner.plan.limits import MAX_NPROC
from elixir_planner.plan.mesh import Grid, Schedule
from elixir_planner.utils.units import parse_choice, parse_count, tidy

MAX_MICROBATCHES = 2**16
SplitKind = Literal["column", "row", "replicate"]
SplitOverrides = tuple[tuple[str, SplitKind], ...]
_SPLIT_KINDS: dict[str, SplitKind] = {
    "column": "column",
    "col": "column",
    "colwise": "column",
    "row": "row",
    "rowwise": "row",
}
_SPLIT_KINDS |= {"replicate": "replicate", "replicated": "replicate"}
_SCHEDULES: dict[str, Schedule] = {"gpipe": "gpipe", "1f1b": "1f1b"}


@dataclass(frozen=True)
class MeshOptions:
    """None stands for "auto", or for a schedule that the search picks."""

    tensor: tuple[int, int] | None
    pipeline: int | None
    microbatches: int
    schedule: Schedule | None
    overrides: SplitOverrides

    @property
    def is_plain(self) -> bool:
        return (self.tensor, self.pipeline, self.microbatches) == ((1, 1), 1, 1)

    def grids(self, nproc: int, ranks_per_host: int) -> list[Grid]:
        """Every mesh that the options allow. An automatic tensor dimension stays within a host."""
        fixed = Grid(self.pipeline or 1, 1, *self.tensor or (1, 1))
        if nproc % fixed.nproc:
            asked = {"tensor": "x".join(str(size) for size in fixed.tensor if size > 1), "pipeline": fixed.stages}
            named = " with ".join(f"{name}={value}" for name, value in asked.items() if value not in ("", 1))
            raise ElixirError(
                f"{named} needs {fixed.nproc} ranks for each copy of the model, which does not divide nproc={nproc}. "
                f"Give an nproc that is a multiple of {fixed.nproc}, or a smaller mesh"
            )
        divisors = [size for size in range(1, nproc + 1) if nproc % size == 0]
        tensors = [self.tensor] if self.tensor else [(size, 1) for size in divisors if ranks_per_host % size == 0]
        most = self.microbatches if self.schedule == "1f1b" else nproc
        return [
            Grid(stages, nproc // (stages * rows * columns), rows, columns)
            for rows, columns in tensors
            for stages in ([self.pipeline] if self.pipeline else [size for size in divisors if size <= most])
            if nproc % (stages * rows * columns) == 0
        ]

    def schedule_for(self, stages: int) -> Schedule:
        """Both take the same time, and 1F1B less memory."""
        return self.schedule or ("1f1b" if self.microbatches >= stages > 1 else "gpipe")


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and tidy(value) == "auto"


def _tensor(value: Any) -> tuple[int, int]:
    parts = re.split(r"\s*[x×*,]\s*|\s+", tidy(value).strip("()[], ")) if isinstance(value, str) else value
    parts = parts if isinstance(parts, Sequence) else [parts]
    if len(parts) == 1:
        parts = [parts[0], 1]
    try:
        rows, columns = [parse_count(part, "tensor", 1, MAX_NPROC) for part in parts]
    except (ElixirError, ValueError):
        raise ElixirError(
            f'tensor must be a count such as 2, a pair such as (2, 2) or "2x2", or "auto", not {repr(value)[:100]}'
        ) from None
    return (rows, columns) if rows > 1 else (columns, 1)


def _overrides(value: Any) -> SplitOverrides:
    if isinstance(value, str):
        value = value.split(",")
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        items = value if isinstance(value, Sequence) else [value]
        pairs = [item.split("=") if isinstance(item, str) else item for item in items]  # type: ignore[misc]
    if not all(isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[0], str) for pair in pairs):
        raise ElixirError(
            f'splits must map name patterns to splits, as in {{"*.fc2.weight": "row"}} or "*.fc2.weight=row", '
            f"not {repr(value)[:100]}"
        )
    return tuple((pattern.strip(), parse_choice(kind, "split", _SPLIT_KINDS)) for pattern, kind in pairs)


def read_mesh_options(
    tensor: object, pipeline: object, microbatches: object, schedule: object, splits: object
) -> MeshOptions:
    options = MeshOptions(
        None if _is_auto(tensor) else _tensor(tensor),
        None if _is_auto(pipeline) else parse_count(pipeline, 'pipeline, unless it is "auto",', 1, MAX_NPROC),
        parse_count(microbatches, "microbatches", 1, MAX_MICROBATCHES),
        None if schedule is None else parse_choice(schedule, "schedule", _SCHEDULES),
        () if splits is None else _overrides(splits),
    )
    if options.schedule == "1f1b" and options.microbatches < (options.pipeline or 1):
        raise ElixirError(
            f'schedule="1f1b" needs a micro-batch for each of the {options.pipeline} stages, and microbatches is '
            f'{options.microbatches}. Raise it, or use schedule="gpipe"'
        )
    return options
