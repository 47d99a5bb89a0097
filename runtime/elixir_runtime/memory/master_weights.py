"""fp32 master weights for 16-bit weights, each kept as the weight itself and a remainder.

A bf16 weight is the upper half of an fp32 number, rounded. So its remainder is the signed difference between the two
bit patterns, which takes 2 bytes where a separate master would take 4. An fp16 weight has no such relation to fp32,
so its remainder is simply all of the master.

The weight is the authority: if the user has edited it in place, the master follows. The kernels in `optim.kernels`
apply these same rules.
"""

import torch


def join(weights: torch.Tensor, remainder: torch.Tensor | None) -> torch.Tensor:
    """The master weights. Without a remainder, those are the weights themselves."""
    if remainder is None:
        return weights
    if weights.dtype == torch.float16:
        return torch.where(remainder.half() == weights, remainder, weights.float())
    master = weights.float()
    # Stale low bits would turn an edited zero into NaN.
    master.view(torch.int32).add_(remainder.masked_fill(weights == 0, 0))
    return master


def split(master: torch.Tensor, weights: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor | None:
    """Store fp32 master weights in `weights` and `remainder`. For bf16, returns a mask of the clamped remainders.

    Rounding to even leaves a difference from -32768 to 32768. The last of those does not fit 16 bits, and is stored
    as 32767, which makes that master smaller by one unit in its last place.
    """
    weights.copy_(master)
    if weights.dtype == torch.float16:
        remainder.copy_(master)
        return None
    difference = (master.view(torch.int32) - weights.float().view(torch.int32)).masked_fill_(~weights.isfinite(), 0)
    clamped = difference == 32768
    remainder.copy_(difference.clamp_(max=32767))
    return clamped
