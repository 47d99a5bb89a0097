"""Maps the model's full parameters to what each rank holds of them, and back."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.tp.redistribute import shard_view
from elixir_planner.plan import Plan
from elixir_planner.plan.mesh import TENSOR_AXES, UNCUT, Coordinate, Cuts, local_shape
from elixir_planner.plan.schema import Chunk, Member
from elixir_planner.utils.dtypes import dtype_name, dtype_named
from elixir_runtime.comm.mesh_groups import MeshGroups
from elixir_runtime.memory.flat_param import ParamSlot

from .engine import Engine
from .param_io import WEIGHT

_SAMPLE_NUMEL = 256
_DRIFT = 1e-3  # What kernels that are not deterministic may leave between copies.


@dataclass(eq=False)
class ParamInfo:
    """One parameter. `chunk` and `member` are those of the first of its `stages`."""

    name: str
    parameter: torch.Tensor  # The user's own object, with the full shape.
    meta: torch.Tensor  # Full too, in the plan's dtype.
    cuts: Cuts
    stages: list[int]
    chunk: Chunk
    member: Member
    slot: ParamSlot | None = None  # None if this rank's stage does not hold it.
    marks: set[str] = field(default_factory=set)  # The attributes that wrapping has set on the parameter.

    def __post_init__(self) -> None:
        """What the parameter was like before it was wrapped."""
        self.own_dtype, self.own_attributes = self.parameter.dtype, dict(vars(self.parameter))
        self.own_strides = torch.empty_like(self.parameter.detach(), device="meta").stride()

    def note_marks(self) -> None:
        before = self.own_attributes
        self.marks = {k for k, value in vars(self.parameter).items() if k not in before or before[k] is not value}


class ParamMap:
    """Knows every parameter of the model, including those that other ranks of a mesh hold.

    The engine knows only this rank's: its stage's parameters, and of a split one its tensor shard. With no mesh that
    is all of every parameter, and nothing here communicates.
    """

    engine: Engine

    def __init__(self, model: nn.Module, plan: Plan, ranks: MeshGroups) -> None:
        self.model, self.plan, self.ranks = model, plan, ranks
        cuts = {split.name: split.cuts for split in plan.mesh.splits} if plan.mesh else {}
        held = defaultdict(list)
        for stage, local in enumerate(plan.rank_plans):
            for chunk in local.chunks:
                for member in chunk.members:
                    held[member.name].append((stage, chunk, member))
        self.by_name: dict[str, ParamInfo] = {}
        for name, parameter in model.named_parameters():
            (_, chunk, member), stages = held[name][0], [stage for stage, *_ in held[name]]
            meta = torch.empty_like(parameter.detach(), dtype=dtype_named(chunk.dtype), device="meta")
            meta = meta.contiguous() if name in cuts else meta
            self.by_name[name] = ParamInfo(name, parameter, meta, cuts.get(name, UNCUT), stages, chunk, member)
        self.by_id = {id(info.parameter): info for info in self.by_name.values()}
        self.held: list[ParamInfo] = []  # By this rank, in the order of the engine's slots.
        names = {name for local in plan.rank_plans for name in local.cast_buffers}
        cast = {id(buffer) for name, buffer in model.named_buffers() if name in names}
        self.cast_buffers = [  # Each with the dtype that it came in.
            (owner, name, buffer.dtype)
            for owner in model.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and id(buffer) in cast
        ]

    def attach(self, engine: Engine) -> None:
        self.engine, self.held = engine, [self.by_name[slot.name] for slot in engine.slots]
        for info, slot in zip(self.held, engine.slots, strict=True):
            info.slot = slot

    def unfilled(self) -> list[ParamInfo]:
        """The parameters that came from the meta device. Every rank calls this."""
        own = set(self.engine.unfilled)
        flags = [info.slot in own for info in self.by_name.values()]
        rows = self.ranks.replica.all_gather_cpu(
            torch.tensor(flags, dtype=torch.uint8, device="cpu"), "wrapping the model"
        )
        return list(itertools.compress(self.by_name.values(), rows.any(dim=0).tolist()))

    def view(self, info: ParamInfo, full: torch.Tensor, place: Coordinate) -> torch.Tensor:
        return shard_view(full, info.cuts, self.ranks.grid.tensor, (place.row, place.column))

    def take(self, info: ParamInfo, full: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor that is shaped like the parameter."""
        if not any(info.cuts):
            return full
        shape = local_shape(full.shape, info.cuts, self.ranks.grid.tensor)
        return self.view(info, full, self.ranks.place).reshape(shape)

    def is_first_copy(self, key: str, place: Coordinate | None = None) -> bool:
        """Whether a rank's elements of this tensor count in a norm or a file.

        Where several ranks of a replica hold the same elements, only the first one's do.
        """
        place, info = place or self.ranks.place, self.by_name.get(key)
        stage, cuts = (info.stages[0], info.cuts) if info else (self._stage_of_buffer(key), UNCUT)
        return place.stage == stage and all(
            cut or not at for cut, at in zip(cuts, (place.row, place.column), strict=True)
        )

    def _stage_of_buffer(self, key: str) -> int:
        """Only the last stage runs all that lies outside the units."""
        units = [unit for unit in self.plan.mesh.units if key.startswith(f"{unit.name}.")] if self.plan.mesh else []
        return max(units, key=lambda unit: len(unit.name)).stage if units else self.ranks.grid.stages - 1

    def compare_copies(self) -> None:
        """Raise if ranks differ in a weight that they should hold alike.

        Ranks with different seeds may have added different noise to it.
        """
        ranks, own = self.ranks, {}
        for info in self.held:
            axes = list(zip(info.cuts, ranks.grid.tensor, (ranks.place.row, ranks.place.column), strict=True))
            if info.slot and (len(info.stages) > 1 or any(size > 1 and not cut for cut, size, _ in axes)):
                flat = self.engine.access.read(info.slot, WEIGHT).flatten()
                sample = flat[:: len(flat) // _SAMPLE_NUMEL | 1].to(torch.complex128).real
                own[f"{info.name} {[place for cut, _, place in axes if cut]}"] = sample.tolist()
        first: dict[str, torch.Tensor] = {}
        world = ranks.replica.gather_values(own, "comparing weights")
        for key, values in (item for each in world for item in each.items()):
            sample = torch.tensor(values, dtype=torch.float64, device="cpu")
            if (sample - first.setdefault(key, sample)).norm() > _DRIFT * sample.norm():
                raise ElixirError(
                    f"the ranks that hold copies of {key.rpartition(' [')[0]} have other seeds, and other values "
                    "for it. Seed by model.data_rank before random edits, and load a state dict to repair it"
                )

    def other_state(self) -> dict[str, Any]:
        """Persistent buffers, and whatever else the model puts into its state dict, as this rank has them."""
        return {key: v for key, v in self.model.state_dict(keep_vars=True).items() if id(v) not in self.by_id}

    def gather(self, own: dict[str, torch.Tensor], doing: str) -> dict[str, torch.Tensor]:
        """Full tensors from the replica's parts of them, which go by the names of parameters or buffers."""
        ranks, replica = self.ranks, self.ranks.replica
        if replica.size == 1:
            return own
        ranks.barrier(doing)
        offered = {key: (t.shape, dtype_name(t.dtype)) for key, t in own.items() if self.is_first_copy(key)}
        places = map(ranks.grid.place, ranks.grid.along(ranks.world.rank, "stage", *TENSOR_AXES))
        found: dict[str, torch.Tensor] = {}
        for source, (place, listed) in enumerate(zip(places, replica.gather_values(offered, doing), strict=True)):
            for key, (shape, dtype) in listed.items():
                part = torch.empty(shape, dtype=dtype_named(dtype), device="cpu")
                replica.broadcast_cpu(part.copy_(own[key].detach()) if source == replica.rank else part, source, doing)
                if (info := self.by_name.get(key)) and any(info.cuts):
                    if key not in found:
                        found[key] = part.new_empty(info.meta.shape)
                    (target := self.view(info, found[key], place)).copy_(part.view(target.shape))
                else:
                    found[key] = part
        return found

    def gather_others(self, doing: str) -> dict[str, Any]:
        """`other_state`, with each tensor from the stage that updates it."""
        state = self.other_state()
        return state | self.gather({key: value for key, value in state.items() if torch.is_tensor(value)}, doing)
