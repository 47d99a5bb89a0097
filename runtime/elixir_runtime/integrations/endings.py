"""What scripts do with a model after training it.

The model stays wrapped, since it may fit neither the device nor the host, and may be evaluated or trained again. It is
unwrapped only by a call that needs a plain model: merging, resizing, casting, or handing it to another trainer.
"""

import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.utils.units import format_bytes
from elixir_runtime.api.module import ElixirModule
from elixir_runtime.utils.overrides import Override, override_all

from .handle import Handle

_MERGES = ("merge_and_unload", "unload")
# Where the stock Trainer, Accelerate and Lightning's strategies move a model that they are about to run.
_TAKEOVERS = {"_move_model_to_device", "prepare_model", "model_to_device"}
_LIVE: "weakref.WeakKeyDictionary[ElixirModule, None]" = weakref.WeakKeyDictionary()  # In one order on every rank.


def take_back(model: nn.Module) -> None:
    """Unwrap and close whatever earlier trainer holds any of the model's parameters. Every rank calls this."""
    for handle in map(Handle, list(_LIVE)):
        if handle.holds_any_of(model):
            handle.release()


class Endings:
    """`is_training` says whether the trainer that wrapped the model is in its loop."""

    def __init__(self, elixir: ElixirModule, is_training: Callable[[], bool]) -> None:
        self._elixir, self._is_training, model = elixir, is_training, elixir.module
        self._handle = handle = Handle(elixir)
        _LIVE[elixir] = None
        for name in _MERGES:
            handle.remove_at_unwrap(*override_all(model, name, self._merge))
        handle.remove_at_unwrap(*override_all(model, "resize_token_embeddings", self._resize))
        # The parts that can be saved are those that get handed on, such as the model inside a LightningModule.
        parts = [part for part in model.modules() if part is model or hasattr(type(part), "save_pretrained")]
        handle.remove_at_unwrap(*(Override(part, "_apply", self._apply) for part in parts))

    def _fits_the_device(self) -> bool:
        return self._handle.device.type == "cpu" or self._handle.weight_bytes <= self._elixir.plan.device_budget_bytes

    def _unwrap(self, is_joint: bool) -> None:
        """The stock tools leave a trained model on the device."""
        self._handle.unwrap(is_joint)
        model, device, size_bytes = self._elixir.module, self._handle.device, self._handle.weight_bytes
        if device.type == "cpu":
            return
        try:
            if self._fits_the_device():
                model.to(device)
                return
        except torch.OutOfMemoryError:
            model.cpu()
        warnings.warn(
            f"the plain model is on the CPU, as {device} has no room for {format_bytes(size_bytes)}", stacklevel=4
        )

    def _merge(self, module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_training():
            return method(*args, **kwargs)
        is_joint = self._handle.all_ranks_come()
        # A model that only the plan can run is merged in its shards, where that gives the same bits.
        if self._fits_the_device() or not is_joint or self._handle.is_cast or self._elixir.plan.mesh is not None:
            self._unwrap(is_joint)
        return method(*args, **kwargs)

    def _resize(self, module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (args or kwargs) and not self._is_training():  # Without a size it only returns the embedding.
            self._unwrap(self._handle.all_ranks_come())
        return method(*args, **kwargs)

    def _apply(self, module: nn.Module, method: Callable[..., Any], convert: Any, *args: Any, **kwargs: Any) -> Any:
        """Behind `to()`, `cpu()` and `half()`. One that changes nothing leaves the model wrapped."""
        device = self._handle.device
        probes = [torch.empty(0, dtype=dtype, device=device) for dtype in {p.dtype for p in module.parameters()}]
        changes = any((convert(probe).dtype, convert(probe).device) != (probe.dtype, probe.device) for probe in probes)
        if changes or any(frame.f_code.co_name in _TAKEOVERS for frame, _ in traceback.walk_stack(None)):
            if self._is_training():
                raise ElixirError("the plan decides devices and dtypes in training. Move or cast the model afterwards")
            self._elixir.unwrap()
            method(convert, *args, **kwargs)
            self._handle.note_moved()
            return module
        return method(convert, *args, **kwargs)
