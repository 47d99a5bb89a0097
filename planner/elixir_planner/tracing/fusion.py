"""Runs a graph of torch.compile under the recorder, and prices it as Inductor's fused kernels.

The graph itself is the real one: Dynamo and the partitioner have decided where it breaks and what it saves for
backward. Only the fusion is modelled, by Inductor's own rule. Matrix products, attention and the like are external
kernels, whose operands must lie in memory. So must a graph's outputs and the results of reductions. Any other
element-wise result is inlined: it takes no memory, and each kernel that needs it reads its sources instead.
"""

from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from elixir_planner.utils.torch_compat import storage_id, tensors_of

from .fake_mode import MAX_REAL_NUMEL
from .op_cost import launches_of, read_bytes
from .recorder import Recorder

_RANDOM = {"rand", "rand_like"}
_ELEMENT_WISE = {"convert_element_type", "_to_copy", "clone", "copy", "cat", "constant_pad_nd", "repeat", "flip"}
_ELEMENT_WISE |= {"slice_scatter", "select_scatter", "full", "full_like", "scalar_tensor", "iota", "arange", "fma"}
_ELEMENT_WISE |= {"embedding", "gather", "index", "_unsafe_index", *_RANDOM}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var", "var_mean", "prod", "any"}
# A fused kernel runs Philox's ten rounds for each random number. On an H100 that takes as long as this much arithmetic.
_RANDOM_FLOPS = 280
_GRAPH_LAUNCHES = 8.0  # The host's work to check a graph's guards and to enter it, in operator launches.


def _name(node: fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _is_huge(node: fx.Node) -> bool:
    sizes = (tensor.numel() for tensor in tensors_of(node.meta.get("val")))
    return any(isinstance(numel, int) and numel > MAX_REAL_NUMEL for numel in sizes)  # A size may be symbolic.


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False)) or _name(node) == "_unsafe_view" or _is_item(node)


def _is_item(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") == "getitem"


def _is_element_wise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or _name(node) in _ELEMENT_WISE


def _is_fusible(node: fx.Node) -> bool:
    return _is_element_wise(node) or _name(node) in _REDUCTIONS


def _inlined_nodes(graph: fx.Graph) -> set[fx.Node]:
    only_fused: set[fx.Node] = set()  # Nothing but fused kernels reads them, directly or through views.
    for node in reversed(graph.nodes):
        if all(_is_fusible(user) or (_is_view(user) and user in only_fused) for user in node.users):
            only_fused.add(node)
    return set(filter(_is_element_wise, only_fused))


def _depths(graph: fx.Graph) -> dict[fx.Node, int]:
    """The most external kernels on any path to each node. Fusible nodes of one depth can share their reads."""
    depths: dict[fx.Node, int] = {}
    for node in graph.nodes:
        is_external = node.op == "call_function" and not (_is_fusible(node) or _is_view(node))
        depths[node] = max((depths[source] for source in node.all_input_nodes), default=0) + is_external
    return depths


class FusedGraph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.inlined, self.depths = module, _inlined_nodes(module.graph), _depths(module.graph)
        # The compiled code never makes these, such as a one-hot matrix of the labels, and neither should the trace.
        self.huge = set(filter(_is_huge, self.inlined))

    def run(self, recorder: Recorder, inputs: list[Any]) -> Any:
        trace = recorder.trace
        first = len(trace.ops)
        outputs = _Run(self, recorder).boxed_run(inputs)
        if len(trace.ops) > first:
            trace.ops[first].extra_launches += _GRAPH_LAUNCHES
        return outputs


class _Run(fx.Interpreter):
    """Each node runs as usual, and what the recorder wrote for it is then corrected."""

    def __init__(self, graph: FusedGraph, recorder: Recorder) -> None:
        super().__init__(graph.module)
        self.extra_traceback = False
        self._fused, self._trace, self._runner = graph, recorder.trace, recorder.fake_runner
        self._sources: dict[fx.Node, list[torch.Tensor]] = {}  # What an inlined result keeps alive in its place.
        self._read: dict[int, set[int]] = defaultdict(set)  # For each depth, the storages that are paid for.

    def run_node(self, node: fx.Node) -> Any:
        trace = self._trace
        first_op, first_storage = len(trace.ops), len(trace.storages)
        with self._runner.without_values() if node in self._fused.huge else nullcontext():
            result = super().run_node(node)
        ops = trace.ops[first_op:]
        if node in self._fused.inlined:
            self._sources[node] = self._sources_of(node)
            for storage in trace.storages[first_storage:]:
                storage.size_bytes = 0
            for op in ops:
                op.kind, op.moved_bytes = "view", 0
            if _name(node) in _RANDOM:
                ops[-1].kind, ops[-1].flops = "float", _RANDOM_FLOPS * result.numel()
        elif _is_view(node) and node.all_input_nodes[0] in self._sources:
            self._sources[node] = self._sources[node.all_input_nodes[0]]
        elif _is_fusible(node) and ops:
            paid = self._read[self._fused.depths[node]]
            tensors = {storage_id(each): each for each in (*self._sources_of(node), *tensors_of(result))}
            ops[-1].kind, ops[-1].workspace_bytes = "dense", 0
            ops[-1].moved_bytes = sum(read_bytes(each) for key, each in tensors.items() if key not in paid)
            paid.update(tensors)
        for op in ops:
            if op.kind == "view" or node in self._fused.inlined:
                op.extra_launches -= launches_of(op)
        for finished in self.user_to_last_uses.get(node, ()):
            self._sources.pop(finished, None)
        return result

    def _sources_of(self, node: fx.Node) -> list[torch.Tensor]:
        found = (self._sources.get(each, tensors_of(self.env[each])) for each in node.all_input_nodes)
        return list({id(tensor): tensor for tensors in found for tensor in tensors}.values())
