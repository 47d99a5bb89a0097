"""Pauses Python's collector of reference cycles. Objects that are in no cycle are freed as usual."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For code that holds many small objects for a while, which would set off full collections of half a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
