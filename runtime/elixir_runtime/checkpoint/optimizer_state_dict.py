"""An optimizer's state in the plain optimizer's format, out of the shards and into them."""

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe.copies import StateLayout
from elixir_planner.utils.dtypes import dtype_name, dtype_named
from elixir_planner.utils.torch_compat import tree_map_only
from elixir_runtime.engine.param_io import STATE
from elixir_runtime.engine.param_map import ParamMap
from elixir_runtime.memory.blockwise import Encoded
from elixir_runtime.memory.flat_param import ParamSlot
from elixir_runtime.optim import state_8bit
from elixir_runtime.optim.state import ShardedState, check_loadable
from elixir_runtime.optim.state_view import StateView
from elixir_runtime.utils import serde


def gather(state: ShardedState, optimizer: Optimizer, slots: list[ParamSlot]) -> dict[str, Any]:
    """`slots` are this rank's parameters in the optimizer's groups."""
    param_map, doing = state.param_map, "in optimizer.state_dict()"
    own = {slot: state.layouts[slot] for slot in slots if state.layouts[slot]}
    layouts = _of_all_stages(param_map, {slot.name: layout for slot, layout in own.items()}, doing)
    tensors = [
        _gather_slot(param_map, [slot for slot in own if number < len(own[slot].keys)], number, doing)
        for number in range(max((len(layout.keys) for layout in layouts.values()), default=0))
    ]
    entries, groups, count = {}, [], 0
    for group in optimizer.param_groups:
        numbers = range(count, count := count + len(group["params"]))
        groups.append({**{key: value for key, value in group.items() if key != "params"}, "params": list(numbers)})
        for number, parameter in zip(numbers, group["params"], strict=True):
            if layout := layouts.get(name := param_map.by_id[id(parameter)].name):
                entries[number] = tree_map_only(torch.Tensor, _to_cpu, layout.for_step().copied_scalars())
                entries[number].update({k: layout.scalars[k].detach().to("cpu", copy=True) for k in layout.unsharded})
                for key, found in zip(layout.keys, tensors, strict=False):
                    value = found[name]
                    entries[number] |= state_8bit.to_library(key, value) if isinstance(value, Encoded) else {key: value}
    return {"state": entries | copy.deepcopy(state.other_entries), "param_groups": groups}


def _to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu")


def _gather_slot(param_map: ParamMap, slots: list[ParamSlot], number: int, doing: str) -> dict[str, Any]:
    """One tensor of the state of each of these parameters, and of those of the other stages, by name."""
    engine = param_map.engine
    read = engine.access.read_all([slot for slot in slots if not slot.flat_param.is_8bit], STATE + number)
    scales = {}
    for flat_param in dict.fromkeys(slot.flat_param for slot in slots if slot.flat_param.is_8bit):
        for slot, encoded in state_8bit.gather(flat_param, number, engine.comm, doing).items():
            read[slot], scales[slot.name] = encoded
    found = param_map.gather({slot.name: tensor for slot, tensor in read.items()}, doing)
    return found | {name: Encoded(found[name], own) for name, own in param_map.gather(scales, doing).items()}


def _of_all_stages(param_map: ParamMap, own: dict[str, StateLayout], doing: str) -> dict[str, StateLayout]:
    if param_map.ranks.grid.stages == 1:
        return own
    tensors: dict[str, torch.Tensor] = {}
    encoded = {name: serde.encode((layout.keys, layout.scalars), name, tensors) for name, layout in own.items()}
    listed = {place: (tensor.tolist(), dtype_name(tensor.dtype)) for place, tensor in tensors.items()}
    found: dict[str, StateLayout] = {}
    for theirs, listing in param_map.ranks.replica.gather_values((encoded, listed), doing):
        made = {at: torch.tensor(data, dtype=dtype_named(dtype), device="cpu") for at, (data, dtype) in listing.items()}
        found |= {name: StateLayout(*serde.decode(data, made.__getitem__)) for name, data in theirs.items()}
    return found


def load(view: StateView, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Everything is checked before anything is changed."""
    state, param_map, saved_groups = view.state, view.state.param_map, state_dict["param_groups"]
    if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in optimizer.param_groups]:
        raise ElixirError("the saved parameter groups differ in number or size. Build the optimizer as it was then")
    options = [copy.deepcopy({key: v for key, v in saved.items() if key != "params"}) for saved in saved_groups]
    layouts: dict[ParamSlot, StateLayout] = {}
    entries = {}
    for group, saved, own in zip(optimizer.param_groups, saved_groups, options, strict=True):
        state.layout_to_load(optimizer, group | own)
        found = []
        for parameter, number in zip(group["params"], saved["params"], strict=True):
            info, entry = param_map.by_id[id(parameter)], state_dict["state"].get(number, {})
            found.append(state.layout_of(info, entry))
            if info.slot and info.chunk.trainable:
                layouts[info.slot], entries[info.slot] = found[-1], state.converted(info.slot, entry)
        check_loadable(state, optimizer, group | own, found)
    numbers = {number for saved in saved_groups for number in saved["params"]}
    others = copy.deepcopy({key: value for key, value in state_dict["state"].items() if key not in numbers})
    view.detach()
    state.other_entries = others
    state.replace(layouts)
    for slot, layout in layouts.items():
        for key in layout.keys:
            state.write(slot, key, entries[slot][key])
    for group, own in zip(optimizer.param_groups, options, strict=True):
        group.update(own)
