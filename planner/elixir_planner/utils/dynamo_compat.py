"""Every use of the private interfaces of torch.compile, as `torch_compat` has those of the rest of torch.

Dynamo is the part that turns Python into graphs, and Inductor the backend that turns graphs into fused kernels. Both
are slow to import, so each function imports what it needs.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import fx, nn

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]  # Such as `torch.compile`.
GraphRunner = Callable[[list[Any]], Any]  # It empties the list, so that each input can be freed after its last use.


def compiler_of(module: nn.Module) -> Compile | None:
    """What the user compiled this module with, by `torch.compile(module)` or by `module.compile()`."""
    if (call := module._compiled_call_impl) is not None:
        return inspect.getclosurevars(call).nonlocals.get("self")
    return vars(module).get("dynamo_ctx") if "_orig_mod" in module._modules else None


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def uses_inductor(compiler: Any) -> bool:
    """For a result of `compiler_of`. CUDA graphs keep memory of their own, so they do not count."""
    backend = compiler.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_name", None) == "inductor" and not backend.config.get("triton.cudagraphs")


def swap_compiled_call(module: nn.Module, call: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """Replace what `module.compile()` has stored, and return that."""
    before = module._compiled_call_impl
    vars(module)["_compiled_call_impl"] = call
    return before


def with_own_cache(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A copy of a function. Dynamo keeps graphs by code object, and the shapes that it has seen by its name."""
    copy = types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)
    weakref.finalize(copy, forget_graphs, copy.__code__)  # Left to the interpreter's exit, they print errors.
    return copy


def recompile_limit(factor: int) -> Callable[[], AbstractContextManager[Any]]:
    """Makes contexts in which a function may have `factor` times as many graphs as usual before it runs uncompiled."""
    from torch._dynamo import config

    limit = factor * config.recompile_limit
    total = max(limit, config.accumulated_recompile_limit)

    @contextmanager
    def raised() -> Iterator[None]:
        """Not `config.patch`, which defines a class each time. This runs for each call of a block."""
        before = config.recompile_limit, config.accumulated_recompile_limit
        config.recompile_limit, config.accumulated_recompile_limit = limit, total
        try:
            yield
        finally:
            config.recompile_limit, config.accumulated_recompile_limit = before

    return raised


def prefer_oldest_graph() -> None:
    """Of several graphs that suit a call, Dynamo then takes the first that it made. This holds for the whole process.

    By default it takes the last used, so a recomputation could run another graph than its forward pass did.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def inductor(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """The default backend of `torch.compile`."""
    from torch._dynamo import lookup_backend

    return lookup_backend("inductor")(module, inputs)  # type: ignore[arg-type]


def inductor_like_backend(make_runner: Callable[[fx.GraphModule], GraphRunner]) -> Callable[..., Any]:
    """A backend that makes Inductor's forward and backward graphs, and gives each to `make_runner` in its place."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor.decomposition import select_decomp_table

    def compile_graph(graph: fx.GraphModule, _: Any) -> GraphRunner:
        runner = functools.partial(make_runner(graph))
        runner._boxed_call = True  # type: ignore[attr-defined]
        return runner

    return aot_autograd(  # type: ignore[no-any-return]
        fw_compiler=compile_graph,
        decompositions=select_decomp_table(),
        partition_fn=functools.partial(min_cut_rematerialization_partition, compiler="inductor"),
        keep_inference_input_mutations=True,
    )


def code_being_compiled() -> types.CodeType:
    """Inside a backend: the function that the graph comes from."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code  # type: ignore[no-any-return]


def forget_graphs(code: types.CodeType) -> None:
    from torch._dynamo.eval_frame import reset_code

    reset_code(code)


def static_shapes() -> AbstractContextManager[Any]:
    """Inside, a new shape gets a graph of its own, and never one with symbolic sizes."""
    from torch._dynamo import config

    return config.patch(automatic_dynamic_shapes=False)  # type: ignore[no-any-return]
