"""Picks the split of each weight, by following split results through a traced forward pass.

A linear layer whose input arrives split gets a row split, which ends the stretch with one sum. Any other gets a
column split, which starts one. That pairs up the layers of an MLP or of attention, whatever they are called.
"""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.tp.matmul_rules import PRODUCTS, Linear, as_linear
from elixir_planner.parallel.tp.redistribute import TensorCollectives
from elixir_planner.parallel.tp.tensor import SplitTensor, cuts_of, full_tensor, local_shard, name_of, wrap
from elixir_planner.plan.mesh import Cut, Cuts, Replica, WeightSplit
from elixir_planner.solver.mesh_config import Pin, Pins
from elixir_planner.tracing.recorder import Recorder
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.torch_compat import (
    custom_function_of,
    multi_head_attention,
    saved_tensor_hooks,
    storage_id,
    tensors_of,
    tree_map_only,
)

from .observe import Step

_TAKING_APART = (
    "view",
    "reshape",
    "unflatten",
    "split",
    "chunk",
    "split_with_sizes",
    "unbind",
    "__getitem__",
    "narrow",
)
_THIN_WIDTH, _THIN_RATIO = 64, 8  # An adapter or a router, on which a collective costs more than it saves.
_TALL_RATIO = 4  # A vocabulary, unlike a table of positions.


@dataclass
class _Layer:
    """`outputs` is the dimension of the stored weight that has the layer's outputs."""

    shape: tuple[int, ...]
    outputs: int
    kind: Pin = "replicate"
    groups: int = 1
    bias: str | None = None
    reason: str = ""
    is_paired: bool = False  # Its split result reaches a row split.
    gathered_by: str = ""  # The operator that needed its result whole before that.

    @property
    def is_thin(self) -> bool:
        return min(self.shape) <= min(_THIN_WIDTH, max(self.shape) // _THIN_RATIO, math.isqrt(max(self.shape)))

    def cuts(self, kind: Pin, sizes: tuple[int, int]) -> Cuts | None:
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


class _Probe(TorchFunctionMode):
    """Weights stay whole here. Only results are split, to see how far the rules carry them."""

    def __init__(self, model: nn.Module, sizes: tuple[int, int], pins: dict[str, Pin], groups: dict[str, int]) -> None:
        super().__init__()
        self._sizes, self._pins, self._groups, self._collectives = sizes, pins, groups, _CountingCollectives(sizes)
        self._weights = {storage_id(p): (name, p) for name, p in model.named_parameters()}
        self._sources: Any = WeakIdKeyDictionary()  # For each split tensor, the layers that it comes from.
        self._checkpoints: Any = WeakIdKeyDictionary()  # And the checkpoint in which it was made.
        self.layers: dict[str, _Layer] = {}
        self.tables: set[str] = set()
        self.other_uses: dict[str, str] = {}

    def _weight(self, tensor: Any, dims: int) -> tuple[str, Any] | None:
        if not isinstance(tensor, torch.Tensor) or isinstance(tensor, SplitTensor) or tensor.layout != torch.strided:
            return None
        found = self._weights.get(storage_id(tensor))
        return found if found and found[1].dim() == dims else None

    def run(self, step: Step, recorder: Recorder, inp: Any) -> "_Probe":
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
            self._note_gathering(self._sources[tensor], "a checkpoint")  # It would save the tensor whole.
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
        """Its layers will give whole results, so it must not lead later ones to row splits."""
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
            self.layers[name] = layer = _Layer(tuple(stored.shape), int(weight.stride() != stored.stride()))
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

    def _decide(self, name: str, layer: _Layer, used_outputs: int, arriving: Cut | None) -> None:
        outputs, inputs, pin = layer.shape[layer.outputs], layer.shape[1 - layer.outputs], self._pins.get(name)
        groups: dict[Pin, list[int]] = {
            "column": [math.lcm(self._groups.get(name, 1), outputs // math.gcd(outputs, used_outputs)), 1],
            "row": [arriving.groups if arriving else 1],
            "replicate": [],
        }
        # A row split that does not narrow its input would add up more than it saves.
        kinds: list[Pin] = [pin] if pin else ["row"] if arriving else ["column", "row"][: 1 + (outputs <= inputs)]  # type: ignore[assignment]
        if not (pin or arriving) and layer.is_thin and outputs < inputs and self._sizes[1] == 1:
            layer.reason = "it is too thin to gain from a split"
            return
        for kind in kinds:
            for layer.groups in groups[kind]:
                if layer.cuts(kind, self._sizes):
                    layer.kind = kind
                    return
        layer.reason = "it is pinned so" if pin == "replicate" else "its shape does not divide"


def _probe(step: Step, sizes: tuple[int, int], pins: Any, groups: Any, recorder: Recorder, inp: Any) -> _Probe:
    return _Probe(step.model, sizes, pins, groups).run(step, recorder, inp)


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


def _held_elsewhere(model: nn.Module) -> set[str]:
    """Weights that a module keeps in a list or as a view, where a split one could not take their place."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    kept = (value for module in model.modules() for key, value in vars(module).items() if key != "_parameters")
    return {names[id(t)] for tensor in tensors_in(list(kept)) for t in (tensor, tensor._base) if id(t) in names}


def match_pins(model: nn.Module, pins: Pins) -> dict[str, Pin]:
    """The first pattern that matches any name of a weight matrix counts. A module's name stands for its weights."""
    first_names = {id(parameter): name for name, parameter in model.named_parameters() if parameter.dim() == 2}
    names = {n: first_names[id(p)] for n, p in model.named_parameters(remove_duplicate=False) if id(p) in first_names}
    matched: dict[str, Pin] = {}
    for pattern, pin in pins:
        found = [first for n, first in names.items() if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not found:
            raise ElixirError(
                f"the pattern {pattern[:100]!r} in splits matches no weight matrix. Use * and ? as in a shell, on "
                f"names such as {', '.join(list(names)[:3]) or 'those of named_parameters()'}"
            )
        matched = dict.fromkeys(found, pin) | matched
    return matched


def choose_splits(
    step: Step, sizes: tuple[int, int], pins: Pins
) -> tuple[tuple[WeightSplit, ...], tuple[Replica, ...]]:
    pinned, held = match_pins(step.model, pins), _held_elsewhere(step.model)
    barred, groups, counts = dict.fromkeys(held, "a module holds it outside its parameters"), dict[str, int](), [3, 2]
    while True:  # Each round may show weights that cannot be split, or fused ones: a query, key and value, or a pair.
        forced = {**dict.fromkeys(barred, "replicate"), **pinned}
        trace, probe = step.observe(partial(_probe, step, sizes, forced, groups))
        misled = {name for name in probe.other_uses.keys() & probe.layers.keys() if name not in forced}
        barred = {name: f"{op} uses it" for name, op in probe.other_uses.items()} | barred
        fused = [name for name, layer in probe.layers.items() if layer.gathered_by in _TAKING_APART]
        if not misled and not (fused and counts):
            break
        groups.update({} if misled else dict.fromkeys(fused, counts.pop(0)))
    splits, replicas = list[WeightSplit](), list[Replica]()
    biases = [layer.bias for layer in probe.layers.values()]
    for name, shape in ((weight.name, weight.shape) for weight in trace.weights if len(weight.shape) > 1):
        pin = pinned.get(name)
        layer = probe.layers.get(name) or _table(shape, name in probe.tables, pin, sizes)
        gathers = layer.kind == "column" and not layer.is_paired
        layer.groups = 1 if gathers else layer.groups
        if name in held or (name in barred and not (pin and (name in probe.layers or name in probe.tables))):
            layer.kind, layer.reason = "replicate", barred[name]
        elif gathers and layer.is_thin and not (pin or name in probe.tables) and sizes[1] == 1:
            layer.kind, layer.reason = "replicate", "it is too thin to gain from a split"
        if layer.kind == "replicate":
            if pin in ("row", "column"):
                raise ElixirError(
                    f"{name}, of shape {shape}, cannot have a {pin} split over {'x'.join(map(str, sizes))} ranks: "
                    f"{layer.reason}. Narrow the pattern in splits, or put one before it that says 'replicate'"
                )
            replicas.append(Replica(name, layer.reason))
        elif cuts := layer.cuts(layer.kind, sizes):
            splits.append(WeightSplit(name, layer.kind, cuts, gathers))
            along = tuple(Cut(0, cut.groups) if cut and cut.dim == layer.outputs else None for cut in cuts)
            if layer.bias and any(along) and layer.bias not in barred and biases.count(layer.bias) == 1:
                splits.append(WeightSplit(layer.bias, "bias", along))
    return tuple(splits), tuple(replicas)


def _table(shape: tuple[int, ...], is_table: bool, pin: Pin | None, sizes: tuple[int, int]) -> _Layer:
    """A weight that no linear layer uses. An embedding's rows count as outputs, as they are for a tied head."""
    layer = _Layer(shape, 0, reason="no linear layer uses it")
    if is_table:
        kind = pin or ("column" if shape[0] >= max(_TALL_RATIO * shape[1], _THIN_WIDTH) else "replicate")
        if kind == "replicate":
            layer.reason = "it is pinned so" if pin else "it is a small table"
        elif layer.cuts(kind, sizes):
            layer.kind = kind
        else:
            layer.reason = "its shape does not divide"
    return layer
