"""Follows sharded results through a traced forward pass, and decides each linear layer's split when it first runs.

The probe shards the result of each column layer, and lets the real rules of `parallel.tp` carry it on. If it reaches
another linear layer, the two are paired. If an operator gathers it first, the probe notes which operator that was.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.parallel.tp.matmul_rules import PRODUCTS, Linear, as_linear
from elixir_planner.parallel.tp.redistribute import TensorCollectives
from elixir_planner.parallel.tp.tensor import SplitTensor, cuts_of, full_tensor, local_shard, name_of, wrap
from elixir_planner.plan.mesh import Cut, Cuts
from elixir_planner.solver.mesh_config import SplitKind
from elixir_planner.tracing.recorder import Recorder
from elixir_planner.utils.torch_compat import (
    custom_function_of,
    multi_head_attention,
    saved_tensor_hooks,
    storage_id,
    tensors_of,
    tree_map_only,
)

from .observe import Step

THIN_WIDTH, _THIN_RATIO = 64, 8  # An adapter or a router, on which a collective costs more than it saves.


@dataclass
class ProbedLayer:
    """What is known of one weight matrix. `outputs` is the dimension of it that has the layer's outputs."""

    shape: tuple[int, ...]
    outputs: int
    kind: SplitKind = "replicate"
    groups: int = 1
    bias: str | None = None
    reason: str = ""
    is_paired: bool = False  # Its split result reaches a row split.
    gathered_by: str = ""  # The operator that needed its full result before that.

    @property
    def is_thin(self) -> bool:
        return min(self.shape) <= min(THIN_WIDTH, max(self.shape) // _THIN_RATIO, math.isqrt(max(self.shape)))

    def cuts(self, kind: SplitKind, sizes: tuple[int, int]) -> Cuts | None:
        """None if the weight does not divide."""
        dim = self.outputs if kind == "column" else 1 - self.outputs
        if self.shape[dim] % (sizes[0] * self.groups) or self.shape[1 - dim] % sizes[1]:
            return None
        return Cut(dim, self.groups), Cut(1 - dim) if sizes[1] > 1 else None


class _CountingCollectives(TensorCollectives):
    gatherings = 0

    def all_gather(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        self.gatherings += 1
        return super().all_gather(tensor, axis)


class SplitProbe(TorchFunctionMode):
    """Watches one forward pass. The weights stay unsharded, and only results are split."""

    def __init__(
        self, model: nn.Module, sizes: tuple[int, int], overrides: Mapping[str, SplitKind], groups: dict[str, int]
    ) -> None:
        super().__init__()
        self._sizes, self._overrides, self._groups, self._collectives = (
            sizes,
            overrides,
            groups,
            _CountingCollectives(sizes),
        )
        self._weights = {storage_id(p): (name, p) for name, p in model.named_parameters()}
        self._sources = WeakIdKeyDictionary()  # For each split tensor, the layers that it comes from.
        self._checkpoints = WeakIdKeyDictionary()  # And the checkpoint in which it was made.
        self.layers: dict[str, ProbedLayer] = {}
        self.tables: set[str] = set()
        self.other_uses: dict[str, str] = {}

    def _weight(self, tensor: Any, dims: int) -> tuple[str, Any] | None:
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, SplitTensor) or tensor.layout != torch.strided:
            return None
        found = self._weights.get(storage_id(tensor))
        return found if found and found[1].dim() == dims else None

    def run(self, step: Step, recorder: Recorder, inp: Any) -> "SplitProbe":
        self._ops, self._covered = recorder.trace.ops, set[int]()
        with self:
            losses = step.losses(inp)
        custom = _given_to_custom_functions(losses)
        self.other_uses = {name: "a custom autograd function" for name, p in self._weights.values() if id(p) in custom}
        for op in (op for tick, op in enumerate(self._ops) if tick not in self._covered):
            self.other_uses.update({recorder.trace.weights[index].name: op.name for index in op.uses})
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, start = kwargs or {}, name_of(func), len(self._ops)
        tensors = tensors_of(*args, *kwargs.values())
        for tensor in (t for t in tensors if t in self._sources and self._checkpoints[t] != saved_tensor_hooks()):
            self._note_gathering(self._sources[tensor], "a checkpoint")  # It would save the full tensor.
        if func is not torch.autograd.grad and any(map(self._is_gathered, tensors)):
            args, kwargs = tree_map_only(
                SplitTensor, lambda t: full_tensor(t) if self._is_gathered(t) else t, (args, kwargs)
            )
        if func is functional.multi_head_attention_forward:
            with self:
                return multi_head_attention(*args, **kwargs)
        if name in PRODUCTS and (linear := as_linear(func, args, kwargs)) and (used := self._weight(linear.weight, 2)):
            result = self._multiply(linear, *used)
        elif func is functional.embedding and (table := self._weight(args[1], 2)) and not kwargs["max_norm"]:
            self.tables.add(table[0])
            result = func(*args, **kwargs)
        else:
            return self._follow(func, args, kwargs)
        self._covered.update(range(start, len(self._ops)))
        return result

    def _is_gathered(self, tensor: torch.Tensor) -> bool:
        """Its layers will give full results, so it must not lead later ones to row splits."""
        return tensor in self._sources and all(self.layers[source].gathered_by for source in self._sources[tensor])

    def _note_gathering(self, sources: set[str], cause: str) -> None:
        for layer in (self.layers[source] for source in sources):
            layer.gathered_by = layer.gathered_by or ("" if layer.is_paired else cause)

    def _follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        before, result = self._collectives.gatherings, func(*args, **kwargs)
        if not (sources := {name for t in tensors_of(*args, *kwargs.values()) for name in self._sources.get(t, ())}):
            return result
        if self._collectives.gatherings > before:
            self._note_gathering(sources, name_of(func))
        for tensor in (tensor for tensor in tensors_of(result) if any(cuts_of(tensor))):
            self._sources[tensor], self._checkpoints[tensor] = sources, saved_tensor_hooks()
        has_copy = any(isinstance(tensor, SplitTensor) and not any(tensor.cuts) for tensor in tensors_of(result))
        return tree_map_only(SplitTensor, lambda tensor: tensor.local.clone(), result) if has_copy else result

    def _multiply(self, linear: Linear, name: str, stored: torch.Tensor) -> torch.Tensor:
        x, weight, bias = linear
        arriving = cut if (cut := cuts_of(x)[0]) and cut.dim == x.dim() - 1 else None
        if name not in self.layers:
            self.layers[name] = layer = ProbedLayer(tuple(stored.shape), int(weight.stride() != stored.stride()))
            layer.bias = (self._weight(bias, 1) or (None,))[0]
            self._decide(name, layer, len(weight), arriving)
        layer = self.layers[name]
        if arriving and layer.kind != "column":
            for source in self._sources.get(x, ()):
                self.layers[source].is_paired = True
        result = functional.linear(full_tensor(x), weight, bias)
        groups, rest = divmod(layer.groups * len(weight), layer.shape[layer.outputs])
        if layer.kind == "column" and not rest:
            cuts = (Cut(x.dim() - 1, groups), None)
            result = wrap(local_shard(result, self._collectives, cuts), cuts, self._collectives)
            self._sources[result], self._checkpoints[result] = {name}, saved_tensor_hooks()
        return result

    def _decide(self, name: str, layer: ProbedLayer, used_outputs: int, arriving: Cut | None) -> None:
        outputs, inputs = layer.shape[layer.outputs], layer.shape[1 - layer.outputs]
        override = self._overrides.get(name)
        groups: dict[SplitKind, list[int]] = {
            "column": [math.lcm(self._groups.get(name, 1), outputs // math.gcd(outputs, used_outputs)), 1],
            "row": [arriving.groups if arriving else 1],
            "replicate": [],
        }
        kinds: list[SplitKind]
        if override:
            kinds = [override]
        elif arriving:
            kinds = ["row"]
        else:  # A row split that does not narrow its input would cost more in its all-reduce than it saves.
            kinds = ["column", "row"] if outputs <= inputs else ["column"]
        if not (override or arriving) and layer.is_thin and outputs < inputs and self._sizes[1] == 1:
            layer.reason = "it is too thin to gain from a split"
            return
        for kind in kinds:
            for layer.groups in groups[kind]:
                if layer.cuts(kind, self._sizes):
                    layer.kind = kind
                    return
        layer.reason = "splits says so" if override == "replicate" else "its shape does not divide"


def run_probe(
    step: Step,
    sizes: tuple[int, int],
    overrides: Mapping[str, SplitKind],
    groups: dict[str, int],
    recorder: Recorder,
    inp: Any,
) -> SplitProbe:
    return SplitProbe(step.model, sizes, overrides, groups).run(step, recorder, inp)


def _given_to_custom_functions(losses: list[torch.Tensor]) -> set[int]:
    """The ids of the weights whose gradients come from the user's own backward code."""
    found, seen, pending = set[int](), set[Any](), list[Any]([loss.grad_fn for loss in losses])
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following := [each for each, _ in node.next_functions])
            if (function := custom_function_of(node)) and function.__module__ != TensorCollectives.__module__:
                found.update(id(each.variable) for each in following if hasattr(each, "variable"))
    return found
