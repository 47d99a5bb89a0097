"""Stands in for cuDNN's recurrent kernels in a trace: it allocates what they do, and does as much arithmetic.

Only a GPU can ask cuDNN for its sizes. These are fitted to cover 12 shapes of each cell in fp32 and bf16,
measured under torch 2.11 on an H100.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from elixir_planner.utils.units import MIB

_WORKSPACE_BYTES = 9 * MIB  # For each layer and direction.


class _Cell(NamedTuple):
    """Each field is a factor. Those of the first four count hidden states of the whole sequence, in all directions."""

    kept: int  # From forward to backward, for each layer.
    workspace: float
    bidirectional: float  # More workspace for two directions...
    stacked: float  # ...and more again if there are several layers too.
    wide_input: float  # Workspace for the part of the input that is wider than the hidden state, in each direction.
    states: float  # Workspace for the final states.
    wide_fp32_bytes: int = 0  # No factor: a fixed amount more, for a wide input in fp32.


_PLAIN = _Cell(1, 5.0, 0.6, 1.8, 3.4, 6.0, 72 * MIB)
_CELLS = {
    "lstm": _Cell(5, 5.5, 1.8, 0.0, 3.2, 17.6),
    "gru": _Cell(6, 5.0, 1.3, 0.3, 3.4, 9.8),
    "rnn_tanh": _PLAIN,
    "rnn_relu": _PLAIN,
}


def _workspace_bytes(cell: _Cell, x: torch.Tensor, state: torch.Tensor, directions: int, itemsize: int) -> int:
    """`state` has a row for each layer and direction. It does not count the weights' copy."""
    positions, hidden = math.prod(x.shape[:-1]) * directions, state.shape[-1]
    factor = cell.workspace
    if directions == 2:
        factor += cell.bidirectional + (cell.stacked if len(state) > 2 else 0.0)
    numel = positions * (factor * hidden + cell.wide_input * max(x.shape[-1] - hidden, 0)) + cell.states * state.numel()
    fixed_bytes = cell.wide_fp32_bytes if itemsize >= 4 and x.shape[-1] > hidden else 0
    return int(numel * itemsize) + len(state) * _WORKSPACE_BYTES + fixed_bytes


def _multiply(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Every weight meets every position once. The result has one element for each position."""
    column = x[..., 0].reshape(-1, 1)
    return column.expand(-1, len(weights)) @ weights.unsqueeze(1)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: Any, x: torch.Tensor, weights: torch.Tensor, *states: torch.Tensor) -> Any:
        width, reserve_bytes, ctx.workspace_bytes = sizes
        work = _multiply(x, weights)
        output, reserve = work.new_empty((*x.shape[:-1], width)), work.new_empty(reserve_bytes, dtype=torch.uint8)
        finals = [work.new_empty(state.shape) for state in states]
        work.new_empty(ctx.workspace_bytes, dtype=torch.uint8)
        ctx.save_for_backward(output, reserve, x, weights, *states)
        ctx.set_materialize_grads(False)
        return output, *finals

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, *_: Any) -> Any:
        output, _reserve, x, weights, *states = ctx.saved_tensors
        grad = torch.zeros_like(output) if grad is None else grad.contiguous()
        _multiply(x, weights)
        work = _multiply(grad, weights)
        grads = [work.new_empty(tensor.shape) for tensor in (x, weights, *states)]
        work.new_empty(ctx.workspace_bytes, dtype=torch.uint8)
        return None, *grads


def _kernel(cell: _Cell, packed: bool) -> Callable[..., Any]:
    def run(x: torch.Tensor, *args: Any) -> Any:
        args = args[1:] if packed else args  # A packed sequence comes with its batch sizes.
        state, parameters, _, layers, dropout, train, bidirectional = args[:7]
        states = list(state) if isinstance(state, list | tuple) else [state]
        directions = 2 if bidirectional else 1
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else parameters[0].dtype
        # A plan's chunks are not in cuDNN's layout, so each call copies the weights.
        weights = torch.cat([parameter.flatten() for parameter in parameters]).to(dtype)
        hidden_bytes = math.prod(x.shape[:-1]) * states[-1].shape[-1] * directions * dtype.itemsize
        between = (layers - 1) * (3 if train and dropout > 0 else 1)  # Each layer's output. Dropout's part is a guess.
        workspace_bytes = weights.nbytes + _workspace_bytes(cell, x, states[-1], directions, dtype.itemsize)
        sizes = states[0].shape[-1] * directions, hidden_bytes * (layers * cell.kept + between), workspace_bytes
        return _Run.apply(sizes, x.to(dtype), weights, *(each.to(dtype) for each in states))

    return run


KERNELS = {
    f"{name}.{form}": _kernel(cell, packed=form == "data")
    for name, cell in _CELLS.items()
    for form in ("input", "data")
}
