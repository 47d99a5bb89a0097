"""What one step is, and what `precision` casts. The tracer and the runtime share these rules."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.utils.pytree import tensors_in

StepFn = Callable[[Any, Any], Any]
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def call_model(model: nn.Module, inp: Any) -> Any:
    if isinstance(inp, Mapping):
        return model(**inp)
    return model(*inp) if isinstance(inp, tuple | list) else model(inp)


def loss_of(output: Any) -> torch.Tensor:
    """`.loss`, else the scalar outputs if one comes first, as in `(loss, logits)`, else the sum of all outputs."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, torch.Tensor):
        return loss if loss.dim() == 0 else loss.mean()
    floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point() or tensor.requires_grad]
    # Without gradients, as in evaluation, a loss can be told from other outputs only if it is the one candidate.
    lone = floats[:1] if floats and floats[0].dim() == 0 and all(other.dim() for other in floats[1:]) else floats
    is_clear = len(lone) == 1 and (not torch.is_grad_enabled() or getattr(lone[0], "is_remote", False))
    terms = lone if is_clear else [tensor for tensor in floats if tensor.requires_grad]
    if not terms:
        raise ElixirError(
            f"the model's output ({type(output).__name__}) has no tensor that needs a gradient. "
            "Pass step_fn=lambda model, inp: ..., returning the loss, or give forward_backward a loss_fn"
        )
    if terms[0].dim() == 0:
        terms = [term for term in terms if term.dim() == 0]
        if len(terms) == 1 and terms[0].is_floating_point():
            return terms[0]
    sums = [term.sum(dtype=torch.promote_types(term.dtype, torch.float32)).real for term in terms]
    return sum(sums[1:], sums[0])


def cast_dtype(tensor: torch.Tensor, precision: str | None) -> torch.dtype:
    """The dtype in which a weight or an input is used. Quantised 8-bit floats stay as they are."""
    if precision is None or not tensor.is_floating_point() or tensor.element_size() < 2:
        return tensor.dtype
    return PRECISIONS[precision]
