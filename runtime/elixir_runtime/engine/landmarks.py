"""Tells the executor when a pass reaches a block whose weights are all persistent.

The executor follows a pass by the uses of lazy weights, and such a block has none. Unnoticed, it would hold back the
prefetch that is meant to run beside it, and the next block would wait for all of its upload.
"""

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


class Landmark(ForwardOverride):
    """Calls `reached` before the block's forward, and again before its backward."""

    def __init__(self, module: nn.Module, reached: Callable[[], None]) -> None:
        super().__init__(module)
        self._reached = reached

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._before()
        output = self.__wrapped__(*args, **kwargs)
        self._after(output)
        return output

    @torch.compiler.disable
    def _before(self, *_: object) -> None:
        if not in_function_transform():
            self._reached()

    @torch.compiler.disable
    def _after(self, output: Any) -> None:
        if not in_backward() and not in_function_transform():
            for node in [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None][:1]:
                node.register_prehook(self._before)


def place_landmarks(engine: Engine) -> list[ForwardOverride]:
    """There are none if nothing is ever fetched."""
    if all(flat_param.is_persistent for flat_param in engine.flat_params):
        return []
    homes = {id(slot.parameter): slot.flat_param for slot in engine.slots}
    landmarks: list[ForwardOverride] = []
    # Older plans list only the blocks that have modes, which one under the model's own checkpoint does not.
    for name in engine.plan.turn_blocks or [block.name for block in engine.plan.blocks]:
        module = engine.module.get_submodule(name)
        chunks = [homes[id(parameter)] for parameter in module.parameters() if id(parameter) in homes]
        if chunks and all(flat_param.is_persistent for flat_param in chunks):
            landmarks.append(Landmark(module, partial(engine.pass_by, chunks[0])))
    return landmarks
