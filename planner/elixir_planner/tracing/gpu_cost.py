"""What some of a GPU's kernels cost beyond an operator's plain arithmetic and traffic, which `op_cost` counts."""

import math
from typing import Any

import torch

from elixir_planner.utils.torch_compat import named_arguments, tensors_of

from .ir import Op

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_REDUCTIONS = ("sum", "mean")
# The fastest kernels for 16-bit products need rows that start on multiples of 8 elements, which a vocabulary of 50,257
# denies them. For a smaller common factor, this is the rate of those that remain, relative to the card's rate in fp32.
# The first two were measured on an H100, and the third is assumed.
_UNALIGNED_SPEEDS = {1: 2.35, 2: 4.8, 4: 7.0}
_DEPTHWISE_SPEED = 0.18  # Likewise. A convolution of each channel by itself has no use for tensor cores.
# A reduction over rows, as `Reduce.cuh` in torch's source lays it out. A thread block takes this many columns, and
# between these numbers of rows. There are as many blocks as fill a card, which is taken to be the largest, a B200.
_BLOCK_COLUMNS, _LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS, _CARD_BLOCKS = 128, 64, 1024, 148 * 16


def add_gpu_cost(op: Op, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], result: Any) -> None:
    """After `op_cost.measure`."""
    if func.namespace != "aten" or any(tensor.layout != torch.strided for tensor in inputs):
        return
    if op.name in _PRODUCTS and op.kind == "half":
        *_, left, right = tensors_of(*args)
        alignment = math.gcd(8, *map(_row_stride, (left, right, result)))
        op.float_flops = op.flops / _UNALIGNED_SPEEDS.get(alignment, math.inf)
    elif op.kind == "convolution":
        named = named_arguments(func, args, kwargs)
        if named["groups"] > 1 and named["weight"].shape[1] == 1:
            op.float_flops = op.flops * 2 / named["input"].element_size() / _DEPTHWISE_SPEED
    elif op.name in _REDUCTIONS:
        op.workspace_bytes = _partial_sum_bytes(inputs[0], named_arguments(func, args, kwargs).get("dim"), result)


def _row_stride(matrix: torch.Tensor) -> int:
    """Of the matrix or of its transpose, whichever lies in memory row by row. A vector has none."""
    return max(matrix.stride()[-2:]) if min(matrix.shape[-2:]) > 1 else 0


def _partial_sum_bytes(source: torch.Tensor, dims: list[int] | None, result: torch.Tensor) -> int:
    """Where the dimension that is contiguous remains, as in a bias's gradient, each block gets room for its sums.

    torch gives it far more than it uses: for each column, as many fp32 numbers as the block has columns.
    """
    columns, long_dims = result.numel(), [dim for dim in range(source.dim()) if source.shape[dim] > 1]
    if (
        not dims
        or not columns
        or not long_dims
        or min(long_dims, key=source.stride) in [d % source.dim() for d in dims]
    ):
        return 0
    rows, across = source.numel() // columns, -(-columns // _BLOCK_COLUMNS)
    if rows < _MOST_BLOCK_ROWS or across > _CARD_BLOCKS:
        return 0
    down = max(min(-(-_CARD_BLOCKS // across), -(-rows // _LEAST_BLOCK_ROWS)), -(-rows // _MOST_BLOCK_ROWS))
    return max(source.element_size(), 4) * columns * min(columns, _BLOCK_COLUMNS) * down
