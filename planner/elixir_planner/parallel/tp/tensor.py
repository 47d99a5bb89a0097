"""`SplitTensor`: a tensor that shows its full shape, of which this rank holds only a shard.

Split weights and the results computed from them are of this class. Its cuts say which dimension is sharded over each
tensor axis. An operator that has a rule in `RULES` runs on the shards. Any other gets full tensors, so a model needs
no changes, and a missing rule costs time but never changes the result.

Unlike a DTensor, it mixes with plain tensors, splits fused projections by head, and can be traced with no process
group.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.plan.mesh import UNCUT, Cuts, full_shape
from elixir_planner.utils.pytree import map_tensors
from elixir_planner.utils.torch_compat import (
    is_mutating,
    mark_as_parameter,
    new_wrapper_tensor,
    shares_memory,
    swap_identity,
    tree_leaves,
    tree_map_only,
    without_subclass_overrides,
)

from .redistribute import TensorCollectives, redistribute
from .write_log import WriteLog

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # It returns NotImplemented for what it does not cover.
RULES: dict[str, Rule] = {}
_OWN = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "layout"}
_OWN |= {"element_size", "itemsize", "nbytes", "grad_fn", "_base", "retains_grad", "output_nr", "names", "get_device"}
_OWN |= {"__dir__", "_backward_hooks", "_post_accumulate_grad_hooks", "_cdata", "_is_view"}
_LOCAL = {"stride", "is_contiguous", "untyped_storage", "storage_offset", "_version"}
_LOCAL |= {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_ADDRESSES = {"data_ptr", "__dlpack__"}
_AUTOGRAD = {"requires_grad", "requires_grad_", "grad"}


def name_of(func: Any) -> str:
    """A property goes by its own name, whether it is read or set."""
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def describes(name: str) -> bool:
    """Whether a function reads only what a tensor is, and none of its values."""
    return name in _OWN or (name.startswith("is_") and name not in ("is_contiguous", "is_nonzero"))


class SplitTensor(torch.Tensor):
    """A wrapper with no memory of its own around `held`, this rank's shard.

    One without cuts is a view of a gathered copy. It must not be edited, since the edit would be lost.
    """

    held: torch.Tensor
    cuts: Cuts
    collectives: TensorCollectives
    # Plain attributes hide torch's properties, which would each take a turn through `__torch_function__`.
    shape: torch.Size = torch.Size()
    ndim: int = 0
    gathers = False  # Whether a product with this weight is gathered at once.
    weight_name: str | None = None
    node: Any = None  # The wrapper's `grad_fn`, for as long as it only leads to the shard's.

    @staticmethod
    def __new__(cls: Any, held: torch.Tensor, cuts: Cuts, collectives: TensorCollectives) -> "SplitTensor":
        shape = torch.Size(full_shape(held.shape, cuts, collectives.sizes))
        self: SplitTensor = new_wrapper_tensor(cls, shape, held.dtype, held.device)
        vars(self).update(held=held, cuts=cuts, collectives=collectives, shape=shape, ndim=len(shape))
        collectives.on_split()
        return self

    def dim(self) -> int:
        return self.ndim

    @property
    def local(self) -> torch.Tensor:
        """The shard, with its history. A custom autograd function gives its history to the wrapper alone."""
        if self.weight_name or not torch.is_grad_enabled():
            return self.held
        with without_subclass_overrides():
            node, is_leaf = self.grad_fn, self.requires_grad and self.is_leaf
        if node is self.node and not is_leaf:
            return self.held
        local: torch.Tensor = _Unwrap.apply(self)
        if not is_leaf:  # From now on the shard has it, so that edits in place count.
            swap_identity(self, self.like(local, self.cuts))
        return local

    def like(self, local: torch.Tensor, cuts: Cuts) -> "SplitTensor":
        result = wrap(local, cuts, self.collectives)
        result.gathers = self.gathers
        return result

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if describes(name) or (name in _AUTOGRAD and isinstance(args[0], SplitTensor) and not args[0].weight_name):
            with without_subclass_overrides():
                return func(*args, **kwargs)
        if any(getattr(kind, "is_remote", False) for kind in types):
            return NotImplemented
        if name in _ADDRESSES:
            raise ElixirError(
                f"{name} would hand out the memory of a split tensor, of which this rank holds only a part. "
                "Use copy.deepcopy(tensor) for a plain copy, or set the layer to 'replicate' in splits"
            )
        if name in _LOCAL and isinstance(args[0], SplitTensor):
            return func(args[0].held, *args[1:], **kwargs)
        if name in RULES and "out" not in kwargs and (result := RULES[name](func, args, kwargs)) is not NotImplemented:
            return result
        return run_on_full_tensors(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only autograd gets here, with what a custom function has saved or returned."""
        if any(getattr(kind, "is_remote", False) for kind in types):
            return NotImplemented
        if func is torch.ops.aten.detach.default:
            return SplitTensor(args[0].held.detach(), args[0].cuts, args[0].collectives)
        with torch.no_grad():
            if is_mutating(func):
                return run_on_full_tensors(func, args, kwargs or {})
            args, kwargs = tree_map_only(SplitTensor, full_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SplitTensor(shape={tuple(self.shape)}, dtype={self.dtype}, on this rank: {tuple(self.held.shape)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        values = full_tensor(self).detach().clone()
        return nn.Parameter(values, self.requires_grad) if self.weight_name else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class _Wrap(torch.autograd.Function):
    """Rules work on the shards' own history. This one serves custom functions, which see only the wrapper."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, cuts: Cuts, collectives: TensorCollectives) -> SplitTensor:
        ctx.cuts, ctx.collectives, ctx.local, ctx.version = cuts, collectives, local, local._version
        return SplitTensor(local, cuts, collectives)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        if ctx.local._version != ctx.version:
            raise ElixirError(
                "a split tensor is both edited in place and given to a custom autograd function, so its history is "
                "unclear. Edit a .clone() of it, or set the layer that makes it to 'replicate' in splits"
            )
        return local_shard(grad, ctx.collectives, ctx.cuts), None, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, split: SplitTensor) -> torch.Tensor:
        ctx.cuts, ctx.collectives = split.cuts, split.collectives
        return split.held.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        return redistribute(grad, ctx.collectives, ctx.cuts, UNCUT)


def wrap(local: torch.Tensor, cuts: Cuts, collectives: TensorCollectives) -> SplitTensor:
    if not (local.requires_grad and torch.is_grad_enabled()):
        return SplitTensor(local, cuts, collectives)
    split: SplitTensor = _Wrap.apply(local, cuts, collectives)
    with without_subclass_overrides():
        split.node = split.grad_fn
    return split


def cuts_of(tensor: Any) -> Cuts:
    return tensor.cuts if isinstance(tensor, SplitTensor) else UNCUT


def local_shard(
    tensor: torch.Tensor, collectives: TensorCollectives, cuts: Cuts, spread: Sequence[int] = ()
) -> torch.Tensor:
    """This rank's part of a split or plain tensor under `cuts`."""
    return redistribute(
        tensor.local if isinstance(tensor, SplitTensor) else tensor, collectives, cuts_of(tensor), cuts, spread
    )


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return local_shard(tensor, tensor.collectives, UNCUT) if isinstance(tensor, SplitTensor) else tensor


def edited(split: SplitTensor, local: torch.Tensor) -> SplitTensor:
    """After an edit in place, the wrapper needs the shard's new history."""
    if torch.is_grad_enabled() and not split.weight_name and (local.requires_grad or split.node):
        swap_identity(split, split.like(local, split.cuts))
    return split


def run_on_full_tensors(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on gathered copies, and write back those that it changed."""
    splits = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, SplitTensor)}
    tracks = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracks):  # Views of inference tensors have no history.
        copies = {key: full_tensor(split) for key, split in splits.items()}
    histories = {key: copy.grad_fn for key, copy in copies.items()}
    args, kwargs = tree_map_only(SplitTensor, lambda split: copies[id(split)], (args, kwargs))
    with WriteLog(copies) as log:
        result = func(*args, **kwargs)
    if isinstance(result, np.ndarray):  # A write to it could not last.
        result.flags.writeable = False
    for key in (key for key in splits if key in log.written):
        # nn.init turns the tracking of gradients off inside.
        with torch.set_grad_enabled(tracks and copies[key].grad_fn is not histories[key]):
            _write_back(splits[key], copies[key], name_of(func))

    def guard(tensor: torch.Tensor) -> torch.Tensor:
        """Whatever shares memory with a copy must not come out as a plain tensor, whose edits would be lost."""
        for key, copy in copies.items():
            if tensor is copy and (key in log.written or not any(splits[key].cuts)):
                return splits[key]
            if not isinstance(tensor, SplitTensor) and shares_memory(tensor, copy):
                return wrap(tensor, UNCUT, splits[key].collectives)
        return tensor

    return map_tensors(result, guard)


def _write_back(split: SplitTensor, copy: torch.Tensor, operator: str) -> None:
    if not any(split.cuts):
        raise ElixirError(
            f"{operator} edits a part of a split tensor through a view, which the ranks cannot do. "
            "Assign to the part, as in x[index] = value, or set the layer to 'replicate' in splits"
        )
    if copy.shape != split.shape:
        raise ElixirError(
            f"{operator} changes the shape of a split tensor in place. Use the form that returns a new one"
        )
    edited(split, split.local.copy_(local_shard(copy, split.collectives, split.cuts)))


def split_weight(
    name: str, local: torch.Tensor, cuts: Cuts, collectives: TensorCollectives, gathers: bool
) -> SplitTensor:
    """What the model sees in the place of a parameter of which `local` is this rank's shard."""

    def refuse(_: torch.Tensor) -> None:
        raise ElixirError(
            f"{name} is split, and a custom autograd function uses it. Search with splits={{{name!r}: 'replicate'}}"
        )

    weight = SplitTensor(local, cuts, collectives)
    with without_subclass_overrides():
        weight.requires_grad_(True).register_hook(refuse)
    vars(weight).update(gathers=gathers, weight_name=name)
    mark_as_parameter(weight)
    return weight


def full_outputs(module: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook: the caller of a model gets ordinary tensors."""
    return map_tensors(output, full_tensor)
