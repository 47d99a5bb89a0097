"""`RemoteTensor`: a placeholder for a tensor that another pipeline stage holds or computes.

It has a shape and no values. An operator on it gives another such placeholder, and reading its values is an error.
"""

from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.tp.tensor import describes, name_of
from elixir_planner.utils.dtypes import dtype_name, dtype_named
from elixir_planner.utils.torch_compat import (
    mark_as_parameter,
    new_wrapper_tensor,
    tensors_of,
    tree_map_only,
    without_dispatch_modes,
    without_subclass_overrides,
    written_by,
)

TensorMeta = list[Any]  # A tensor's shape, dense strides and dtype, as JSON has them.
_NEED_VALUES = ("tolist", "numpy", "__array__", "backward", "data_ptr", "__format__")
_REMEDY = "Use model.state_dict() or model.gradients() to read it, and ElixirOptimizer(max_norm=) to clip"


def meta_of(tensor: torch.Tensor) -> TensorMeta:
    """The order of the dimensions in memory is kept, so that a channels-last tensor stays so."""
    shape, given, strides, step = list(tensor.shape), tensor.stride(), [0] * tensor.dim(), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (given[dim] or float("inf"), -dim)):
        strides[dim], step = step, step * max(shape[dim], 1)
    return [shape, strides, dtype_name(tensor.dtype)]


class RemoteTensor(torch.Tensor):
    """`source` names the weight or the submodule from which it comes."""

    is_remote = True
    source: str

    @staticmethod
    def __new__(cls: Any, meta: TensorMeta, device: torch.device, source: str) -> "RemoteTensor":
        shape, strides, dtype = meta
        self: RemoteTensor = new_wrapper_tensor(cls, shape, dtype_named(dtype), device, strides)
        self.source = source
        return self

    def absent(self, doing: str) -> ElixirError:
        return ElixirError(f"{doing} needs the values of {self.source}, which is on another pipeline stage. {_REMEDY}")

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = name_of(func), args[0] if args else None
        if name == "grad" and isinstance(first, RemoteTensor):
            # Code that reads every gradient must not take this one for missing, and get a wrong norm.
            shown = len(args) == 1 and first.requires_grad
            return RemoteTensor(meta_of(first), first.device, f"the gradient of {first.source}") if shown else None
        if isinstance(first, RemoteTensor) and name in _NEED_VALUES:
            raise first.absent(f"{name}()")
        with without_subclass_overrides():
            if describes(name):
                return func(*args, **(kwargs or {}))
            with without_dispatch_modes(), torch.no_grad():
                return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        remote = next(tensor for tensor in tensors_of(*args, *kwargs.values()) if isinstance(tensor, RemoteTensor))
        written = written_by(func, args, kwargs)
        if not all(isinstance(tensor, RemoteTensor) for tensor in written) or func.namespace == "c10d":
            raise remote.absent(name)
        device = kwargs.get("device") or remote.device
        # The stages' generators must stay in step, for what the model draws next and for the copies of a tied weight.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            func(
                *tree_map_only(RemoteTensor, lambda t: torch.zeros(t.shape, dtype=t.dtype, device=device), args),
                **kwargs,
            )

        def on_meta(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

        kwargs = {**kwargs, "device": torch.device("meta")} if "device" in kwargs else kwargs
        metas, meta_kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
        try:
            result = func(*metas, **meta_kwargs)
        except (RuntimeError, NotImplementedError) as error:
            raise remote.absent(name) from error
        if written and isinstance(result, torch.Tensor):
            return written[0]
        return tree_map_only(
            torch.Tensor,
            lambda t: RemoteTensor([t.shape, t.stride(), dtype_name(t.dtype)], device, remote.source),
            result,
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"RemoteTensor(shape={tuple(self.shape)}, dtype={self.dtype}, from {self.source} on another pipeline stage)"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        raise self.absent("copying")

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise self.absent("saving")


def remote_weight(name: str, like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> RemoteTensor:
    weight = RemoteTensor([*meta_of(like)[:2], dtype_name(dtype)], device, name)
    mark_as_parameter(weight)
    return weight.requires_grad_(like.requires_grad)  # type: ignore[return-value]
