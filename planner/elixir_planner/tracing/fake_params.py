"""Puts fakes in the place of a model's weights, and private copies in the place of its other tensors.

The caller restores the modules' attributes afterwards.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.step import cast_dtype
from elixir_planner.plan.placement import ALIGN_BYTES
from elixir_planner.utils.pytree import map_tensors
from elixir_planner.utils.units import round_up

from .fake_mode import MAX_REAL_NUMEL, FakeRunner
from .recorder import Recorder

_REGISTRIES = ("_parameters", "_buffers", "_modules")


class KeepsOwnDtype(Exception):
    """The model casts these weights back in forward, as a router does to stay in fp32."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


def traced_copy(tensor: torch.Tensor, dtype: torch.dtype, fake_runner: FakeRunner) -> torch.Tensor:
    """A private copy on the CPU if its values may matter, else a fake."""
    if tensor.is_meta or (tensor.is_floating_point() and tensor.numel() > MAX_REAL_NUMEL // 16):
        if tensor.is_floating_point() or tensor.is_complex():
            return fake_runner.like(tensor, dtype).requires_grad_(tensor.requires_grad)
        return torch.zeros(tensor.shape, dtype=dtype, device="cpu")
    return tensor.detach().to("cpu", dtype, copy=True).requires_grad_(tensor.requires_grad)


def swap_tensors(model: nn.Module, recorder: Recorder, precision: str | None) -> None:
    trace, swapped = recorder.trace, dict[int, torch.Tensor]()
    own: dict[int, tuple[str, torch.dtype]] = {}
    for index, (parameter, weight) in enumerate(zip(model.parameters(), trace.weights, strict=True)):
        swapped[id(parameter)] = fake = nn.Parameter(
            recorder.fake_runner.like(parameter, weight.dtype), weight.trainable
        )
        vars(fake).update({key: value for key, value in vars(parameter).items() if not hasattr(fake, key)})
        own[id(fake)] = weight.name, parameter.dtype
        recorder.add_weight(index, fake, parameter)
    for name, buffer in model.named_buffers():
        wanted = cast_dtype(buffer, precision)
        dtype = wanted if name in trace.cast_buffers else buffer.dtype
        swapped[id(buffer)] = copy = traced_copy(buffer, dtype, recorder.fake_runner)
        recorder.add_buffer(copy)
        trace.buffer_bytes += round_up(copy.numel() * copy.element_size(), ALIGN_BYTES)
        if copy.dtype != wanted:
            recorder.buffer_dtypes.add(name, copy, wanted)

    def swap(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in swapped:
            if id(tensor._base) in swapped:
                base = swapped[id(tensor._base)]
                return base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            swapped[id(tensor)] = traced_copy(tensor, tensor.dtype, recorder.fake_runner)
        return swapped[id(tensor)]

    for module in model.modules():
        registries: tuple[Any, ...] = (module._parameters, module._buffers)
        for registry in registries:
            registry.update({name: swapped[id(held)] for name, held in registry.items() if held is not None})
        for name, value in vars(module).items():  # Weights and views of them that a layer holds by itself.
            if isinstance(value, torch.Tensor | list | tuple | dict) and name not in _REGISTRIES:
                vars(module)[name] = map_tensors(value, swap)
        vars(module)["_apply"] = MethodType(lambda self, *args, **kwargs: _convert(self, own, *args, **kwargs), module)


def _convert(
    module: nn.Module,
    own: dict[int, tuple[str, torch.dtype]],
    change: Callable[[torch.Tensor], torch.Tensor],
    recurse: bool = True,
) -> nn.Module:
    """`module.to(...)` during the step. A plan has one dtype for each weight, so none may really change."""
    kept = set()
    for parameter in module.parameters(recurse):
        wanted = change(torch.empty(0, dtype=parameter.dtype)).dtype
        if wanted != parameter.dtype and id(parameter) in own:
            name, dtype = own[id(parameter)]
            if wanted != dtype:
                raise ElixirError(
                    f"the model casts {name} from {dtype} to {wanted} while it runs, and a plan fixes each weight's "
                    "dtype. Cast that layer once, before search()"
                )
            kept.add(name)
    if kept:
        raise KeepsOwnDtype(kept)
    for owner in module.modules() if recurse else [module]:
        owner._buffers.update({name: change(held) for name, held in owner._buffers.items() if held is not None})
    return module
