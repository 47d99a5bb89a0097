"""Picks the attention kernel that `scaled_dot_product_attention` would run on a given card.

The choice decides the memory: the fused kernels save a few tensors the size of the query, and the math kernel saves
the square matrix of scores. The rules follow `sdp_utils.cpp` in torch's source. Where releases differ in a way that
is not known here, they give the kernel that needs more memory.

A card's capability is CUDA's compute capability without the dot, such as 86 for an RTX 3090.
"""

import os
from typing import Literal, NamedTuple

import torch
from torch.backends import cuda as switches

from elixir_planner.utils.torch_compat import cudnn_attention, efficient_attention, flash_attention, math_attention

Kernel = Literal["cudnn", "flash", "efficient", "math"]
AMPERE = 80  # The first with bf16 and flash attention.
_PREFERS_CUDNN = (90, 100, 103)
_SMALL_SHARED_MEMORY = (86, 87, 89, 120, 121)  # Flash attention's backward does not fit for some wide heads.


class Call(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    dropout: float
    is_causal: bool

    @property
    def is_half(self) -> bool:
        return self.query.dtype in (torch.float16, torch.bfloat16)

    @property
    def widths(self) -> tuple[int, int]:
        return self.query.shape[-1], self.value.shape[-1]


def _has_new_cudnn() -> bool:
    """Wheels for CUDA 12 come with a cuDNN that torch does not prefer. A build without CUDA plans for a new one."""
    return torch.version.cuda is None or int(torch.version.cuda.partition(".")[0]) >= 13


def _takes_cudnn(call: Call, capability: int) -> bool:
    is_preferred = capability in _PREFERS_CUDNN and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    return (
        is_preferred
        and _has_new_cudnn()
        and switches.cudnn_sdp_enabled()
        and not torch.are_deterministic_algorithms_enabled()
        and call.is_half
        and all(width <= 128 and width % 8 == 0 for width in call.widths)
        and call.key.shape[-2] > 1
        and ((16 * call.dropout).is_integer() or torch.__version__ < "2.12")  # Until then, it rounded in silence.
        and (call.mask is None or not call.mask.requires_grad)
    )


def _takes_flash(call: Call, capability: int) -> bool:
    width = call.widths[0]
    is_too_wide = capability in _SMALL_SHARED_MEMORY and width > 192 and (width <= 224 or call.dropout > 0)
    return (
        capability >= AMPERE
        and switches.flash_sdp_enabled()
        and call.is_half
        and call.mask is None
        and width == call.widths[1] <= 256
        and not (is_too_wide and any(tensor.requires_grad for tensor in (call.query, call.key, call.value)))
        and not (call.is_causal and call.query.shape[-2] != call.key.shape[-2])
    )


def _takes_efficient(call: Call, capability: int) -> bool:
    alignment = 8 if call.is_half else 4 if capability >= AMPERE else 1
    return (
        switches.mem_efficient_sdp_enabled()
        and (capability >= AMPERE or call.query.dtype != torch.bfloat16)
        and (call.query.shape[1] == call.key.shape[1] or torch.__version__ >= "2.14")  # Grouped queries.
        and all(width % alignment == 0 for width in call.widths)
    )


def choose_kernel(call: Call, capability: int) -> Kernel:
    operands = [tensor for tensor in call[:4] if isinstance(tensor, torch.Tensor)]
    if (
        any(tensor.dim() != 4 or tensor.shape[0] != call.query.shape[0] for tensor in operands[:3])
        or call.query.dtype == torch.float64
        or any(tensor.stride(-1) != 1 for tensor in operands)  # Such as a permuted position bias.
    ):
        return "math"
    if _takes_cudnn(call, capability):
        return "cudnn"
    if _takes_flash(call, capability):
        return "flash"
    return "efficient" if _takes_efficient(call, capability) else "math"


def attention(
    capability: int,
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
    """`scaled_dot_product_attention`, as a card of this capability runs it."""
    kernel = choose_kernel(Call(query, key, value, attn_mask, float(dropout_p), is_causal), capability)
    if kernel == "flash":
        return flash_attention(query, key, value, dropout_p, is_causal, scale=scale)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, float("-inf"))
    if kernel == "math":
        return math_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    fused = cudnn_attention if kernel == "cudnn" else efficient_attention
    return fused(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)
