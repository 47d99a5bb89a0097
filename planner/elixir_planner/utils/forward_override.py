"""Replaces the `forward` of one module, and leaves its class and its hooks alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import nn


class ForwardOverride(ABC):
    """Is the module's `forward` from its creation until `remove()`. The one that it replaced is `__wrapped__`.

    A subclass defines `__call__`. Overrides of one module may be stacked, and are removed in reverse order.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.__wrapped__ = module.forward  # Under this name, `inspect.signature` finds the original arguments.
        self._instance_forward = vars(module).get("forward")  # None where the class's own was in use.
        vars(module)["forward"] = self

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets the module's ordinary forward."""
        return _ordinary_forward, (type(self.module), self.module, self._instance_forward)

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self._instance_forward is not None:
            vars(self.module)["forward"] = self._instance_forward


def _ordinary_forward(
    kind: type[nn.Module], module: nn.Module, instance_forward: Callable[..., Any] | None
) -> Callable[..., Any]:
    return instance_forward or kind.forward.__get__(module)
