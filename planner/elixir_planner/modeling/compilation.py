"""Runs blocks under torch.compile. The tracer shares this with the runtime, and so prices the graphs that will run."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx, nn
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from elixir_planner.utils.dynamo_compat import (
    compiler_of,
    inductor,
    is_compiled_in_place,
    prefer_oldest_graph,
    recompile_limit,
    swap_compiled_call,
    with_own_cache,
)
from elixir_planner.utils.forward_override import ForwardOverride

from .eager_tail import with_eager_tail

_numbers = itertools.count()


@with_eager_tail
def _backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Inductor. A graph for changing lengths prefers flash attention, as cuDNN's takes long to set up each new one."""
    if not any(isinstance(each, torch.SymInt) for each in inputs) or not cuda.flash_sdp_enabled():
        return inductor(module, inputs)
    kernels = {
        SDPBackend.FLASH_ATTENTION: True,
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }
    with sdpa_kernel([kernel for kernel, is_enabled in kernels.items() if is_enabled], set_priority=True):
        return inductor(module, inputs)


def _call(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _fresh(function: Callable[..., Any]) -> Callable[..., Any]:
    return with_own_cache(function, f"{function.__name__}_{next(_numbers)}")


def compile_alone(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, unaffected by the graphs that other models have made of this function."""
    return torch.compile(_fresh(function))


def is_compiled_by_user(block: nn.Module) -> bool:
    """Whether the block, or a part of it, is."""
    return any(compiler_of(module) is not None for module in block.modules())


def compiled_parts(module: nn.Module, name: str) -> list[str]:
    """The names of the outermost modules that the user has compiled: this one, which is called `name`, or its parts."""
    if compiler_of(module) is not None:
        return [name]
    return [part for key, child in module.named_children() for part in compiled_parts(child, f"{name}.{key}")]


class Compiled(ForwardOverride):
    """A block that the plan compiles.

    Without gradients it runs as it is: evaluation and generation bring many new shapes, and keep no activations.
    """

    def __init__(
        self, module: nn.Module, call: Callable[..., Any], limit: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__(module)
        self._call, self._limit = call, limit

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        with self._limit():
            return self._call(self.__wrapped__, args, kwargs)


class CompiledInPlace(Compiled):
    """A block on which the user called `compile()`. Its `forward` is compiled with the same settings instead.

    `compile()` covers all of a call, and would so take in the overrides that the runtime puts around this one.
    """

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__(module, call, nullcontext)
        self._compiled_call = swap_compiled_call(module, None)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, args, kwargs)

    def remove(self) -> None:
        super().remove()
        swap_compiled_call(self.module, self._compiled_call)


def compile_blocks(blocks: Iterable[nn.Module]) -> list[ForwardOverride]:
    """Compile each block, in the user's way if they have compiled it. Blocks of one class and size share graphs."""
    alike: dict[object, list[nn.Module]] = defaultdict(list)
    for block in blocks:
        alike[type(block), tuple(parameter.shape for parameter in block.parameters())].append(block)
    overrides: list[ForwardOverride] = []
    for group in alike.values():
        prefer_oldest_graph()
        # Blocks that read their own number, to index a cache, need graphs of their own.
        call, limit = _fresh(_call), recompile_limit(len(group))
        ours = torch.compile(call, backend=_backend)
        for block in group:
            if not is_compiled_by_user(block):
                overrides.append(Compiled(block, ours, limit))
            elif is_compiled_in_place(block) and (theirs := compiler_of(block)) is not None:
                overrides.append(CompiledInPlace(block, theirs(call)))
    return overrides
