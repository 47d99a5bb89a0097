"""Finds the buffers that `precision` has to cast along with the weights.

A buffer keeps its dtype where it can: rotary frequencies lose too much in 16 bits. It cannot when it, or something
that inherited its dtype, meets a 16-bit operand in a kernel that does not promote, as BatchNorm's statistics do.
"""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.utils.torch_compat import tree_map_only

_STRICT = (
    "mm",
    "mv",
    "dot",
    "conv",
    "norm",
    "attention",
    "linear",
    "rnn",
    "lstm",
    "gru",
    "index_put",
    "scatter",
)


class BufferDtypes:
    """Watches one trace, and collects in `clashing` the names of the buffers that must be cast."""

    def __init__(self) -> None:
        self.clashing: set[str] = set()
        self._sources = WeakIdKeyDictionary()  # For each tensor, the uncast buffers whose dtype it has.
        self._wanted: torch.dtype | None = None

    def add(self, name: str, buffer: torch.Tensor, wanted: torch.dtype) -> None:
        self._sources[buffer], self._wanted = frozenset([name]), wanted

    def follow(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        if self._wanted and (names := frozenset[str]().union(*(self._sources.get(t, ()) for t in inputs))):
            for tensor in outputs:
                if tensor.is_floating_point() and tensor.dtype != self._wanted:
                    self._sources[tensor] = names

    def align(self, func: Any, args: Any, inputs: list[torch.Tensor]) -> Any:
        """Note a clash, and cast its operands so that the trace can go on and find the others."""
        wanted = self._wanted
        odd = [tensor for tensor in inputs if tensor in self._sources] if wanted else []
        if not odd or not any(word in func.__name__ for word in _STRICT) or all(t.dtype != wanted for t in inputs):
            return args
        self.clashing.update(*(self._sources[tensor] for tensor in odd))
        return tree_map_only(torch.Tensor, lambda t: t.to(wanted) if t in self._sources else t, args)
