"""Dynamic loss scaling, for fp16 gradients."""

from dataclasses import dataclass

from elixir_planner.errors import ElixirError

_GROWTH_STEPS = 500
_MAX_SCALE = 2.0**24
_MAX_SKIPS = 30


@dataclass
class LossScale:
    """Always a power of two. Every rank sees the same gradient norm, so all skip and rescale together."""

    enabled: bool
    scale: float = 2.0**12
    good_steps: int = 0
    skipped_steps: int = 0  # In a row.

    @property
    def value(self) -> float:
        return self.scale if self.enabled else 1.0

    def record(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        self.skipped_steps = self.skipped_steps + 1 if overflowed else 0
        if overflowed:
            self.scale = max(self.scale / 2, 2.0**-8)
        elif self.good_steps % _GROWTH_STEPS == 0:
            self.scale = min(self.scale * 2, _MAX_SCALE)
        if self.skipped_steps >= _MAX_SKIPS:
            raise ElixirError(
                f"the fp16 gradients overflowed in {self.skipped_steps} steps in a row, down to a loss scale of "
                f"{self.scale:g}. Check the data and the loss for inf or NaN, lower the learning rate, "
                'or search with precision="bf16"'
            )
