"""Moves a model's parameters into chunks. Each stays the same Python object, so optimizers and ties hold."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from elixir_planner.modeling.step import cast_dtype
from elixir_planner.plan import Plan
from elixir_planner.utils.pytree import map_tensors
from elixir_planner.utils.torch_compat import mark_as_parameter
from elixir_runtime.comm.groups import Communicator
from elixir_runtime.memory.allocator import Allocator
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot
from elixir_runtime.utils.torch_compat import exchange

from .param_io import WEIGHT, ParamIO

MakeLazy = Callable[[ParamSlot], torch.Tensor]  # Gives a lazy tensor for a parameter's weight.


def make_flat_params(module: nn.Module, plan: Plan, rank: int, memory: Allocator) -> list[FlatParam]:
    """Allocate this rank's shard of each chunk, and give each parameter its slot. The values follow in `bind`."""
    parameters, flat_params, numbers = dict(module.named_parameters()), list[FlatParam](), itertools.count()
    for parameter in parameters.values():
        parameter.grad = None
        if parameter.is_cuda and any(chunk.placement.offloads or plan.nproc > 1 for chunk in plan.chunks):
            parameter.data = parameter.data.cpu()  # The budget has no room for a second copy.
    for index, chunk in enumerate(plan.chunks):
        flat_params.append(flat_param := FlatParam(index, chunk, rank, plan.nproc, memory))
        for member in chunk.members:
            parameter = parameters[member.name]
            meta = torch.empty_like(parameter.detach(), dtype=flat_param.dtype, device="meta")
            flat_param.slots.append(ParamSlot(next(numbers), member.name, flat_param, member.offset, meta, parameter))
    return flat_params


class Planned:
    """Marks a parameter as taken over. A pickled copy of the parameter is an ordinary one."""

    def __init__(self, parameter: torch.Tensor) -> None:
        # `torch.utils.swap_tensors` would take the parameter away from its shard. It refuses one with a weak reference.
        self._guard = weakref.ref(parameter)

    def __reduce__(self) -> Any:
        return bool, ()


def replace_data(parameter: torch.Tensor, other: torch.Tensor) -> None:
    """Make `parameter` into `other`, keeping its identity, attributes, hooks and `requires_grad`."""
    other.requires_grad_(parameter.requires_grad)
    other.__dict__ = {**vars(parameter), **vars(other), "_is_planned": Planned(parameter)}
    mark_as_parameter(other)
    exchange(parameter, other)


class View(NamedTuple):
    """A view of a parameter that a module keeps as an attribute."""

    owner: nn.Module
    name: str
    parameter: torch.Tensor
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def views_of(module: nn.Module, parameters: list[torch.Tensor]) -> list[View]:
    known = set(map(id, parameters))
    return [
        View(owner, name, base, held.shape, held.stride(), int(held.storage_offset() - base.storage_offset()))
        for owner in module.modules()
        for name, held in vars(owner).items()
        if isinstance(held, torch.Tensor) and (base := held._base) is not None and id(base) in known
    ]


def renew_views(views: list[View]) -> None:
    """After their parameters have got other data."""
    for owner, name, parameter, shape, stride, offset in views:
        with torch.enable_grad():
            vars(owner)[name] = parameter.as_strided(shape, stride, parameter.storage_offset() + offset)


def bind(
    module: nn.Module,
    slots: list[ParamSlot],
    comm: Communicator,
    device: torch.device,
    access: ParamIO,
    make_lazy: MakeLazy,
) -> list[ParamSlot]:
    """Copy rank 0's weights into the shards, freeing each original as it goes. Returns those that had no values."""
    is_meta = torch.tensor([slot.parameter.is_meta for slot in slots], dtype=torch.uint8, device="cpu")
    comm.broadcast_cpu(is_meta, 0, "wrapping the model")
    views = views_of(module, [slot.parameter for slot in slots])
    for slot, meta in zip(slots, is_meta.tolist(), strict=True):
        if not meta:
            access.put(slot, WEIGHT, _from_rank_zero(slot, comm, device))
        replace_data(
            slot.parameter, nn.Parameter(slot.alias(), False) if slot.flat_param.is_persistent else make_lazy(slot)
        )
        slot.is_bound = True
    renew_views(views)
    return list(itertools.compress(slots, is_meta.tolist()))


def _from_rank_zero(slot: ParamSlot, comm: Communicator, device: torch.device) -> torch.Tensor:
    values = slot.parameter.detach()
    if values.is_meta:
        values = torch.empty_like(values, device="cpu")
    flat = slot.flattened(values)
    if comm.size > 1:
        flat = flat.to(device)
        comm.broadcast(flat)
    return flat


def move_buffers(module: nn.Module, plan: Plan, device: torch.device) -> None:
    """Move and cast the model's buffers. A meta buffer is left for initialisation to fill."""
    cast = set(plan.cast_buffers)
    moved: dict[int, Any] = {}
    for name, buffer in module.named_buffers():
        dtype = cast_dtype(buffer, plan.precision) if name in cast else buffer.dtype
        moved[id(buffer)] = buffer.to(dtype=dtype) if buffer.is_meta else buffer.to(device, dtype)
    replace_buffers(module, moved)
    move_unregistered_tensors(module, device)


def move_unregistered_tensors(module: nn.Module, device: torch.device) -> None:
    """Some modules, such as the metrics of torchmetrics, hold tensors that only their own `to` knows of."""
    for owner in module.modules():
        if type(owner)._apply is not nn.Module._apply and next(owner.parameters(), None) is None:
            with contextlib.suppress(NotImplementedError):  # They are on the meta device.
                owner.to(device)


def replace_buffers(module: nn.Module, moved: dict[int, torch.Tensor]) -> None:
    """Put `moved[id(buffer)]` in the place of each buffer, also where a module keeps it as a plain attribute."""
    originals = list(module.buffers())  # Alive until the end, so that their ids are not reused.
    for owner in module.modules():
        owner._buffers.update({name: moved[id(held)] for name, held in owner._buffers.items() if id(held) in moved})
        for name, held in vars(owner).items():
            if isinstance(held, torch.Tensor | list | tuple):
                vars(owner)[name] = map_tensors(held, lambda tensor: moved.get(id(tensor), tensor))
    del originals


def unbind(slots: list[ParamSlot], make_lazy: MakeLazy) -> None:
    """Leave lazy tensors that hold no memory and say so when used."""
    for slot in slots:
        if slot.flat_param.is_persistent:
            try:
                replace_data(slot.parameter, make_lazy(slot))
            except RuntimeError:  # torch cannot swap a tensor that its profiler has recorded.
                slot.parameter.data = slot.parameter.new_empty(0)
