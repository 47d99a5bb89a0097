"""Tells the executor when a pass reaches a segment whose weights are all persistent.

The executor follows a pass by the uses of lazy weights, and such a segment has none. Unnoticed, it would hold back
the prefetch that is meant to run beside it, and the next segment would wait for all of its upload. A landmark is the
block at which such a segment starts.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from elixir_planner.utils.forward_override import ForwardOverride
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.torch_compat import in_backward
from elixir_runtime.utils.torch_compat import in_function_transform

from .engine import Engine
from .executor import has_lazy_weights


class Landmark(ForwardOverride):
    """Calls `reached` before the block's forward, and again before its backward, unless it is inside a graph."""

    def __init__(self, module: nn.Module, reached: Callable[[], None]) -> None:
        super().__init__(module)
        self._reached = reached

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        self._before()
        output = self.__wrapped__(*args, **kwargs)
        self._after(output)
        return output

    @torch.compiler.disable
    def _before(self) -> None:
        if not in_function_transform():
            self._reached()

    @torch.compiler.disable
    def _after(self, output: Any) -> None:
        if not in_backward() and not in_function_transform():
            for node in [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None][:1]:
                node.register_prehook(partial(_before_backward, weakref.ref(self)))


@torch.compiler.disable
def _before_backward(landmark: "weakref.ref[Landmark]", _: object) -> None:
    """Autograd's hooks are invisible to the garbage collector, so they must not keep the engine alive."""
    if (alive := landmark()) is not None:
        alive._before()


def place_landmarks(engine: Engine) -> list[ForwardOverride]:
    """There are none if nothing is ever fetched."""
    if all(flat_param.is_persistent for flat_param in engine.flat_params):
        return []
    segments = (segment for each in engine.plan.passes for segment in each.stages)
    blocks = dict.fromkeys(each.first_block for each in segments if not has_lazy_weights(each, engine.flat_params))
    return [Landmark(engine.module.get_submodule(block), partial(engine.pass_by, block)) for block in blocks if block]
