"""Measures an optimizer that needs whole parameters, by letting a copy of it take two steps.

The steps run on the meta device, so they take no memory. Some optimizers fail there, and those run on the CPU. If the
model is large, they get smaller parameters, and the figures are scaled up.
"""

import copy
import random
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.flop_counter import flop_registry

from elixir_planner.errors import ElixirError, one_line
from elixir_planner.plan.storage import WholeStep
from elixir_planner.utils.dtypes import state_dtype
from elixir_planner.utils.torch_compat import (
    TorchDispatchMode,
    tensors_of,
    tree_map_only,
)

from .copies import full_name, run_step
from .global_state import GlobalState
from .stand_ins import MemoryWatch, is_plain, shardable_keys, standing_in

_MAX_REAL_NUMEL = 2**23
_SHRUNK_SIZE = 64  # Of each dimension. A matrix then has the 4,096 elements from which libraries quantise state.
_MAX_OPERATORS = 20_000  # For each parameter. A loop that waits for a value never ends on the meta device.
_CONVERSION_BYTES = 16  # For each element of a tile: the runtime's temporaries while it joins and splits masters.
_TILE_NUMEL = 2**22


class WholeNeeds(NamedTuple):
    slots: dict[int, int]  # By the id of each parameter.
    kept_bytes: int  # State that fits no slot, and stays whole on every device.
    scratch_bytes: int  # Beyond that, during a step: the parameters that are gathered, and the temporaries.
    step: WholeStep


class _NoStorage(Exception):
    """The optimizer keeps its state in a form of its own."""


class _Meter(TorchDispatchMode):
    def __init__(self, max_operators: int) -> None:
        super().__init__()
        self.work, self._max_operators = Counter[str](), max_operators
        self.live_bytes = self.peak_bytes = self.gathered_bytes = 0
        # For the storage of a master, a gradient or a slot: the id of its parameter, and all of that one's bytes.
        self.homes = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]]()
        self._counted = weakref.WeakSet[torch.UntypedStorage]()

    def _forget(self, size_bytes: int) -> None:
        self.live_bytes -= size_bytes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "c10d":
            raise ElixirError("it runs collectives of its own. Use its version for a single process")
        inputs = list(filter(is_plain, tensors_of(*args, *kwargs.values())))
        self.work["operators"] += len(args[0]) if name.startswith("_foreach_") else 1
        if self.work["operators"] > self._max_operators:
            raise ElixirError("its step does not end")
        if name == "_local_scalar_dense" and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        result = func(*args, **kwargs)
        outputs = list(filter(is_plain, tensors_of(result)))
        self._count_memory(inputs, outputs, is_together=not name.startswith("_foreach_"))
        if not func.is_view:
            self.work["traffic"] += sum(tensor.nbytes for tensor in inputs + outputs)
        if func.overloadpacket in flop_registry:
            flops = flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
            self.work["half" if inputs[0].element_size() == 2 else "float"] += flops
        return result

    def _count_memory(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor], is_together: bool) -> None:
        read = {tensor.untyped_storage() for tensor in inputs}
        sizes = dict(self.homes[storage] for storage in read if storage in self.homes).values()
        self.gathered_bytes = max(self.gathered_bytes, sum(sizes) if is_together else max(sizes, default=0))
        for storage in {tensor.untyped_storage() for tensor in outputs} - read:
            if storage not in self._counted:
                weakref.finalize(storage, self._forget, storage.nbytes())
                self._counted.add(storage)
                self.live_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


@contextmanager
def _leaving_no_mark(kind: type) -> Iterator[None]:
    variables, python, numpy = GlobalState(kind), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        variables.restore()
        random.setstate(python)
        np.random.set_state(numpy)


def _copy_of(optimizer: Optimizer, entries: dict[Any, Any], parameters: list[torch.Tensor]) -> Optimizer:
    """With the same parameters, but attributes and groups of its own. So has each optimizer that it holds.

    `deepcopy` alone would keep only an optimizer's defaults, groups and state.
    """
    memo: dict[int, Any] = {id(parameter): parameter for parameter in parameters} | {id(optimizer.state): entries}
    attributes, pending = dict[Optimizer, dict[str, Any]](), [optimizer]
    while pending:
        if id(each := pending.pop()) not in memo:
            memo[id(each)] = trial = object.__new__(type(each))
            own = attributes[trial] = {name: v for name, v in vars(each).items() if name != "step"}
            memo |= {id(v): v for name, v in own.items() if isinstance(v, nn.Module) or name.startswith("_optimizer_")}
            pending += _optimizers_among(own.values())
    for trial, own in attributes.items():
        vars(trial).update(copy.deepcopy(own, memo))
    return next(iter(attributes))


def _optimizers_among(values: Iterable[Any]) -> list[Optimizer]:
    """Also those in a list, a tuple or a dict."""
    groups = (v.values() if isinstance(v, dict) else v if isinstance(v, list | tuple) else [v] for v in values)
    return [item for group in groups for item in group if isinstance(item, Optimizer)]


def _try(optimizer: Optimizer, parameters: list[torch.Tensor], device: str, most: int | None) -> WholeNeeds:
    """`most` limits the size of each dimension."""

    def like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        shape = [min(size, most or size) for size in tensor.shape]
        return torch.rand(shape, device=device).add_(0.5).to(dtype)

    def like_state(tensor: torch.Tensor) -> torch.Tensor:
        return like(tensor, state_dtype(tensor.dtype) if tensor.is_floating_point() else tensor.dtype)

    entries: dict[Any, Any] = defaultdict(dict)
    for key, entry in optimizer.state.items():
        entries[key] = tree_map_only(
            torch.Tensor,
            lambda t: like_state(t) if t.dim() else t.to("cpu", copy=True),
            dict(entry) if torch.is_tensor(key) else entry,
        )
    trial, trained = _copy_of(optimizer, entries, parameters), [p for p in parameters if p.requires_grad]
    numel, largest = sum(p.numel() for p in trained) or 1, max((p.numel() for p in trained), default=1)
    pairs = [(p, nn.Parameter(like(p, state_dtype(p.dtype)), p.requires_grad)) for p in parameters]
    meter = _Meter(_MAX_OPERATORS * len(parameters))
    attributes = [dict(vars(p)) for p in parameters]
    try:
        with standing_in(pairs):
            for p in trained:
                p.grad = like(p, p.dtype)
            with meter, MemoryWatch(len):
                run_step(trial)
            for p in trained:
                _refuse_subclasses(trial.state[p])
                p.grad = like(p, p.dtype) if p.grad is None else p.grad
                tensors = [
                    p,
                    p.grad,
                    *(trial.state[p][key] for key in shardable_keys(trial.state[p], p.shape, p.dtype)),
                ]
                meter.homes.update({tensor.untyped_storage(): (id(p), len(tensors) * p.nbytes) for tensor in tensors})
            meter.work.clear()
            meter.peak_bytes = between_bytes = meter.live_bytes
            with meter, MemoryWatch(len):
                run_step(trial)
            slots = {id(p): len(shardable_keys(trial.state[p], p.shape, p.dtype)) for p in trained}
            tried_numel = sum(p.numel() for p in trained) or 1
            growth = largest / max((p.numel() for p in trained), default=1)
            kept_bytes = _kept_bytes(trial, trained, meter)
    finally:
        for p, before in zip(parameters, attributes, strict=True):
            vars(p).clear()
            vars(p).update(before)
    scratch_bytes = (meter.gathered_bytes + meter.peak_bytes - between_bytes) * growth
    scratch_bytes += _CONVERSION_BYTES * min(largest, _TILE_NUMEL)
    half, single, traffic = (meter.work[name] / tried_numel for name in ("half", "float", "traffic"))
    step = WholeStep(half, single, traffic, meter.work["operators"] / (len(trained) or 1))
    return WholeNeeds(slots, int(kept_bytes * numel / tried_numel), int(scratch_bytes), step)


def _refuse_subclasses(entry: dict[str, Any]) -> None:
    """Such as torchao's 4-bit state. It would train, until the first checkpoint failed."""
    for key, value in entry.items():
        if isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, nn.Parameter):
            raise _NoStorage(f"its state {key!r} is of the class {type(value).__name__}, which no checkpoint can hold")


def _kept_bytes(trial: Optimizer, trained: list[torch.Tensor], meter: _Meter) -> int:
    """What the steps have allocated and still hold, once all that would lie in the shards is gone."""
    for p in trained:
        for key in shardable_keys(trial.state[p], p.shape, p.dtype):
            del trial.state[p][key]
        p.grad, p.data = None, p.new_empty(0)
    return meter.live_bytes


def whole_needs(optimizer: Optimizer) -> WholeNeeds:
    """Refuses an optimizer that cannot step on whole parameters either."""
    try:
        if getattr(optimizer, "is_paged", False):  # CUDA's managed memory, which PyTorch's allocator does not see.
            raise _NoStorage("it keeps its state in paged memory, which no plan can count")
        return _measure(optimizer)
    except _NoStorage as reason:
        raise ElixirError(
            f"{full_name(type(optimizer))} cannot be sharded: {reason}. "
            "Use its version with plain state, or AdamW8bit of bitsandbytes or torchao"
        ) from None


def _measure(optimizer: Optimizer) -> WholeNeeds:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    most = _SHRUNK_SIZE if sum(p.numel() for p in parameters) > _MAX_REAL_NUMEL else None
    for device, limit in (("meta", None), ("cpu", most)):
        try:
            with _leaving_no_mark(type(optimizer)), torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
                return _try(optimizer, parameters, device, limit)
        except _NoStorage:
            raise
        except Exception as error:
            failure = error
    reason = (
        failure
        if isinstance(failure, ElixirError)
        else f"a trial step fails ({type(failure).__name__}: {one_line(failure)})"
    )
    raise ElixirError(
        f"{full_name(type(optimizer))} cannot be sharded: {reason}. "
        "Use an optimizer that steps once from dense gradients, with torch's operators and no closure"
    ) from failure
