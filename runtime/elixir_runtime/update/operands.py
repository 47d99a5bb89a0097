"""The flat tensors that one update reads and writes."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Operands(NamedTuple):
    weights: torch.Tensor
    extra: torch.Tensor | None  # See `masters`.
    grad: torch.Tensor
    state: tuple[torch.Tensor, ...]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Operands":
        extra = None if self.extra is None else change(self.extra)
        return Operands(change(self.weights), extra, change(self.grad), tuple(map(change, self.state)))

    def cut(self, start: int, stop: int) -> "Operands":
        return self.map(lambda tensor: tensor[start:stop])

    def tiles(self, numel: int) -> list["Operands"]:
        return [self.cut(start, start + numel) for start in range(0, len(self.weights), numel)]

    @property
    def written(self) -> list[torch.Tensor]:
        return [self.weights, *([] if self.extra is None else [self.extra]), *self.state]
