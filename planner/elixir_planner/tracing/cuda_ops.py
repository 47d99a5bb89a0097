"""Makes a trace on the CPU pick the operators that a GPU would, where those save different tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from elixir_planner.utils.torch_compat import temporary_aten_kernels

from . import cudnn_rnn
from .attention import AMPERE, attention
from .patching import overridden


def _dropout(tensor: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return torch.ops.aten.native_dropout(tensor, p, True)[0] if train and p > 0 else tensor


@contextmanager
def gpu_kernels(capability: int) -> Iterator[None]:
    """For a card of this compute capability, such as 86. True stands for any card that has flash attention.

    They are registered in the dispatcher, so that the model's own checkpointing recomputes with the same operators.
    """
    capability = AMPERE if capability is True else capability
    start_autocast = torch.autocast.__init__

    def on_the_cpu(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    kernels: dict[str, Callable[..., Any]] = {
        "scaled_dot_product_attention": partial(attention, capability),
        "dropout": _dropout,
    }
    rnn_kernels = cudnn_rnn.KERNELS if torch.backends.cudnn.enabled else {}
    with (
        temporary_aten_kernels({**kernels, **rnn_kernels}, "AutogradCPU"),
        overridden(torch.autocast, "__init__", on_the_cpu),
    ):
        yield
