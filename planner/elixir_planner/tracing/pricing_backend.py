"""Has a trace price compiled code as compiled.

A trace otherwise runs everything uncompiled. Here Dynamo does run, on the fake tensors, with a backend that generates
no code and hands each graph to `fusion`. So graph breaks, and code that Dynamo gives up on, cost what they will cost.
"""

import functools
import types
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import fx, nn

from elixir_planner.modeling.compilation import compile_alone, compile_blocks, is_compiled_by_user
from elixir_planner.modeling.eager_tail import with_eager_tail
from elixir_planner.utils import dynamo_compat
from elixir_planner.utils.forward_override import ForwardOverride

from .fusion import FusedGraph
from .recorder import active_recorder

_MAX_REPEATED_GRAPHS = 2


class PricingBackend:
    """Stands in for Inductor during one search's traces."""

    def __init__(self) -> None:
        self._graphs: dict[object, Any] = {}
        self._codes: set[types.CodeType] = set()
        self._with_eager_tail = with_eager_tail(self)
        self._requests = Counter[object]()  # For each graph, in the last run of the step.

    def __call__(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        self._codes.add(dynamo_compat.code_being_compiled())
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        layouts = tuple((t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors)
        is_plain = not module.graph.find_nodes(op="get_attr") and len(tensors) == len(inputs)
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        key = (module.code, layouts, modes) if is_plain else object()
        self._requests[key] += 1
        if key not in self._graphs:
            self._graphs[key] = dynamo_compat.inductor_like_backend(self._runner)(module, inputs)
        return self._graphs[key]

    @staticmethod
    def _runner(module: fx.GraphModule) -> dynamo_compat.GraphRunner:
        graph = FusedGraph(module)
        return lambda inputs: graph.run(active_recorder(), inputs)

    @contextmanager
    def pricing(self, leaves_tail: bool = False) -> Iterator[None]:
        """Whatever was compiled, and is called inside, goes to this backend."""
        backend = self._with_eager_tail if leaves_tail else self
        with torch.compiler.set_stance("default", force_backend=backend), dynamo_compat.static_shapes():
            yield

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """In the place of `torch.compile`."""
        return self.pricing()(compile_alone(function))

    def install(self, names: tuple[str, ...], model: nn.Module) -> None:
        """Compile these blocks of a model that is about to be traced."""
        self.forget()  # They were made for the fake weights of an earlier run.
        self._requests.clear()
        blocks = [model.get_submodule(name) for name in names]
        are_ours = [not is_compiled_by_user(block) for block in blocks]
        compile_blocks(blocks)
        for block, is_ours in zip(blocks, are_ours, strict=True):
            _Priced(block, functools.partial(self.pricing, leaves_tail=is_ours))

    def notes(self) -> list[str]:
        if (repeats := self._requests.total() - len(self._requests)) <= _MAX_REPEATED_GRAPHS:
            return []
        return [
            f"{repeats} graphs repeat an earlier one, and slow the start, since each block depends on something "
            "of its own, such as its number in a key-value cache. For a Transformers model, set use_cache=False."
        ]

    def forget(self) -> None:
        """Dynamo would count these graphs against its limit when training compiles the same functions."""
        while self._codes:
            dynamo_compat.forget_graphs(self._codes.pop())


class _Priced(ForwardOverride):
    def __init__(self, module: nn.Module, pricing: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(module)
        self._pricing = pricing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        active_recorder().stop_watching(list(self.module.modules())[1:])  # Its hooks would break the graph.
        with self._pricing():
            return self.__wrapped__(*args, **kwargs)
