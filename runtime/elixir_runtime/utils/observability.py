"""What the runtime tells a profiler and a log."""

import logging
from contextlib import AbstractContextManager, nullcontext

from torch.profiler import record_function

from .torch_compat import is_profiling

logger = logging.getLogger("elixir_runtime")
_NO_RANGE = nullcontext()


def profiled(phase: str, name: str) -> AbstractContextManager[object]:
    """A range called `elixir::<phase> <name>`, if a profiler is running.

    `record_function` costs microseconds even when none is, and a step may enter hundreds of ranges.
    """
    return record_function(f"elixir::{phase} {name}") if is_profiling() else _NO_RANGE
