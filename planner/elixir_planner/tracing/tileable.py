"""Finds what can run in token tiles, and traces the step with it tiled.

The plain trace gives the candidates: a module whose matrix product is the last before a cross-entropy, and modules
that run only operators which can be token-wise. A second trace runs the tiling code on them. That code follows the
dataflow, so what it really tiled there is what the plan records.
"""

import bisect
import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from elixir_planner.plan.schema import TiledModule
from elixir_planner.tiling.apply import apply_tiling
from elixir_planner.tiling.independence import may_be_tokenwise
from elixir_planner.tiling.tokenwise import PROBE_TOKENS, TiledPart
from elixir_planner.utils.dynamo_compat import Compile
from elixir_planner.utils.state.replay import BlockRecord

from .ir import Call, Storage, Trace
from .recorder import active_recorder
from .step_runner import Override

_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
_PRODUCTS = ("mm", "addmm", "bmm")
# The host's work for a tiled part, in operator launches, beyond that for its operators.
_PART_LAUNCHES = 60.0  # Recording its state, in each call.
_PROBE_LAUNCHES = 12.0  # Following the probe's dataflow, in each call and for each operator.
_TILE_LAUNCHES = 14.0  # The checkpoint, each time that a tile runs.
_SAVE_LAUNCHES = 3.0  # Likewise, its hooks for what each operator saves.
_WEIGHT_LAUNCHES = 4.0  # Likewise, for each weight. It is taken to be lazy, as it is when memory is short.
Tracer = Callable[[Sequence[Override]], Trace]  # Traces the step with these overrides.


class Candidate(NamedTuple):
    """`size_bytes` is that of a head's logits, or of a part's inner activations."""

    name: str
    tokens: int
    size_bytes: int


def _born_between(trace: Trace, start: int, stop: int) -> list[Storage]:
    first, last = (bisect.bisect_left(trace.storages, tick, key=lambda each: each.born) for tick in (start, stop))
    return trace.storages[first:last]


def _loss_ticks(trace: Trace) -> list[int]:
    return [tick for tick, op in enumerate(trace.ops) if op.name in _LOSSES]


def find_heads(trace: Trace) -> list[Candidate]:
    """A head is a submodule that runs one matrix product."""
    products = [tick for tick, op in enumerate(trace.ops) if op.name in _PRODUCTS]
    heads: dict[str, Candidate] = {}
    for loss in _loss_ticks(trace):
        for tick in products[: bisect.bisect_left(products, loss)][-1:]:
            call, made = trace.calls[trace.ops[tick].call], _born_between(trace, tick, tick + 1)
            if call.name and made and sum(op.name in _PRODUCTS for op in trace.ops[call.start : call.stop]) == 1:
                heads[call.name] = Candidate(call.name, math.prod(made[-1].shape[:-1]), made[-1].size_bytes)
    return list(heads.values())


def find_parts(trace: Trace) -> list[Candidate]:
    """A part has one input, and inner activations that are at least as large. Parts may contain each other."""
    unfit = {name for name in {op.name for op in trace.ops if op.kind != "view"} if not may_be_tokenwise(name)}
    parts: dict[str, Candidate] = {}
    for call in trace.calls[1:]:
        if call.in_backward or len(call.inputs) != 1 or not unfit.isdisjoint(_operators(trace, call)):
            continue
        if call.replayable_until < len(trace.ops):  # As when the block adds to the part's input in place.
            continue
        inp = trace.storages[call.inputs[0]]
        inner = sum(each.size_bytes for each in _born_between(trace, call.start, call.stop) if each.died <= call.stop)
        if inner >= inp.size_bytes:
            parts[call.name] = Candidate(call.name, math.prod(inp.shape[:-1]), inner)
    return list(parts.values())


def _operators(trace: Trace, call: Call) -> set[str]:
    """Apart from copies, which depend on layouts and on autocast's cache."""
    names = {op.name for op in trace.ops[call.start : call.stop] if op.kind != "view"}
    return names - {"clone", "_to_copy"}


def _kernel_count(trace: Trace, call: Call) -> int:
    return sum(op.kind != "view" for op in trace.ops[call.start : call.stop])


def _host_generators() -> object:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


def _charge(launches: float) -> None:
    for op in active_recorder().trace.ops[-1:]:
        op.extra_launches += launches


class _TriedPart(TiledPart):
    """Makes the checks that a step has no time for, and adds its name to `tiled` if it passes them.

    `call` is the part's on the whole sample, in the `plain` trace. On a few tokens it must take the same path, and its
    constants must not depend on how many there are. It also adds the host's work for the tiles to the trace.
    """

    def __init__(self, module: nn.Module, planned: TiledModule, plain: Trace, call: Call, tiled: set[str]) -> None:
        super().__init__(module, planned.tokens)
        self._name, self._operators, self._tiled = planned.name, _operators(plain, call), tiled
        kernels, weights = _kernel_count(plain, call), len(list(module.parameters()))
        self._call_launches = _PART_LAUNCHES + _PROBE_LAUNCHES * kernels
        self._run_launches = _TILE_LAUNCHES + _SAVE_LAUNCHES * kernels + _WEIGHT_LAUNCHES * weights

    def _run_in_tiles(self, inp: torch.Tensor) -> object:
        _charge(self._call_launches)
        return super()._run_in_tiles(inp)

    def _run(self, tile: torch.Tensor) -> torch.Tensor:
        _charge(self._run_launches)  # Not afterwards, since a recomputation stops early.
        return super()._run(tile)

    def _is_tokenwise(self, inp: torch.Tensor, record: BlockRecord) -> bool:
        if self._name in self._tiled:
            return super()._is_tokenwise(inp, record)
        generators = _host_generators()
        _charge(-self._run_launches)  # A step has only one of these two probes.
        signature = self._probe(inp, (*[1] * (inp.dim() - 2), PROBE_TOKENS), record)
        if signature is None or signature != self._probe(inp, tuple(range(2, inp.dim() + 1)), record):
            return False
        if generators == _host_generators() and self._operators <= {name for name, *_ in signature}:
            self._tiled.add(self._name)
        return self._name in self._tiled


def trace_tiled(plain: Trace, wanted: Sequence[TiledModule], tracer: Tracer, compile: Compile) -> Trace | None:
    """The trace with as many of the `wanted` modules tiled as allow it, or None if none does."""
    heads, parts = [each for each in wanted if each.kind == "head"], [each for each in wanted if each.kind != "head"]
    calls, tiled = {call.name: call for call in plain.calls if not call.in_backward}, set[str]()

    def install(model: nn.Module) -> None:
        tiled.clear()
        apply_tiling(model, heads, compile)
        for part in parts:
            _TriedPart(model.get_submodule(part.name), part, plain, calls[part.name], tiled)

    trace = tracer([install])
    if heads and len(_loss_ticks(trace)) == len(_loss_ticks(plain)):  # Every loss read its logits after all.
        return trace_tiled(plain, parts, tracer, compile) if parts else None
    trace.tiled = (*heads, *(part for part in parts if part.name in tiled))
    trace.last_output_bytes = _last_output_bytes(trace, {head.name for head in heads})
    return trace if trace.tiled else None


def _last_output_bytes(trace: Trace, heads: set[str]) -> int:
    """A loop that holds its output through backward holds it until the next forward pass returns.

    Deferred logits keep the head's input and a copy of its weight, so that pass must have room for those too.
    """
    calls = [call for call in trace.calls if call.name in heads and not call.in_backward]
    held = [trace.storages[number] for call in calls for number in call.inputs]
    held += [storage for call in calls for storage in _born_between(trace, call.start, call.stop)]
    return sum(storage.size_bytes for storage in held if storage.died >= len(trace.ops))
