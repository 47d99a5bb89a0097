"""The GPU's one-pass Adam: unscale, clip, update and round. See `master_weights` for the masters."""

import torch
import triton
import triton.language as tl

from elixir_planner.utils.dtypes import master_dtype

from .args import KEYS, Hyper, Operands

_BLOCK = 2048


@triton.jit
def _adam(  # type: ignore[no-untyped-def]
    w_ptr, remainder_ptr, g_ptr, m_ptr, v_ptr, factor_ptr, numel,
    sign, l2, decay, mix1, beta2, mix2, step_size, correction2, eps,
    IS_BF16: tl.constexpr, IS_FP16: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < numel
    stored = tl.load(w_ptr + at, inside)
    weight = stored.to(tl.float32)
    if IS_BF16:
        low = tl.where(weight == 0, 0, tl.load(remainder_ptr + at, inside).to(tl.int32))
        weight = (weight.to(tl.int32, bitcast=True) + low).to(tl.float32, bitcast=True)
    if IS_FP16:
        master = tl.load(remainder_ptr + at, inside)
        weight = tl.where(master.to(tl.float16) == stored, master, weight)
    grad = tl.load(g_ptr + at, inside).to(tl.float32) * (tl.load(factor_ptr).to(tl.float32) * sign) + l2 * weight
    mean = tl.load(m_ptr + at, inside)
    mean += (grad - mean) * mix1
    square = tl.load(v_ptr + at, inside) * beta2 + mix2 * grad * grad
    weight = weight * decay - tl.div_rn(step_size * mean, tl.sqrt_rn(square) * correction2 + eps)
    tl.store(m_ptr + at, mean, inside)
    tl.store(v_ptr + at, square, inside)
    if IS_BF16:
        bits = tl.where(weight == weight, weight.to(tl.int32, bitcast=True), 0x7FC00000)  # Rounding must keep a NaN.
        high = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(w_ptr + at, high.to(tl.int16).to(tl.bfloat16, bitcast=True), inside)
        tl.store(remainder_ptr + at, tl.minimum(bits - (high << 16), 32767).to(tl.int16), inside)
    else:
        tl.store(w_ptr + at, weight.to(w_ptr.dtype.element_ty), inside)
    if IS_FP16:
        tl.store(remainder_ptr + at, weight, inside)


def run(operands: Operands, hyper: Hyper, factor: torch.Tensor, threads: int) -> None:
    operands.check(len(KEYS))
    weights, remainder, grad, (mean, square) = operands
    numel, dtype = len(weights), weights.dtype
    _adam[(triton.cdiv(numel, _BLOCK),)](
        weights, weights if remainder is None else remainder, grad, mean, square, factor, numel, *hyper,
        IS_BF16=dtype == torch.bfloat16, IS_FP16=dtype == torch.float16, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip


def warm_up(device: torch.device, dtype: torch.dtype) -> None:
    """Compile now, so that a failure shows before any real weight is touched."""

    def zeros(dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(64, dtype=dtype, device=device)

    remainder_dtype = master_dtype(dtype)
    state = zeros(torch.float32), zeros(torch.float32)
    operands = Operands(zeros(dtype), zeros(remainder_dtype) if remainder_dtype else None, zeros(dtype), state)
    run(operands, Hyper(*[0.5] * len(Hyper._fields)), zeros(torch.float64)[0], 1)
