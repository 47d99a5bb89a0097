"""Replaces a method of one of torch's classes during a trace, where torch has no hook for it.

A `TorchFunctionMode` would reach some of them, but it turns off fast paths that the real step takes.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overridden(owner: type, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Other threads still get the original."""
    original, is_own, thread = getattr(owner, name), name in vars(owner), threading.get_ident()

    @functools.wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (method if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, choose)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
