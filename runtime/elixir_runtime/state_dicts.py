"""Whole tensors under the model's own names, out of the shards and into them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from elixir_planner.errors import ElixirError

from .core.access import GRAD, WEIGHT
from .core.engine import Engine


def gather_weights(engine: Engine) -> dict[str, Any]:
    """Tied names share one tensor."""
    with engine.agreement.lock:
        engine.rest()
        slots = {id(slot.parameter): slot for slot in engine.slots}
        values = engine.module.state_dict(keep_vars=True)
        listed = [slots[id(value)] for value in values.values() if id(value) in slots]
        copies = {id(slot.parameter): copy for slot, copy in engine.access.read_all(listed, WEIGHT).items()}
        for key, value in list(values.items()):
            if isinstance(value, torch.Tensor):
                values[key] = copies[id(value)] if id(value) in copies else value.detach().to("cpu", copy=True)
        return values


def gather_gradients(engine: Engine) -> dict[str, torch.Tensor]:
    with engine.agreement.lock:
        engine.rest()
        ours = [slot for slot, stand_in in engine.backward.stand_ins.items() if slot.parameter.grad is stand_in]
        read = {id(slot.parameter): grad for slot, grad in engine.access.read_all(ours, GRAD).items()}
        return {
            name: read[id(parameter)] if id(parameter) in read else parameter.grad.detach().to("cpu", copy=True)
            for name, parameter in engine.module.named_parameters()
            if parameter.grad is not None
        }


def load_weights(engine: Engine, given: Mapping[str, Any], strict: bool) -> _IncompatibleKeys:
    """Everything is checked before anything is changed."""
    with engine.agreement.lock, torch.no_grad():
        engine.meet()
        own = engine.module.state_dict(keep_vars=True)
        if given and not own.keys() & given.keys() and all(key.startswith("module.") for key in given):
            given = {key.removeprefix("module."): value for key, value in given.items()}  # Saved from DDP.
        slots = {id(slot.parameter): slot for slot in engine.slots}
        covered = {id(own[key]) for key in given if key in own and id(own[key]) in slots}  # One name of a tie will do.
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
            if (slot := slots.get(id(own[key]))) is not None:
                engine.access.put(slot, WEIGHT, slot.flattened(given[key].detach()))
                torch.autograd.graph.increment_version(slot.parameter)
        engine.module.load_state_dict({key: given[key] for key in shared if id(own[key]) not in slots}, strict=False)
        engine.meet()
        return _IncompatibleKeys(missing, unexpected)
