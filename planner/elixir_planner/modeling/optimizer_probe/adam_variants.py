"""Recognises the Adam and AdamW of bitsandbytes and torchao, whose steps the runtime's own kernels take.

Neither library is imported here: whoever has such an optimizer has imported it already.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from elixir_planner.errors import ElixirError
from elixir_planner.plan.storage import BLOCK_NUMEL, Codec

from .copies import Options, StateLayout

TORCH_KEYS = ("exp_avg", "exp_avg_sq")  # Adam's two moments, in the order in which the kernels take them.
BITSANDBYTES_KEYS = ("state1", "state2")
_BITSANDBYTES_MODULES = ("bitsandbytes.optim.adam", "bitsandbytes.optim.adamw")
_BITSANDBYTES_SIZES = {"optim_bits", "min_8bit_size"}  # The settings that a parameter may have for itself.
_MIN_8BIT_NUMEL = 4096  # Both libraries keep the state of a smaller parameter in fp32.


def usual_codec(numel: int) -> Codec:
    """That of bitsandbytes' `AdamW8bit`, with its default settings."""
    return "8bit" if numel >= _MIN_8BIT_NUMEL else "plain"


class AdamVariant:
    """What one optimizer does in its own way. Make one for each use, since it reads settings that may change."""

    keys: tuple[str, str]
    is_decoupled: bool  # As in AdamW, the weight decay is not a part of the gradient.
    cpu_grid = 0  # See `blockwise.encode` in the runtime. The library's GPU kernels have none.

    def codec_of(self, numel: int, parameter: torch.Tensor | None = None) -> Codec:
        raise NotImplementedError

    def _count(self, steps: int) -> Any:
        """A step count, as the library keeps it."""
        raise NotImplementedError

    def next_layout(self, layout: StateLayout) -> StateLayout:
        if layout and not ("step" in layout.scalars and set(self.keys) <= set(layout.keys)):
            raise ElixirError(
                f"Adam needs 'step' and {self.keys} in a parameter's state, which has only "
                f"{[*layout.scalars, *layout.keys]}. Clear optimizer.state"
            )
        steps = int(layout.scalars.get("step", 0)) + 1
        return StateLayout(layout.keys or self.keys, {**layout.scalars, "step": self._count(steps)})

    def torch_options(self, options: Options) -> Options:
        """The options with which torch's Adam would take the same step."""
        return options | {"betas": options["betas"][:2], "maximize": False, "decoupled_weight_decay": self.is_decoupled}


@dataclass
class _Torchao(AdamVariant):
    is_decoupled: bool
    keys = TORCH_KEYS

    def codec_of(self, numel: int, parameter: torch.Tensor | None = None) -> Codec:
        return "plain" if numel % BLOCK_NUMEL else usual_codec(numel)

    def _count(self, steps: int) -> torch.Tensor:
        return torch.tensor(steps, dtype=torch.float32, device="cpu")


@dataclass
class _Bitsandbytes(AdamVariant):
    settings: Options
    overrides: dict[int, Options]  # By the parameter's id. The Trainer asks for 32 bits for embeddings.
    keys, is_decoupled, cpu_grid = BITSANDBYTES_KEYS, True, 2**16 - 1

    def codec_of(self, numel: int, parameter: torch.Tensor | None = None) -> Codec:
        settings = self.settings | self.overrides.get(id(parameter), {})
        return "8bit" if settings["optim_bits"] == 8 and numel >= settings["min_8bit_size"] else "plain"

    def _count(self, steps: int) -> int:
        return steps


def _bitsandbytes_overrides(optimizer: Any) -> dict[int, Options]:
    """What the library's `GlobalOptimManager` holds for this optimizer's parameters."""
    manager = optimizer.mng
    by_module = {id(getattr(module, name)): config for module, name, config in manager.module_weight_config_triple}
    overrides = {}
    for number, group in enumerate(optimizer.param_groups):
        for position, key in enumerate(map(id, group["params"])):
            by_position = manager.index2config.get((number, position), {})
            if config := by_module.get(key) or by_position | manager.pid2config.get(key, {}):
                overrides[key] = config
    return overrides


@contextlib.contextmanager
def sharing_overrides(optimizer: Any, stand_ins: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Inside, bitsandbytes' settings for the parameter with each id also hold for the tensor that stands in for it."""
    by_id = optimizer.mng.pid2config if type(optimizer).__module__ in _BITSANDBYTES_MODULES else {}
    shared = {id(new): by_id[key] for key, new in stand_ins.items() if key in by_id}
    by_id.update(shared)
    try:
        yield
    finally:
        for key in shared:
            by_id.pop(key, None)  # All of its optimizers have one manager.


def adam_variant(optimizer: Any) -> AdamVariant | None:
    """None for any other class, subclasses included, and for settings that the kernels do not have."""
    kind: type[Optimizer] = type(optimizer)
    if kind.__module__ in _BITSANDBYTES_MODULES:
        settings, overrides = vars(optimizer.args), _bitsandbytes_overrides(optimizer)
        is_usual = not (settings["max_unorm"] or settings["skip_zeros"])
        if is_usual and all(config.keys() <= _BITSANDBYTES_SIZES for config in overrides.values()):
            return _Bitsandbytes(settings, overrides)
    elif kind.__module__ == "torchao.optim.adam" and kind.__name__ in ("Adam8bit", "AdamW8bit"):
        if optimizer.block_size == BLOCK_NUMEL and not any(group["amsgrad"] for group in optimizer.param_groups):
            return _Torchao(optimizer.is_adamw)
    return None
