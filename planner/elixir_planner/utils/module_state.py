"""Puts the attributes of a tree of modules back as they were."""

from typing import Any

import torch
from torch import nn

from elixir_planner.utils.state.record import Record, RecordContext
from elixir_planner.utils.state.replay import REPLAY_LIMITS, copied_tensors


class ModuleState:
    """The state of a module tree at one moment, to put back later. Only small tensors are copied.

    Results with a history stay wherever forward hooks may have put them, outside the modules' own attributes. That is
    how a pipeline's shape inference tells that a hook keeps them.
    """

    def __init__(self, root: nn.Module) -> None:
        self._context, self._modules = RecordContext(REPLAY_LIMITS), list(root.modules())
        self._record = Record(self._context, self._modules)
        self._has_hooks = any(module._forward_hooks for module in self._modules[1:])
        self._own = {id(value) for module in self._modules for value in (module, *_containers_of(module))}
        tensors = (t for t in copied_tensors(self._record, []) if type(t) is torch.Tensor and not t.is_inference())
        self._values = [(tensor, tensor._version, tensor.clone()) for tensor in tensors]

    def _keeps_results(self, value: Any) -> bool:
        if not self._has_hooks or id(value) in self._own:
            return False
        tensors = Record(self._context, [], [value], skipped=self._modules).tensors
        return any(getattr(tensor, "held", tensor).grad_fn is not None for tensor in tensors)

    def restore(self) -> None:
        self._record.restore(self._keeps_results)
        for tensor, version, values in self._values:
            if tensor._version != version and tensor.shape == values.shape:
                tensor.data.copy_(values)


def _containers_of(module: nn.Module) -> list[Any]:
    return [value for value in vars(module).values() if isinstance(value, list | dict | set)]
