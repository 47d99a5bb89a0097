"""What a checkpoint takes from a running job, and how it is checked and put back."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe.combined import members_of
from elixir_planner.modeling.optimizer_probe.copies import NO_STATE, StateLayout
from elixir_planner.modeling.quantized.packing import packed_weights
from elixir_planner.utils.dtypes import dtype_named
from elixir_runtime.engine.param_io import WEIGHT
from elixir_runtime.memory.flat_param import ParamSlot
from elixir_runtime.optim.state import check_loadable
from elixir_runtime.utils import serde
from elixir_runtime.utils.rng import random_state, set_random_state

from .manifest import Manifest
from .shard_io import Part, full_part, invalidate, part_to_load, part_to_save, state_parts
from .train_state import OptimizerState, TrainState


def _is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def _group_names(optimizer: OptimizerState) -> list[list[str]]:
    by_id = optimizer.sharded.param_map.by_id
    return [sorted(by_id[id(p)].name for p in group["params"]) for group in optimizer.plain.param_groups]


def _member_classes(optimizer: OptimizerState) -> list[str]:
    return [type(member).__name__ for member in members_of(optimizer.plain)]


def _quantized_formats(state: TrainState) -> dict[str, str]:
    """A packed weight is only bytes, which do not show how they are to be read."""
    return {each.name: each.format.description for each in packed_weights(state.param_map.model).values()}


def _counts_steps(optimizer: OptimizerState) -> bool:
    """Adam's step count is saved as a number. Among the scalars it would be one more tensor for each parameter."""
    return type(optimizer.plain) in (torch.optim.Adam, torch.optim.AdamW)


def _saved_layout(layout: StateLayout, counts_steps: bool) -> dict[str, Any]:
    scalars = dict(layout.scalars)
    steps = int(scalars.pop("step")) if counts_steps and "step" in scalars else 1
    return {"steps": steps, "scalars": scalars, "keys": list(layout.keys)}


def collect(state: TrainState, extra: Mapping[str, Any]) -> tuple[dict[str, Part], dict[str, Any]]:
    """What this rank saves: its parts of tensors, and encoded values. No two ranks have a value under one key."""
    param_map, optimizer, ranks = state.param_map, state.optimizer, state.param_map.ranks
    firsts = {info.slot: info for info in param_map.held if param_map.is_first_copy(info.name)}
    parts = {f"model/{info.name}": part_to_save(param_map, info, WEIGHT) for info in firsts.values()}
    tensors: dict[str, torch.Tensor] = {}
    encoded: dict[str, Any] = {}
    found: dict[str, Any] = {f"random/{ranks.world.rank}": random_state(ranks.device)}
    found.update({f"extra/{key}": value.state_dict() if _is_stateful(value) else value for key, value in extra.items()})
    if ranks.place.data == 0:  # Its buffers are the ones that the next forward pass would give to all.
        found.update({f"model/{key}": v for key, v in param_map.other_state().items() if param_map.is_first_copy(key)})
    if ranks.world.rank == 0:
        found["parameters"] = list(param_map.by_name)
        if formats := _quantized_formats(state):
            found["quantized"] = formats
        if state.loss_scale.enabled:
            found["loss_scale"] = state.loss_scale.state_dict()
    if optimizer is not None:
        layouts = {slot: layout for slot in optimizer.slots if (layout := optimizer.sharded.layouts[slot])}
        saved: dict[StateLayout, Any] = {}  # Encoded once, so that parameters share the tensors among their scalars.
        for slot in (slot for slot in layouts if slot in firsts):
            for number, key in enumerate(layouts[slot].keys):
                for ending, part in state_parts(param_map, firsts[slot], number, is_saving=True).items():
                    parts[f"optimizer/{slot.name}/{key}{ending}"] = part
            if ranks.place.data == 0 and ranks.tensor.rank == 0:
                name, layout = f"optimizer/{slot.name}", layouts[slot]
                if layout not in saved:
                    saved[layout] = serde.encode(_saved_layout(layout, _counts_steps(optimizer)), name, tensors)
                encoded[name] = saved[layout]
        if ranks.world.rank == 0:
            groups = zip(optimizer.plain.param_groups, _group_names(optimizer), strict=True)
            found["optimizer"] = {
                "class": type(optimizer.plain).__name__,
                "members": _member_classes(optimizer),
                "groups": [{**group, "params": names} for group, names in groups],
            }
            if optimizer.sharded.other_entries:
                found["optimizer_entries"] = optimizer.sharded.other_entries
    encoded.update({key: serde.encode(value, key, tensors) for key, value in found.items()})
    parts.update({key: full_part(tensor) for key, tensor in tensors.items()})
    return parts, encoded


def _other_model(problem: str) -> ElixirError:
    return ElixirError(f"the checkpoint is for another model: {problem}. Build the model as it was when it was saved")


def _other_optimizer(problem: str) -> ElixirError:
    return ElixirError(
        f"the checkpoint is for another optimizer: {problem}. "
        "Build the optimizer as it was, or leave it out to load the weights alone"
    )


class Restoration:
    """Making one checks the checkpoint against the job, and changes nothing.

    Reading `unsharded` fills the tensors inside the saved values. Reading `sharded` overwrites the model.
    """

    def __init__(self, manifest: Manifest, state: TrainState, extra: Mapping[str, Any]) -> None:
        self._state, self._param_map, self._optimizer = state, state.param_map, state.optimizer
        self._tensors, self._encoded = manifest["tensors"], manifest["values"]
        self.unsharded: dict[str, Part] = {}
        self._unsharded_tensors: dict[str, torch.Tensor] = {}
        self.sharded: dict[str, Part] = {}
        self._buffers = self._match_model()
        self._groups, self._saved_layouts = self._match_optimizer(state.optimizer) if state.optimizer else ([], {})
        self._layouts: dict[ParamSlot, StateLayout] = {}
        self._other_entries = self._value("optimizer_entries") or {}  # Those of `state` that are for no parameter.
        self._random = self._value(f"random/{self._param_map.ranks.world.rank}")
        self._loss_scale = self._value("loss_scale") or {}
        self.extra = {key[6:]: self._value(key) for key in self._encoded if key.startswith("extra/")}
        self._objects = {key: value for key, value in extra.items() if _is_stateful(value)}
        for key in self._objects.keys() - self.extra.keys():
            raise ElixirError(f"the checkpoint has no extra {key!r}, only {sorted(self.extra)}. Leave it out of extra=")

    def _value(self, key: str) -> Any:
        def tensor_at(name: str) -> torch.Tensor:
            listed = self._tensors[name]
            if name not in self._unsharded_tensors:  # Several values may refer to one.
                tensor = torch.empty(listed["shape"], dtype=dtype_named(listed["dtype"]), device="cpu")
                self._unsharded_tensors[name], self.unsharded[name] = tensor, full_part(tensor)
            return self._unsharded_tensors[name]

        return serde.decode(self._encoded.get(key), tensor_at)

    def _check_tensor(self, name: str, own: torch.Tensor) -> None:
        listed = self._tensors.get(f"model/{name}")
        if listed is None or tuple(listed["shape"]) != own.shape:
            raise _other_model(f"{name} has shape {tuple(own.shape)}, and {listed and tuple(listed['shape'])} there")
        dtype = dtype_named(listed["dtype"])
        if dtype != own.dtype and not (dtype.is_floating_point and own.is_floating_point()):
            raise _other_model(f"{name} is {own.dtype}, and {dtype} there")

    def _match_model(self) -> dict[str, Any]:
        param_map, others = self._param_map, self._param_map.other_state()
        saved = {*self._value("parameters"), *(key[6:] for key in self._encoded if key.startswith("model/"))}
        own = {*param_map.by_name, *others}
        if own != saved:
            raise _other_model(f"it lacks {min(own - saved)}" if own - saved else f"it also has {min(saved - own)}")
        formats = self._value("quantized") or {}  # Not every checkpoint lists them.
        for name, format in _quantized_formats(self._state).items():
            if formats.get(name, format) != format:
                raise _other_model(f"{name} is {format}, and {formats[name]} there")
        for info in param_map.by_name.values():
            self._check_tensor(info.name, info.meta)
        self.sharded.update({f"model/{info.name}": part_to_load(param_map, info, WEIGHT) for info in param_map.held})
        for key, value in others.items():
            if isinstance(value, torch.Tensor) and not key.endswith("_extra_state"):
                self._check_tensor(key, value)
        return {key: self._value(f"model/{key}") for key in others}

    def _match_optimizer(self, optimizer: OptimizerState) -> tuple[list[dict[str, Any]], dict[ParamSlot, Any]]:
        saved, kind = self._value("optimizer"), type(optimizer.plain).__name__
        if saved is None:
            raise ElixirError("the checkpoint was saved without an optimizer. Leave it out to load the weights alone")
        if saved["class"] != kind:
            raise _other_optimizer(f"it holds the state of {saved['class']}, not of {kind}")
        if saved.get("members", kinds := _member_classes(optimizer)) != kinds:  # Not every checkpoint lists them.
            raise _other_optimizer(
                f"it holds the state of {' and '.join(saved['members'])}, not of {' and '.join(kinds)}"
            )
        if len(saved["groups"]) != len(optimizer.plain.param_groups):
            raise _other_optimizer(
                f"it has {len(saved['groups'])} parameter groups, not {len(optimizer.plain.param_groups)}"
            )
        for number, (group, names) in enumerate(zip(saved["groups"], _group_names(optimizer), strict=True)):
            if differing := set(group.pop("params")) ^ set(names):
                raise _other_optimizer(f"{min(differing)} is in group {number} of only one of the two")
            group.pop("param_names", None)
        layouts = {}
        for group, options, slots in zip(optimizer.plain.param_groups, saved["groups"], optimizer.members, strict=True):
            usual = optimizer.sharded.layout_to_load(optimizer.plain, group | options)
            decoded: dict[str, Any] = {}
            for slot in (slot for slot in slots if f"optimizer/{slot.name}" in self._encoded):
                if (text := repr(self._encoded[f"optimizer/{slot.name}"])) not in decoded:
                    # Not every checkpoint lists the keys.
                    decoded[text] = {"keys": usual.keys, **self._value(f"optimizer/{slot.name}")}
                layouts[slot] = decoded[text]
                self._match_state(slot, layouts[slot]["keys"])
        return saved["groups"], layouts

    def _match_state(self, slot: ParamSlot, keys: Sequence[str]) -> None:
        info = self._param_map.by_name[slot.name]
        for number, key in enumerate(keys):
            name = f"optimizer/{slot.name}/{key}"
            if name in self._tensors and (f"{name}/scales" in self._tensors) != slot.flat_param.is_8bit:
                raise _other_optimizer(f"{key!r} of {slot.name} has 8 bits in only one of the two")
            for ending, part in state_parts(self._param_map, info, number, is_saving=False).items():
                if name + ending not in self._tensors or tuple(self._tensors[name + ending]["shape"]) != part.shape:
                    raise _other_optimizer(f"it has no {key!r} in the shape of {slot.name}")
                self.sharded[name + ending] = part

    def check_scalars(self) -> None:
        """Once `unsharded` has been read: whether the optimizer can go on from the saved state."""
        if (optimizer := self._optimizer) is None:
            return
        by_id: dict[int, StateLayout] = {}
        for slot, saved in self._saved_layouts.items():
            if id(saved) not in by_id:
                scalars = dict(saved["scalars"])
                if _counts_steps(optimizer):
                    scalars["step"] = torch.tensor(saved["steps"], dtype=torch.float32, device="cpu")
                by_id[id(saved)] = StateLayout(tuple(saved["keys"]), scalars)
            self._layouts[slot] = by_id[id(saved)]
        for group, options, slots in zip(optimizer.plain.param_groups, self._groups, optimizer.members, strict=True):
            layouts = [self._layouts.get(slot, NO_STATE) for slot in slots]
            check_loadable(optimizer.sharded, optimizer.plain, group | options, layouts)

    def restore_objects(self, undo: contextlib.ExitStack) -> None:
        """The user's own code may refuse a state, so it runs before the model changes."""
        for key, holder in self._objects.items():
            undo.callback(_try_loading, holder, holder.state_dict())
            try:
                holder.load_state_dict(self.extra.pop(key))
            except Exception as error:
                raise ElixirError(
                    f"the extra {key!r} refused its saved state ({type(error).__name__}: {error}). "
                    "Build it as it was, or leave it out of extra="
                ) from error

    def restore_values(self) -> None:
        """All but `sharded`, which must be read next."""
        engine = self._param_map.engine
        self._param_map.model.load_state_dict(self._buffers, strict=False)
        for slot in engine.slots:
            invalidate(engine, slot)
        if self._optimizer is not None:
            for group, saved in zip(self._optimizer.plain.param_groups, self._groups, strict=True):
                group.update(saved)
            self._optimizer.sharded.replace(self._layouts)
            self._optimizer.sharded.other_entries = self._other_entries
        self._state.loss_scale.load_state_dict(self._loss_scale)
        if self._random is not None:  # A rank that the saved run did not have keeps its own.
            set_random_state(engine.device, self._random)


def _try_loading(holder: Any, state: Any) -> None:
    with contextlib.suppress(Exception):
        holder.load_state_dict(state)
