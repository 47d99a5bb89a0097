"""How a rule is registered, and the steps that rules have in common.

A rule runs one torch function on the shards of split tensors, and wraps the result with its cuts. It returns
`NotImplemented` for a case that it does not cover, and the function then runs on full tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from elixir_planner.plan.mesh import Cut, Cuts
from elixir_planner.utils.torch_compat import tensors_of

from .tensor import RULES, Rule, SplitTensor, cuts_of, local_shard


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for the functions with these names. It is called with `(func, args, kwargs)`."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def unary(*names: str) -> Callable[[Callable[..., Any]], Rule]:
    """Register a rule that is called as `(func, *args, **kwargs)`, and only if the first argument has cuts."""

    def register(function: Callable[..., Any]) -> Rule:
        def run(func: Any, args: Any, kwargs: Any) -> Any:
            return function(func, *args, **kwargs) if args and any(cuts_of(args[0])) else NotImplemented

        return rule(*names)(run)

    return register


def recut(cuts: Cuts, change: Callable[[int], int]) -> Cuts:
    """The same cuts, with `change` applied to the number of each one's dimension."""
    return tuple(cut and Cut(change(cut.dim), cut.groups) for cut in cuts)


def cuts_any(x: SplitTensor, dims: Sequence[int]) -> bool:
    return any(cut and cut.dim in [dim % x.dim() for dim in dims] for cut in x.cuts)


def leader(args: Any, kwargs: Any) -> Any:
    """The first operand that has cuts, or None. The others are brought into line with it."""
    return next((tensor for tensor in tensors_of(*args, *kwargs.values()) if any(cuts_of(tensor))), None)


def broadcast(func: Any, args: Any, kwargs: Any, kept: int = 0) -> Any:
    """Shard every operand like the leader, with dimensions matched from the end, and run `func` on the shards.

    The last `kept` dimensions must be unsharded.
    """
    lead = leader(args, kwargs)
    if lead is None or cuts_any(lead, range(-min(kept, lead.dim()), 0)):
        return NotImplemented
    ends = recut(lead.cuts, lambda dim: dim - lead.dim())

    def align(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        shape = value.shape
        cuts = tuple(cut if cut and len(shape) >= -cut.dim and shape[cut.dim] > 1 else None for cut in ends)
        spread = [axis for axis, cut in enumerate(ends) if cut and not cuts[axis]]
        return local_shard(value, lead.collectives, recut(cuts, lambda dim: dim + len(shape)), spread)

    result = func(*map(align, args), **{key: align(value) for key, value in kwargs.items()})
    return lead.like(result, recut(ends, lambda dim: dim + result.dim()))
