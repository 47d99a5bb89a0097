"""The planner's logger. Info has the phases of a search with their times, and debug has each retrace and each ILP.

It has no handler of its own, so Python shows its warnings even where logging was never configured.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .units import format_seconds

logger = logging.getLogger("elixir_planner")


@contextmanager
def log_time(phase: str) -> Iterator[None]:
    """Log how long the body took, even if it raises."""
    started = time.perf_counter()
    try:
        yield
    finally:
        logger.info("%s took %s", phase, format_seconds(time.perf_counter() - started))
