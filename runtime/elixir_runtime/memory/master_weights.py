"""fp32 masters of 16-bit weights.

A bf16 weight is the upper half of an fp32 number, rounded. Its master is stored as the signed difference between
the two bit patterns, which takes 2 bytes instead of 4. An fp16 weight has an ordinary fp32 master beside it.

The weight is the authority: if the user has edited it in place, the master follows. The kernels in `update`
apply these same rules.
"""

import torch


def join(weights: torch.Tensor, remainder: torch.Tensor | None) -> torch.Tensor:
    """The master. Weights that need none are returned themselves."""
    if remainder is None:
        return weights
    if weights.dtype == torch.float16:
        return torch.where(remainder.half() == weights, remainder, weights.float())
    master = weights.float()
    # Stale low bits would turn an edited zero into NaN.
    master.view(torch.int32).add_(remainder.masked_fill(weights == 0, 0))
    return master


def split(master: torch.Tensor, weights: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor | None:
    """Store an fp32 master. Returns a mask of the bf16 masters that are now one unit in the last place short.

    Rounding to even leaves a difference from -32768 to 32768, and the last of those does not fit.
    """
    weights.copy_(master)
    if weights.dtype == torch.float16:
        remainder.copy_(master)
        return None
    difference = (master.view(torch.int32) - weights.float().view(torch.int32)).masked_fill_(~weights.isfinite(), 0)
    clamped = difference == 32768
    remainder.copy_(difference.clamp_(max=32767))
    return clamped
