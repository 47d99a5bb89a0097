"""Changes how a tensor is sharded over the tensor axes, with the gradients that go with that.

Every change is made of four moves along one axis. A tensor that all the ranks of an axis hold alike must get the
same, complete gradient on each of them, so the moves come in two pairs, in which each is the other's backward:

- "slice" takes this rank's shard of a full tensor, and "all-gather" puts the shards together.
- "copy" hands a full tensor to work that differs by rank, and "all-reduce" adds up the ranks' partial results.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.plan.mesh import Cut, Cuts


class TensorCollectives:
    """The collectives of one rank's tensor axes. These have the right shapes and no peers, as a trace needs."""

    def __init__(self, sizes: Sequence[int], places: Sequence[int] = (0, 0)) -> None:
        self.sizes, self.places = sizes, places
        self.entered = WeakIdKeyDictionary()  # Layers that read one tensor share its backward collectives.

    def all_reduce(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def all_gather(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        """Every rank's tensor, along a new first dimension."""
        return tensor.contiguous().expand(self.sizes[axis], *tensor.shape).clone(memory_format=torch.contiguous_format)

    def on_split(self) -> None:
        """A split tensor was made. A trace counts what that costs the host."""

    def own_randomness(self, cuts: Cuts) -> AbstractContextManager[Any]:
        """Within it, ranks that hold different shards draw different numbers."""
        return nullcontext()


def shard_view(full: torch.Tensor, cuts: Cuts, sizes: Sequence[int], places: Sequence[int]) -> torch.Tensor:
    """One rank's elements, as a view in which each cut dimension is two: the groups, and the shard of each."""
    found = [(cut, size, place) for cut, size, place in zip(cuts, sizes, places, strict=True) if cut]
    for cut, size, place in sorted(found, key=lambda entry: -entry[0].dim):
        full = full.unflatten(cut.dim, (cut.groups, size, -1)).select(cut.dim + 1, place)
    return full


def _linear(forward: Any, backward: str) -> Any:
    """An autograd function of (tensor, collectives, axis, cut) whose gradient is another of the four below."""

    class Move(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor, *where: Any) -> Any:
            ctx.where = where
            ctx.set_materialize_grads(False)
            return forward(tensor, *where).detach()  # Autograd forbids edits of a view that a function returns.

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor | None) -> Any:  # type: ignore[override]
            return grad if grad is None else _MOVES[backward](grad, *ctx.where), None, None, None

    return Move.apply


def _slice(tensor: torch.Tensor, collectives: TensorCollectives, axis: int, cut: Cut) -> torch.Tensor:
    return shard_view(tensor, (cut,), [collectives.sizes[axis]], [collectives.places[axis]]).flatten(
        cut.dim, cut.dim + 1
    )


def _gather(tensor: torch.Tensor, collectives: TensorCollectives, axis: int, cut: Cut) -> torch.Tensor:
    stacked = collectives.all_gather(tensor, axis).unflatten(cut.dim + 1, (cut.groups, -1))
    return stacked.movedim(0, cut.dim + 1).flatten(cut.dim, cut.dim + 2).contiguous()


_MOVES = {
    "slice": _linear(_slice, "all-gather"),
    "all-gather": _linear(_gather, "slice"),
    "all-reduce": _linear(lambda tensor, collectives, axis, _: collectives.all_reduce(tensor, axis), "copy"),
    "copy": _linear(lambda tensor, *_: tensor, "all-reduce"),
}


def all_reduce(tensor: torch.Tensor, collectives: TensorCollectives, axes: Sequence[int]) -> torch.Tensor:
    for axis in axes:
        tensor = _MOVES["all-reduce"](tensor, collectives, axis, None)
    return tensor


def redistribute(
    local: torch.Tensor, collectives: TensorCollectives, have: Cuts, want: Cuts, spread: Sequence[int] = ()
) -> torch.Tensor:
    """This rank's shard under `want`. On the axes in `spread` it stays unsharded, for work that differs by rank."""
    changed = [axis for axis, cut in enumerate(want) if cut != have[axis]]
    steps = [("all-gather", axis, have[axis]) for axis in changed if have[axis]]
    steps += [("slice", axis, want[axis]) for axis in changed if want[axis]]
    if local.requires_grad and torch.is_grad_enabled():
        steps += [("copy", axis, None) for axis in spread]
    # What is remembered must be an alias, which holds no memory of its own.
    is_alias = all(name != "all-gather" and (cut is None or cut.groups == 1) for name, _, cut in steps)
    key = (steps, local._version) if steps and is_alias and local.grad_fn and torch.is_grad_enabled() else None
    if key and (known := collectives.entered.get(local)) and known[0] == key:
        return known[1]  # type: ignore[no-any-return]
    moved = local
    for name, axis, cut in steps:
        moved = _MOVES[name](moved, collectives, axis, cut)
    if key:
        collectives.entered[local] = key, moved
    return moved
