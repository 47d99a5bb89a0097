"""Finds out which tensors a function writes to.

A tensor's version counter cannot tell: fused kernels, collectives and edits through `.data` all leave it as it was.
"""

from typing import Any

import torch
import torch.distributed as dist

from elixir_planner.utils.torch_compat import TorchDispatchMode, shares_memory, tree_leaves, write_targets


class WriteLog(TorchDispatchMode):
    """While it is entered, notes which of `watched` an operator writes to, directly or through a view."""

    def __init__(self, watched: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._watched = watched
        self.written: set[int] = set()  # Keys of `watched`.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        targets = write_targets(func, args, kwargs)
        hit = {key for key, tensor in self._watched.items() if any(shares_memory(tensor, t) for t in targets)}
        self.written |= hit
        result = func(*args, **kwargs)
        if hit and func.namespace == "c10d":  # A collective fills its tensors after it has returned.
            for work in tree_leaves(result):
                if isinstance(work, torch.ScriptObject) and (pending := dist.Work.unbox(work)) is not None:
                    pending.wait()
        return result
