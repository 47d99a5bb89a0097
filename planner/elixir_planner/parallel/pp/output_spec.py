"""Describes what a unit returns as JSON, so that a stage that skips the unit can return something of the same form."""

from typing import Any

import torch

from .remote_tensor import RemoteTensor, meta_of


class NotPlain(Exception):
    """An output holds an object that no other stage could make again."""


def output_spec(value: Any, seen: list[Any]) -> Any:
    """An output as JSON, with a `TensorMeta` for each tensor. An object that is in `seen` becomes a reference."""
    if value is None:
        return None
    if type(value) in (tuple, list):
        return [type(value).__name__, [output_spec(item, seen) for item in value]]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return ["dict", {key: output_spec(item, seen) for key, item in value.items()}]
    if not isinstance(value, int | float | str):  # Two of these may be the same object by chance.
        for position, earlier in enumerate(seen):
            if earlier is value:
                return ["same", position]
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        raise NotPlain(type(value).__name__)
    seen.append(value)
    return ["tensor", meta_of(value)]


def from_output_spec(spec: Any, seen: list[Any], device: torch.device, source: str) -> Any:
    """The output that `output_spec` described, with a `RemoteTensor` for each of its tensors."""
    if spec is None:
        return None
    kind, content = spec
    if kind == "tensor":
        seen.append(RemoteTensor(content, device, source))
        return seen[-1]
    if kind == "dict":
        return {key: from_output_spec(item, seen, device, source) for key, item in content.items()}
    if kind == "same":
        return seen[content]
    return (tuple if kind == "tuple" else list)(from_output_spec(item, seen, device, source) for item in content)
