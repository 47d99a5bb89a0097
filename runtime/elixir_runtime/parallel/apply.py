"""Turns a model into one rank's local model, and gives the user's parameters back their full shapes."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.weights import weights_of
from elixir_planner.parallel.pp.remote_tensor import remote_weight
from elixir_planner.parallel.tp.tensor import split_weight
from elixir_planner.plan import Plan
from elixir_planner.plan.mesh import local_shape
from elixir_planner.utils.torch_compat import swap_identity
from elixir_runtime.engine import bind, model_checks
from elixir_runtime.engine.param_map import ParamInfo, ParamMap
from elixir_runtime.utils.torch_compat import has_grad_hooks

_DOING = "wrapping the model"


class LocalModel(nn.Module):
    """The model as the engine sees it. `local` maps a parameter's id to this rank's shard of it, or to None."""

    def __init__(self, model: nn.Module, local: dict[int, nn.Parameter | None]) -> None:
        super().__init__()
        self._local = local
        vars(self).update({name: getattr(model, name) for name in ("named_modules", "named_buffers", "get_submodule")})
        self._full_parameters = model.named_parameters

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in self._full_parameters(*args, **kwargs):
            if (local := self._local.get(id(parameter), parameter)) is not None:
                yield name, local


def check_match(model: nn.Module, plan: Plan) -> None:
    """Refuse a plan that was made for another model, as each stage's engine would."""
    if plan.mesh is None:
        model_checks.check_match(model, plan)
        return
    weights_of(model, None)
    parameters, sizes = dict(model.named_parameters()), plan.mesh.grid.tensor
    stages = [{member.name for chunk in local.chunks for member in chunk.members} for local in plan.local_plans]
    shards: dict[int, nn.Parameter | None] = {}
    for split in (split for split in plan.mesh.splits if split.name in parameters):
        parameter = parameters[split.name]
        if has_grad_hooks(parameter):
            raise ElixirError(f"{split.name} has a gradient hook and will be split. Add the hook after wrapping")
        if any(c and parameter.shape[c.dim :][:1].numel() % n for c, n in zip(split.cuts, sizes, strict=True)):
            raise model_checks.other_model(f"{split.name} has shape {tuple(parameter.shape)}, which does not divide")
        meta = torch.empty(local_shape(parameter.shape, split.cuts, sizes), dtype=parameter.dtype, device="meta")
        shards[id(parameter)] = nn.Parameter(meta, parameter.requires_grad)
    if unknown := [name for name in parameters if not any(name in names for names in stages)]:
        raise model_checks.other_model(f"it does not have {unknown[0]}")
    if lacking := {unit.name for unit in plan.mesh.units} - dict(model.named_modules()).keys():
        raise model_checks.other_model(f"the model has no {min(lacking)}")
    for names, local in zip(stages, plan.local_plans, strict=True):
        absent = {id(parameter): None for name, parameter in parameters.items() if name not in names}
        model_checks.check_match(LocalModel(model, shards | absent), local)


def localise(param_map: ParamMap) -> LocalModel:
    """The first replica takes rank 0's values, and the engine copies them to the others. Full weights are freed."""
    ranks, model = param_map.ranks, param_map.model
    tensors = [*model.parameters(), *model.buffers()]
    is_meta = torch.tensor([tensor.is_meta for tensor in tensors], dtype=torch.uint8, device="cpu")
    ranks.world.broadcast_cpu(is_meta, 0, _DOING)
    local: dict[int, nn.Parameter | None] = {}
    for tensor, meta in zip(tensors, is_meta.tolist(), strict=True):
        values = torch.empty_like(tensor.detach(), device="meta")
        if not meta and ranks.place.data == 0 and tensor.layout == torch.strided:
            values = torch.empty_like(values, device="cpu")
            values = values.copy_(tensor.detach()) if ranks.replica.rank == 0 else values
            ranks.replica.broadcast_cpu(values.as_strided((values.numel(),), (1,)), 0, _DOING)
        if (info := param_map.by_id.get(id(tensor))) is None:
            if not (values.is_meta or tensor.is_meta):
                tensor.data.copy_(values)
        elif _is_replaced(param_map, info):
            own = nn.Parameter(param_map.take(info, values).clone(memory_format=torch.contiguous_format), False)
            local[id(tensor)] = own.requires_grad_(tensor.requires_grad) if ranks.place.stage in info.stages else None  # type: ignore[assignment]
            tensor.grad, tensor.data = None, tensor.new_empty(0)
        elif ranks.place.data == 0 and values.is_meta != tensor.is_meta:
            bind.replace_data(tensor, nn.Parameter(values, False))
        elif not values.is_meta:
            tensor.data = values
    return LocalModel(model, local)


def _is_replaced(param_map: ParamMap, info: ParamInfo) -> bool:
    return any(info.cuts) or param_map.ranks.place.stage not in info.stages


def show_full_shapes(param_map: ParamMap) -> None:
    """Each parameter that the engine has not taken over becomes a split tensor, or a remote one if not held here."""
    from .tp_collectives import MeshCollectives  # DTensor is slow to import.

    assert param_map.plan.mesh is not None
    engine = weakref.proxy(param_map.engine)  # The weights must not keep it alive.
    collectives = MeshCollectives(param_map.ranks, lambda: engine.is_in_pass)
    gathers = {split.name: split.gathers for split in param_map.plan.mesh.splits}
    for info in (info for info in param_map.by_name.values() if _is_replaced(param_map, info)):
        parameter, shown = info.parameter, remote_weight(info.name, info.meta, info.meta.dtype, param_map.ranks.device)
        if info.slot is None:
            shown.requires_grad_(parameter.requires_grad)
        else:
            shown = split_weight(info.name, info.slot.parameter, info.cuts, collectives, gathers[info.name])  # type: ignore[assignment]
        shown.__dict__ = {**vars(parameter), **vars(shown), "_is_planned": bind.Planned(parameter)}
        swap_identity(parameter, shown)
