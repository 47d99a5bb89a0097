"""Every use that the runtime makes of torch's private interfaces, so that a new release is checked in one place.

Those that the planner needs too are in its module of the same name. Importing this one touches nothing private. Other
modules may still use the few private attributes that any tensor subclass or module wrapper needs, such as `_version`,
`_base` and `_parameters`.
"""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.optim import Optimizer

from elixir_planner.utils.torch_compat import swap_identity

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Subclass = TypeVar("_Subclass", bound=torch.Tensor)
Hooks = dict[int, Callable[..., Any]]


# Modes, the compiler, the profiler and the allocator.


def outside_modes(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run `function` outside the caller's inference mode and `torch.func` transforms.

    A tensor made in inference mode cannot be written by another thread, and one made in a transform has no data.
    """

    @functools.wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not (torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active()):
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
            return function(*args, **kwargs)

    return run


def in_function_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_being_compiled() -> bool:
    """Whether Dynamo is at work on this thread. The flag of `torch.compiler` is for all threads."""
    return torch._guards.TracingContext.try_get() is not None


def never_compile(function: Callable[..., Any]) -> None:
    """Like `torch.compiler.disable` for a function that C++ calls, but at no cost per call."""
    skip = torch._C._dynamo.eval_frame._FrameAction.SKIP
    strategy = torch._C._dynamo.eval_frame._FrameExecStrategy(skip, skip)
    torch._C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, strategy)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def use_expandable_segments(enabled: bool = True) -> None:
    """This changes the device's allocator for the whole process."""
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{enabled}")


def function_modes() -> tuple[Any, ...]:
    """The active `TorchFunctionMode`s, the outermost first."""
    return tuple(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def interpreter_state() -> tuple[object, ...]:
    """What changes inside a dispatch mode, a compiled function, a transform or a custom autograd function."""
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._dynamo.eval_frame.get_eval_frame_callback() or None,  # type: ignore[attr-defined]
        torch._C._are_functorch_transforms_active(),
        torch._C._is_fwd_grad_enabled(),
    )


# Tensors.


def wrapper_like(kind: type[_Subclass], meta: torch.Tensor, device: torch.device) -> _Subclass:
    """An instance of a tensor subclass with the layout of `meta` and no memory. Taking its address raises."""
    tensor = torch.Tensor._make_wrapper_subclass(  # Keywords would take a quarter longer.
        kind, meta.shape, meta.stride(), meta.storage_offset(), None, meta.dtype, torch.strided, device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_composite(func: Any) -> bool:
    """Whether an operator is defined by other operators, so that `func.decompose` can run it."""
    return bool(func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def norms_of(tensors: list[torch.Tensor], dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """The 2-norm of each, in few kernels."""
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def exchange(parameter: torch.Tensor, other: torch.Tensor, keeps_hooks: bool = True) -> None:
    """Like `torch.utils.swap_tensors`, which refuses parameters that an RNN or an old graph refers to."""
    hooks, late_hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    swap_identity(parameter, other)
    if hooks is not None:
        parameter._backward_hooks = hooks if keeps_hooks else None
    if late_hooks is not None:
        parameter._post_accumulate_grad_hooks = late_hooks if keeps_hooks else type(late_hooks)()


# Autograd.


def has_grad_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_post_accumulate_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def call_after_backward(callback: Callable[[], None]) -> None:
    """When the running backward pass has ended. If the pass fails, autograd drops `callback` without calling it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_first_in_backward(node: Any) -> None:
    """Autograd runs the node as soon as its inputs are ready, as it does the node that fills a `.grad`."""
    node._set_sequence_nr(2**63)


def innermost_saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The pack and unpack hooks of the checkpoint that the caller is in."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def exchange_saved_tensor_hooks(stack: Sequence[Any]) -> list[Any]:
    """Put these pairs of pack and unpack hooks in the place of all the active ones, and return those."""
    earlier: list[Any] = []
    while (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        earlier.insert(0, hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    for hooks in stack:
        torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
    return earlier


def versions_kept(tensors: tuple[torch.Tensor, ...]) -> AbstractContextManager[None]:
    """Autograd does not notice the edits that are made to these tensors inside."""
    return torch.autograd._unsafe_preserve_version_counter(tensors)


def early_stop_error() -> type[Exception]:
    """What a checkpoint raises to end a recomputation that has given all the saved tensors."""
    return torch.utils.checkpoint._StopRecomputationError


# Modules and optimizers.


class IncompatibleKeys(Protocol):
    """What `load_state_dict` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def incompatible_keys(missing: list[str], unexpected: list[str]) -> IncompatibleKeys:
    return torch.nn.modules.module._IncompatibleKeys(missing, unexpected)  # type: ignore[return-value]


def called_module(frame: types.FrameType) -> torch.nn.Module | None:
    """The module that is being called, if this is the frame in which torch calls one."""
    return frame.f_locals["self"] if frame.f_code is torch.nn.Module._call_impl.__code__ else None


def redirect_calls(module: torch.nn.Module, target: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """Make `module(...)` call `target` in place of its hooks and `forward`. Returns the earlier one, often None."""
    earlier, module._compiled_call_impl = module._compiled_call_impl, target
    return earlier


def step_hooks(optimizer: Optimizer) -> tuple[Hooks, Hooks]:
    """Those before and those after, as with the next two functions."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def state_dict_hooks(optimizer: Optimizer) -> tuple[Hooks, Hooks]:
    return optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks


def load_state_dict_hooks(optimizer: Optimizer) -> tuple[Hooks, Hooks]:
    return optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks


def global_step_hooks() -> tuple[Hooks, Hooks]:
    module = sys.modules[Optimizer.__module__]  # `torch.optim` hides it.
    return module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks


def unscheduled_step(optimizer: Optimizer) -> Any:
    """The function that `optimizer.step()` runs, inside the wrapper with which a scheduler counts its calls."""
    step = vars(optimizer).get("step", type(optimizer).step)
    return step.__wrapped__ if hasattr(step, "_wrapped_by_lr_sched") else step


def mark_as_stepped(optimizer: Optimizer) -> None:
    """A scheduler warns if it is stepped before its optimizer's own `step` has been called."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# Distributed.


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def new_named_group(ranks: list[int], name: str, backend: str, timeout: timedelta) -> dist.ProcessGroup:
    """Like `dist.new_group`, but only the members call it, and the other ranks notice nothing.

    `new_group` names a group from a counter that must agree on all ranks. Only the members would advance it here, and
    the next group of all ranks would then hang. So this calls the helper behind it, with a name that the members share.

    If the default group is bound to a device, that helper splits its NCCL communicator, which needs all ranks too. No
    argument turns that off, so it runs with its own copy of torch's globals, in which there is nothing to split from.
    """
    helper = dist.distributed_c10d._new_process_group_helper
    scope = {**helper.__globals__, dist.distributed_c10d._get_split_source.__name__: lambda group: None}
    unsplit = types.FunctionType(helper.__code__, scope, argdefs=helper.__defaults__)
    world, ranks = dist.distributed_c10d._get_default_group(), sorted(ranks)
    arguments = len(ranks), ranks.index(world.rank()), ranks, dist.Backend(backend), default_store(), name
    group, _ = unsplit(*arguments, timeout=timeout, device_id=world.bound_device_id)
    dist.distributed_c10d._world.pg_group_ranks[group] = {rank: place for place, rank in enumerate(ranks)}
    return group


def wait_for_collective(result: Any) -> None:
    """`result` is one of the values that a collective operator returned to `__torch_dispatch__`."""
    if isinstance(result, torch.ScriptObject) and (work := dist.Work.unbox(result)) is not None:
        work.wait()


# Is given a micro-batch's number, the stage's output and input for it, and the function that runs its backward pass.
AroundBackward = Callable[[int, torch.Tensor, torch.Tensor, Callable[[], None]], None]


def pipeline_stage(around_backward: AroundBackward, *args: Any, **kwargs: Any) -> Any:
    """A `PipelineStage` with one input and one output, which sends a gradient of zeros if backward gave it none."""
    stage = _stage_class()(*args, **kwargs)
    stage.around_backward = around_backward
    return stage


@functools.cache
def _stage_class() -> type:
    from torch.distributed.pipelining import PipelineStage  # It is slow to import.

    class Stage(PipelineStage):
        around_backward: AroundBackward

        def backward_one_chunk(self, number: int, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
            (output,), (received,) = self.fwd_cache[number]
            backward = functools.partial(super().backward_one_chunk, number, *args, **kwargs)
            self.around_backward(number, output, received, backward)
            if self.is_first:
                self.bwd_cache.pop(number, None)
            elif self.bwd_cache.get(number, (None,))[0] is None:
                self.bwd_cache[number] = (torch.zeros_like(received),)

    return Stage


def original_error(error: Exception) -> Exception:
    """A pipeline stage wraps what its backward pass raises in a RuntimeError of its own."""
    is_wrapped = type(error) is RuntimeError and "stage backward" in str(error)
    return error.__cause__ if is_wrapped and isinstance(error.__cause__, Exception) else error
