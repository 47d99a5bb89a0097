"""Stands in for cuDNN's recurrent kernels in a trace: it allocates what they do, and does as much arithmetic.

Only a GPU can ask cuDNN for its sizes. These are fitted to two shapes of each cell, under torch 2.11 on an H100.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from elixir_planner.utils.units import MIB

_WORKSPACE_BYTES = 8 * MIB  # For each layer and direction.


class _Cell(NamedTuple):
    """Memory is counted in hidden states of the whole sequence, for each layer and direction."""

    gates: int
    kept: int  # From forward to backward.
    workspace: float


_CELLS = {"lstm": _Cell(4, 5, 3.3), "gru": _Cell(3, 6, 2.7), "rnn_tanh": _Cell(1, 1, 2.7), "rnn_relu": _Cell(1, 1, 2.7)}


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
        workspace_bytes = int(hidden_bytes * max(layers * cell.workspace, cell.gates + 1))
        workspace_bytes += weights.nbytes + layers * directions * _WORKSPACE_BYTES
        sizes = states[0].shape[-1] * directions, hidden_bytes * (layers * cell.kept + between), workspace_bytes
        return _Run.apply(sizes, x.to(dtype), weights, *(each.to(dtype) for each in states))

    return run


KERNELS = {
    f"{name}.{form}": _kernel(cell, packed=form == "data")
    for name, cell in _CELLS.items()
    for form in ("input", "data")
}
