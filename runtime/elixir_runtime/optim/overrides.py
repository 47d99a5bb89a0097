"""Runs a subclass's own `state_dict` and `load_state_dict`, with their `super()` calls going to the shards."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer


def is_overridden(optimizer: Optimizer, name: str) -> bool:
    """Those of bitsandbytes do not count: they only pack the state anew, and would load all of it onto the device."""
    owner = next(base for base in type(optimizer).__mro__ if name in vars(base))
    return name in vars(optimizer) or not (owner is Optimizer or owner.__module__.startswith("bitsandbytes."))


def warn_if_passed_over(optimizers: Iterable[Optimizer], by: str, remedy: str) -> None:
    """For a way of saving or loading that takes the state and the groups without asking these."""
    for optimizer in optimizers:
        if own := [f"{name}()" for name in ("state_dict", "load_state_dict") if is_overridden(optimizer, name)]:
            warnings.warn(
                f"{by} has the state and the groups of this {type(optimizer).__name__}, but nothing that comes from "
                f"its own {' and '.join(own)}. {remedy}",
                stacklevel=3,
            )


@contextmanager
def _as_class(optimizer: Optimizer, kind: type[Optimizer]) -> Iterator[None]:
    earlier, optimizer.__class__ = type(optimizer), kind
    try:
        yield
    finally:
        optimizer.__class__ = earlier


def call(optimizer: Optimizer, name: str, inherited: Callable[..., Any], *args: Any) -> Any:
    """Call the optimizer's method `name`, with `inherited` in the place of `Optimizer`'s."""
    if not is_overridden(optimizer, name):
        return inherited(*args)
    kind = type(optimizer)

    def as_plain_class(*args: Any, **kwargs: Any) -> Any:
        """The exact class decides how an optimizer is checked."""
        with _as_class(optimizer, kind):
            return inherited(*args, **kwargs)

    base = type("Sharded", (Optimizer,), {name: staticmethod(as_plain_class)})
    with _as_class(optimizer, type(kind.__name__, (kind, base), {"__module__": kind.__module__})):
        return getattr(optimizer, name)(*args)
