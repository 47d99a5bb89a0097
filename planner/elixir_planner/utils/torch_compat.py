"""Every use that the planner makes of torch's private interfaces, so that a new release is checked in one place.

Importing this module calls nothing private. Other modules may still read the few private attributes that any tensor
subclass or module wrapper needs, such as `_version`, `_base` and `_parameters`.
"""

import functools
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch._subclasses import fake_tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.nn import functional
from torch.utils import _python_dispatch, _pytree

Subclass = TypeVar("Subclass", bound=torch.Tensor)

# These are aliases, because a wrapping function would cost a call for every operator.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl  # The `__torch_function__` of a subclass that wants none.
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

FAKE_TENSOR_LOGGER = fake_tensor.__name__
# What an operator on fake tensors raises when it cannot go on without their values.
NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
_BATCH_NORM_STATISTICS = ("running_mean", "running_var")


# Operators, as `__torch_dispatch__` sees them.


def tensors_of(*values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, which nest one level at most."""
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def is_mutating(func: Any) -> bool:
    return bool(func._schema.is_mutable)


def overload_name(func: Any) -> str:
    """The last part of a name such as `aten.add.Tensor`."""
    return str(func._overloadname)


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False), **kwargs)


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operator changes in place, according to its schema."""
    if not func._schema.is_mutable:
        return []
    return tensors_of(
        *(
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(func._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        )
    )


def write_targets(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """`written_by`, with what the schemas of collectives and of batch normalisation do not declare."""
    name = func.overloadpacket.__name__
    if func.namespace == "c10d":
        return [leaf for leaf in tree_leaves(args[0]) if isinstance(leaf, torch.Tensor) and name.endswith("_")]
    targets = written_by(func, args, kwargs)
    if "batch_norm" in name and not any(word in name for word in ("backward", "no_training", "no_update")):
        given = named_arguments(func, args, {})
        if given.get("training", True):
            targets += tensors_of(*map(given.get, _BATCH_NORM_STATISTICS))
    return targets


def is_idle_set(func: Any, args: tuple[Any, ...]) -> bool:
    """`tensor.set_(tensor)`, which registering a parametrization does to the weight."""
    return func is torch.ops.aten.set_.source_Tensor and args[0] is args[1]


def skip_collective(func: Any, args: Any) -> Any:
    """What a collective operator would return if it had already finished, and had changed nothing."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(None)
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if len(func._schema.returns) == 2 else work


def active_dispatch_modes() -> list[TorchDispatchMode]:
    return _python_dispatch._get_current_dispatch_mode_stack()


@contextmanager
def temporary_aten_kernels(kernels: Mapping[str, Callable[..., Any]], key: str) -> Iterator[None]:
    """Replace built-in kernels, named like `dropout` or `lstm.data`, under one dispatch key."""
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings(action="ignore"):
                for name, kernel in kernels.items():
                    library.impl(name, kernel, key)
            _forget_kernels(kernels)
            yield
    finally:
        _forget_kernels(kernels)


def _forget_kernels(names: Iterable[str]) -> None:
    """torch.compile dispatches in Python, where each operator remembers which kernel it found.

    One that remembered a removed kernel would skip autograd, and so give no gradient.
    """
    for name in names:
        packet, _, overload = name.partition(".")
        getattr(getattr(torch.ops.aten, packet), overload or "default")._dispatch_cache.clear()


# Attention.


def flash_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_flash_attention(*args, **kwargs)[0]


def efficient_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(*args, **kwargs)[0]


def cudnn_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_cudnn_attention(*args, **kwargs)[0]


def math_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Run the body of `multi_head_attention_forward`, so that a `__torch_function__` sees each operator inside it."""
    return _multi_head_attention_body()(*args, **kwargs)


@functools.cache
def _multi_head_attention_body() -> Callable[..., Any]:
    """torch's own code, with other globals. Its first check would hand the whole call back to the caller."""
    source = functional.multi_head_attention_forward
    namespace = {**source.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(source.__code__, namespace, None, source.__defaults__)


# Autograd.


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_id() -> int:
    """A number for the backward pass that is running, or -1 outside any."""
    return torch._C._current_graph_task_id()


def backward_fills_all_grads() -> bool:
    """False inside `autograd.grad()` and `backward(inputs=...)`, which differentiate for chosen tensors only."""
    return torch.autograd._is_checkpoint_valid()


def in_custom_function() -> bool:
    """Whether this is the `forward` of a custom autograd function, such as a reentrant checkpoint.

    It is told from `no_grad()` by forward-mode gradients, which only such a function and inference mode turn off.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Whether a transform of `torch.func`, such as `vmap` or `grad`, is running."""
    return torch._C._are_functorch_transforms_active()


def running_node() -> Node | None:
    """The node of the autograd graph that backward is executing."""
    return torch._C._current_autograd_node()


def node_number(node: Node) -> int:
    """Autograd numbers its nodes in the order in which it makes them."""
    return node._sequence_nr()


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def custom_function_of(node: Node) -> type | None:
    """The subclass of `autograd.Function` that made a node, if one did."""
    return node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost pack and unpack hooks. Each non-reentrant checkpoint has a pair of its own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# Tensors and other objects.


def new_wrapper_tensor(
    kind: type[Subclass],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
) -> Subclass:
    """An instance of a tensor subclass with no memory. Taking its address raises, where it would crash."""
    tensor = torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def call_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The hooks that a call of this module runs, in forward or in backward."""
    registries = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for registry in registries for hook in registry.values()]


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true for an instance of a tensor subclass."""
    vars(tensor)["_is_param"] = True


def swap_identity(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange two tensors, so that whoever holds the one now holds the other."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__


def inner_tensors(wrapper: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """What a tensor subclass is made of, and the settings that `with_inner_tensors` needs."""
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def with_inner_tensors(kind: Any, inner: dict[str, torch.Tensor], context: Any, shape: torch.Size) -> Any:
    return kind.__tensor_unflatten__(inner, context, shape, torch.empty(shape, device="meta").stride())


def set_version(tensor: torch.Tensor, version: int) -> None:
    """Set the counter by which autograd notices edits in place."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def shares_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(tensor, other))  # type: ignore[attr-defined]


def storage_id(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views, even if they have no memory."""
    return int(tensor.untyped_storage()._cdata)


def generator_id(generator: torch.Generator) -> int:
    """An operator may be given another Python object for the same generator, so `id` does not do."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def has_cuda_context(index: int) -> bool:
    """Whether this process has worked on that GPU. Asking makes no context."""
    return torch.cuda.is_initialized() and bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def is_data_loader_iterator(kind: type) -> bool:
    return issubclass(kind, torch.utils.data.dataloader._BaseDataLoaderIter)
