"""Picks the tensor-parallel split of each weight.

A column split shards a linear layer's outputs, and a row split its inputs. A layer whose input arrives sharded gets a
row split, which ends the sharded stretch with one all-reduce. Any other gets a column split, which starts such a
stretch. That pairs up the layers of an MLP or of attention, whatever they are called. `tp_probe` finds out what
arrives sharded.
"""

from fnmatch import fnmatchcase
from functools import partial

from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.plan.mesh import Cut, Replica, WeightSplit
from elixir_planner.solver.mesh_config import SplitKind, SplitOverrides
from elixir_planner.utils.log import log_time
from elixir_planner.utils.pytree import tensors_in

from .observe import Step
from .tp_probe import THIN_WIDTH, ProbedLayer, run_probe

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
_TALL_RATIO = 4  # A vocabulary, unlike a table of positions.


def _held_elsewhere(model: nn.Module) -> set[str]:
    """Weights that a module keeps in a list or as a view, where a split one could not take their place."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    kept = (value for module in model.modules() for key, value in vars(module).items() if key != "_parameters")
    return {names[id(t)] for tensor in tensors_in(list(kept)) for t in (tensor, tensor._base) if id(t) in names}


def match_overrides(model: nn.Module, overrides: SplitOverrides) -> dict[str, SplitKind]:
    """The first pattern that matches any name of a weight matrix counts. A module's name stands for its weights."""
    first_names = {id(parameter): name for name, parameter in model.named_parameters() if parameter.dim() == 2}
    names = {n: first_names[id(p)] for n, p in model.named_parameters(remove_duplicate=False) if id(p) in first_names}
    matched: dict[str, SplitKind] = {}
    for pattern, override in overrides:
        found = [first for n, first in names.items() if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not found:
            raise ElixirError(
                f"the pattern {pattern[:100]!r} in splits matches no weight matrix. Use * and ? as in a shell, on "
                f"names such as {', '.join(list(names)[:3]) or 'those of named_parameters()'}"
            )
        matched = dict.fromkeys(found, override) | matched
    return matched


@log_time("choosing the tensor splits")
def choose_splits(
    step: Step, sizes: tuple[int, int], overrides: SplitOverrides
) -> tuple[tuple[WeightSplit, ...], tuple[Replica, ...]]:
    fixed, held = match_overrides(step.model, overrides), _held_elsewhere(step.model)
    barred, groups, counts = dict.fromkeys(held, "a module holds it outside its parameters"), dict[str, int](), [3, 2]
    while True:  # Each round may show weights that cannot be split, or fused ones: a query, key and value, or a pair.
        forced: dict[str, SplitKind] = {**dict.fromkeys(barred, "replicate"), **fixed}
        trace, probe = step.observe(partial(run_probe, step, sizes, forced, groups))
        misled = {name for name in probe.other_uses.keys() & probe.layers.keys() if name not in forced}
        barred = {name: f"{op} uses it" for name, op in probe.other_uses.items()} | barred
        fused = [name for name, layer in probe.layers.items() if layer.gathered_by in _TAKING_APART]
        if not misled and not (fused and counts):
            break
        if not misled:
            groups.update(dict.fromkeys(fused, counts.pop(0)))
    splits, replicas = list[WeightSplit](), list[Replica]()
    biases = [layer.bias for layer in probe.layers.values()]
    for name, shape in ((weight.name, weight.shape) for weight in trace.weights if len(weight.shape) > 1):
        override = fixed.get(name)
        layer = probe.layers.get(name) or _table(shape, name in probe.tables, override, sizes)
        gathers = layer.kind == "column" and not layer.is_paired
        layer.groups = 1 if gathers else layer.groups
        if name in held or (name in barred and not (override and (name in probe.layers or name in probe.tables))):
            layer.kind, layer.reason = "replicate", barred[name]
        elif gathers and layer.is_thin and not (override or name in probe.tables) and sizes[1] == 1:
            layer.kind, layer.reason = "replicate", "it is too thin to gain from a split"
        if layer.kind == "replicate":
            if override in ("row", "column"):
                raise ElixirError(
                    f"{name}, of shape {shape}, cannot have a {override} split over {'x'.join(map(str, sizes))} ranks: "
                    f"{layer.reason}. Narrow the pattern in splits, or put one before it that says 'replicate'"
                )
            replicas.append(Replica(name, layer.reason))
        elif cuts := layer.cuts(layer.kind, sizes):
            splits.append(WeightSplit(name, layer.kind, cuts, gathers))
            along = tuple(Cut(0, cut.groups) if cut and cut.dim == layer.outputs else None for cut in cuts)
            if layer.bias and any(along) and layer.bias not in barred and biases.count(layer.bias) == 1:
                splits.append(WeightSplit(layer.bias, "bias", along))
    return tuple(splits), tuple(replicas)


def _table(shape: tuple[int, ...], is_table: bool, override: SplitKind | None, sizes: tuple[int, int]) -> ProbedLayer:
    """A weight that no linear layer uses. An embedding's rows count as outputs, as they are for a tied head."""
    layer = ProbedLayer(shape, 0, reason="no linear layer uses it")
    if is_table:
        kind = override or ("column" if shape[0] >= max(_TALL_RATIO * shape[1], THIN_WIDTH) else "replicate")
        if kind == "replicate":
            layer.reason = "splits says so" if override else "it is a small table"
        elif layer.cuts(kind, sizes):
            layer.kind = kind
        else:
            layer.reason = "its shape does not divide"
    return layer
