"""Full tensors under the model's own names, out of the shards and into them."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_runtime.engine.param_io import GRAD, WEIGHT
from elixir_runtime.engine.param_map import ParamInfo, ParamMap
from elixir_runtime.utils.torch_compat import IncompatibleKeys, incompatible_keys


class EditWatch:
    """Warns once if a copy from the latest `state_dict()` is edited in place and not loaded back.

    It holds an empty tensor for each copy, which shares the copy's version counter and none of its memory.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[str, torch.Tensor, int]] = []
        self._forwards, self._has_warned = 0, False

    def watch(self, state: dict[str, Any]) -> dict[str, Any]:
        self.check()
        self.forget()
        for key, value in state.items():
            if torch.is_tensor(value) and value.layout == torch.strided and not value.is_inference():
                with torch.inference_mode(False):
                    counter = value.detach()
                    counter.data = value.new_empty(0)
                self._watched.append((key, counter, counter._version))
        return state

    def forget(self, *_: Any) -> None:
        self._watched, self._forwards = [], 0

    def check_now_and_then(self) -> None:
        """In the first, second, fourth, eighth... forward pass, so that a step pays nothing for it."""
        if self._watched:
            self._forwards += 1
            if self._forwards.bit_count() == 1:
                self.check()

    def check(self) -> None:
        edited = next((key for key, counter, version in self._watched if counter._version != version), None)
        if edited is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"state_dict()[{edited!r}] was edited in place, but it is a copy, so the model has not changed. "
                "Pass the edited dict to load_state_dict(), or edit the parameter itself under torch.no_grad()",
                stacklevel=2,
            )


def gather_weights(param_map: ParamMap) -> dict[str, Any]:
    """Tied names share one tensor."""
    engine, doing = param_map.engine, "in state_dict()"
    with engine.quiesced(doing):
        others = param_map.gather_others(doing)
        values = param_map.model.state_dict(keep_vars=True)
        listed = {key: param_map.by_id[id(value)] for key, value in values.items() if key not in others}
        read = engine.access.read_all([info.slot for info in listed.values() if info.slot], WEIGHT)
        copies = param_map.gather({slot.name: copy for slot, copy in read.items()}, doing)
        values.update({key: copies[info.name] for key, info in listed.items()})
        values.update({key: v.detach().to("cpu", copy=True) for key, v in others.items() if torch.is_tensor(v)})
        return values


def read_masters(param_map: ParamMap, wanted: list[ParamInfo], doing: str) -> dict[str, torch.Tensor]:
    """Some of the parameters, as `state_dict()` gives them."""
    slots = [info.slot for info in wanted if info.slot and info.stages[0] == param_map.ranks.place.stage]
    with param_map.engine.quiesced(doing, strict=False):
        return param_map.gather(
            {slot.name: copy for slot, copy in param_map.engine.access.read_all(slots, WEIGHT).items()}, doing
        )


def gather_gradients(param_map: ParamMap) -> dict[str, torch.Tensor]:
    engine, doing = param_map.engine, "in gradients()"
    with engine.quiesced(doing, among="replica"):
        ours = engine.slots_with_sharded_grad()
        read = {id(slot.parameter): grad for slot, grad in engine.access.read_all(ours, GRAD).items()}
        own = {
            name: read[id(parameter)] if id(parameter) in read else parameter.grad.detach().to("cpu", copy=True)
            for name, parameter in engine.module.named_parameters()
            if parameter.grad is not None
        }
        found = param_map.gather(own, doing)
        return {name: found[name] for name, _ in param_map.model.named_parameters() if name in found}


def load_weights(param_map: ParamMap, given: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    """Everything is checked before anything is changed."""
    engine, known = param_map.engine, param_map.by_id
    with engine.quiesced("in load_state_dict()", among="world", writes=True):
        own = param_map.model.state_dict(keep_vars=True)
        if given and not own.keys() & given.keys() and all(key.startswith("module.") for key in given):
            given = {key.removeprefix("module."): value for key, value in given.items()}  # Saved from DDP.
        covered = {id(own[key]) for key in given if key in own and id(own[key]) in known}  # One name of a tie will do.
        missing = [key for key in own if key not in given and id(own[key]) not in covered]
        unexpected = [key for key in given if key not in own]
        if strict and (missing or unexpected):
            raise ElixirError(
                f"the state dict is for another model: it lacks {missing[:5]} and has the unknown keys "
                f"{unexpected[:5]}. Pass strict=False to load the rest"
            )
        shared = [key for key in own if key in given]
        for key in shared:
            shape = getattr(given[key], "shape", None)
            if isinstance(own[key], torch.Tensor) and not key.endswith("_extra_state") and shape != own[key].shape:
                raise ElixirError(f"{key} has shape {shape} in the state dict, and {own[key].shape} in the model")
        for key in shared:
            if (info := known.get(id(own[key]))) and (slot := info.slot):
                engine.access.put(slot, WEIGHT, slot.flattened(param_map.take(info, given[key].detach())))
                torch.autograd.graph.increment_version(slot.parameter)
        param_map.model.load_state_dict({key: given[key] for key in shared if id(own[key]) not in known}, strict=False)
        return incompatible_keys(missing, unexpected)
