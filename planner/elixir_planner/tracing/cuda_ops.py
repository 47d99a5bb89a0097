"""Makes a trace on the CPU pick the operators that a GPU would, where those save different tensors."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from elixir_planner.utils.torch_compat import (
    efficient_attention,
    flash_attention,
    math_attention,
    temporary_aten_kernels,
)

from . import cudnn_rnn
from .patching import overridden


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Flash attention where it applies, then the memory-efficient kernel, then plain matrix products."""
    operands = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    # A fused kernel needs every last dimension dense, the mask's too. A permuted position bias is not.
    fusable = query.dim() == 4 and query.dtype != torch.float64 and all(t.stride(-1) == 1 for t in operands)
    half = query.element_size() == 2
    if fusable and half and attn_mask is None and query.shape[-1] == value.shape[-1] <= 256:
        return flash_attention(query, key, value, dropout_p, is_causal, scale=scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, float("-inf"))
    if fusable and query.shape[1] == key.shape[1] and query.shape[-1] % (8 if half else 4) == 0:
        if attn_mask is not None:
            attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return efficient_attention(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)
    return math_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _dropout(tensor: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    return torch.ops.aten.native_dropout(tensor, p, True)[0] if train and p > 0 else tensor


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Registered in the dispatcher, so that the model's own checkpointing recomputes with the same operators."""
    start_autocast = torch.autocast.__init__

    def on_the_cpu(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    with (
        temporary_aten_kernels() as library,
        overridden(torch.autocast, "__init__", on_the_cpu),
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")
            library.impl("dropout", _dropout, "AutogradCPU")
            if torch.backends.cudnn.enabled:
                for name, kernel in cudnn_rnn.KERNELS.items():
                    library.impl(name, kernel, "AutogradCPU")
        yield
