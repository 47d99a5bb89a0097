"""Picks the blocks of a model from its traced call tree: the repeated units, whatever their class.

Two calls are twins if they have the same parent and run the same operators. A stack is a call that consists mostly of
twins, which in a large module may lie some levels down, as they do in a wrapper or in one of two towers. Stacks are
opened, and so is any module that is most of the step, or that holds a tiled head, which belongs to no block. The
outermost modules that stay closed are the blocks.

A step may call a module several times, as DPO does with an adapter and without. All of its calls count towards its
share of the step, and it is opened or closed for all of them.
"""

from collections import Counter, defaultdict

import networkx as nx

from .ir import Trace

_MIN_REPEATED_OPS = 8  # Fewer make a single layer, and two alike layers are not yet a stack.
_TWIN_STACK_FRACTION = 0.9  # A repeated unit stays whole unless it is only a stack: a decoder's two attentions are not.
_LARGE_SHARE = 1 / 8  # Of the step's operators. One layer of many has less, whatever experts it holds.


def find_blocks(trace: Trace) -> list[str | None]:
    """For each call, the name of the block that it runs in, if any. Blocks do not nest."""
    calls = trace.calls
    tree = nx.DiGraph()
    tree.add_node(0)
    tree.add_edges_from((call.parent, index) for index, call in enumerate(calls) if index and not call.in_backward)
    head_names = {each.name for each in trace.tiled if each.kind == "head"}
    heads = {index for index in tree if calls[index].name in head_names}
    opened = _opened_modules(trace, tree) | {calls[index].name for head in heads for index in nx.ancestors(tree, head)}

    blocks: set[str] = set()
    pending = list(tree.successors(0))
    while pending:
        index = pending.pop()
        if tree.out_degree(index) and calls[index].name in opened:
            pending += tree.successors(index)
        elif index not in heads:
            blocks.add(calls[index].name)

    owners: list[str | None] = []
    for index, call in enumerate(calls):
        outer = owners[call.parent] if index else None
        owners.append(outer or (call.name if call.name in blocks else None))
    return owners


def _opened_modules(trace: Trace, tree: "nx.DiGraph[int]") -> set[str]:
    """The names of the stacks, and of the modules that are most of the step."""
    calls, names = trace.calls, [op.name for op in trace.ops]
    shape = {index: tuple(names[calls[index].start : calls[index].stop]) for index in tree if index}
    total = sum(len(shape[child]) for child in tree.successors(0))
    module_ops = Counter[str]()
    for index, operators in shape.items():
        module_ops[calls[index].name] += len(operators)
    # PEFT's wrapper around one layer is still a single layer, however many operators its adapter adds.
    adapted = {call.parent for call in calls if call.name.endswith(".base_layer")}

    opened: set[str] = set()
    in_twins: dict[int, int] = {}  # For each call, the operators in those of its children that have twins.
    most_in_twins: dict[int, int] = {}  # The largest such number, in the call or anywhere below it.
    for parent in nx.dfs_postorder_nodes(tree, 0):
        alike_calls, alike_modules = Counter[tuple[str, ...]](), defaultdict[tuple[str, ...], set[str]](set)
        for child in tree.successors(parent):
            if len(shape[child]) >= _MIN_REPEATED_OPS and child not in adapted:
                alike_calls[shape[child]] += 1
                alike_modules[shape[child]].add(calls[child].name)
        in_twins[parent] = sum(len(operators) * count for operators, count in alike_calls.items() if count > 1)
        most_in_twins[parent] = max([in_twins[parent], *(most_in_twins[child] for child in tree.successors(parent))])
        for child in tree.successors(parent):
            name = calls[child].name
            repeated = (most_in_twins if module_ops[name] > _LARGE_SHARE * total else in_twins)[child]
            # A module that is its own twin is a shared layer, as in ALBERT, or a network that sees several inputs.
            is_unit = len(alike_modules[shape[child]]) > 1 or (alike_calls[shape[child]] > 1 and not repeated)
            is_stack = repeated > 0 and repeated >= (_TWIN_STACK_FRACTION if is_unit else 0.5) * len(shape[child])
            if is_stack or (2 * module_ops[name] > total and not is_unit):
                opened.add(name)
    return opened
