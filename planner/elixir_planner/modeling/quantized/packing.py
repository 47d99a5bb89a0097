"""Makes a quantised weight into an ordinary frozen parameter, which can be sharded and offloaded like any other.

Packing lays all of a weight's parts end to end in one flat tensor of bytes. That takes the weight's place, as the same
Python object. The layer's `forward` then views the bytes as the parts again, wherever they lie at the moment, and
gives those to the library. Unpacking restores the library's own parameter.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from elixir_planner.errors import ElixirError
from elixir_planner.plan.storage import ALIGN_NUMEL
from elixir_planner.utils.forward_override import ForwardOverride
from elixir_planner.utils.torch_compat import FakeTensor, swap_identity
from elixir_planner.utils.units import round_up

from .formats import Format, Parts, format_of

_ATTRIBUTE = "_packed_weight"


def packed_bytes(format: Format) -> int:
    return sum(round_up(meta.nbytes, ALIGN_NUMEL) for meta in format.metas.values())


def parts_in(format: Format, packed: torch.Tensor) -> Parts:
    starts = itertools.accumulate((round_up(meta.nbytes, ALIGN_NUMEL) for meta in format.metas.values()), initial=0)
    return {
        name: packed[start : start + meta.nbytes].view(meta.dtype).view(meta.shape)
        for (name, meta), start in zip(format.metas.items(), starts, strict=False)
    }


def packed_from(format: Format, parts: Parts, name: str) -> torch.Tensor:
    packed = torch.zeros(packed_bytes(format), dtype=torch.uint8, device="cpu")
    for key, home in parts_in(format, packed).items():
        if (parts[key].dtype, parts[key].numel()) != (home.dtype, home.numel()):
            raise ElixirError(f"the {key} of {name} does not fit a weight of shape {tuple(format.shape)} in its format")
        home.copy_(parts[key].detach().reshape(home.shape))
    return packed


def _on_real_bytes(function: Callable[..., torch.Tensor], packed: torch.Tensor, *others: Any) -> Any:
    """The runtime's lazy weights intercept every view and operator, and one use of the parts takes a score of those."""
    run = getattr(packed, "as_one_operator", operator.call)
    return run(function, packed, *others)


def _traced_weight(format: Format, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For the tracer: reads the bytes, and takes the memory and the traffic that dequantising does."""
    scratch = packed.amax().expand(format.shape.numel() * format.scratch_bytes).contiguous()
    return scratch[0].to(dtype).expand(format.shape).contiguous()


def _traced_linear(format: Format, x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """For the tracer: the product, while the memory that the library's kernels take for each token is held."""
    scratch = x.new_empty((*x.shape[:-1], format.token_bytes), dtype=torch.uint8) if format.token_bytes else None
    output = functional.linear(x, _traced_weight(format, packed, x.dtype), bias)
    if scratch is not None:
        scratch.zero_()
    return output


class _Linear(torch.autograd.Function):
    """Saves the packed bytes, and dequantises them again in backward."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, packed: torch.Tensor, bias: Any, layer: Any, format: Format) -> torch.Tensor:
        ctx.format, ctx.input_dtype = format, x.dtype
        ctx.save_for_backward(packed)
        if isinstance(packed, FakeTensor):
            return _traced_linear(format, x, packed, bias)
        return _on_real_bytes(lambda real, bias: format.linear(layer, x, parts_in(format, real), bias), packed, bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:  # type: ignore[override]
        (packed,), format, grad_x = ctx.saved_tensors, ctx.format, None
        dtype = format.backward_dtype(ctx.input_dtype, grad.dtype)
        if ctx.needs_input_grad[0] and isinstance(packed, FakeTensor):
            grad_x = grad.to(dtype) @ _traced_weight(format, packed, dtype)
        elif ctx.needs_input_grad[0]:
            weight = _on_real_bytes(lambda real: format.dequantize(parts_in(format, real), dtype), packed)
            grad_x = grad.to(dtype) @ weight
        return grad_x, None, grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None, None, None


class PackedWeight(ForwardOverride):
    """Packs a layer's weight when it is made. Without `keeps_values`, the packed weight is on the meta device."""

    def __init__(self, name: str, layer: Any, format: Format, keeps_values: bool) -> None:
        self.name, self.format, self.weight, self._is_packed = name, format, layer.weight, True
        has_values = keeps_values and not layer.weight.is_meta
        if has_values:
            packed = packed_from(format, format.parts_of(layer), name)
            format.strip(layer)
        else:
            packed = torch.empty(packed_bytes(format), dtype=torch.uint8, device="meta")
        swap_identity(layer.weight, original := nn.Parameter(packed, requires_grad=False))
        self._original = None if has_values else original
        super().__init__(layer)
        vars(layer)[_ATTRIBUTE] = self

    @torch.compiler.disable
    def __call__(self, x: torch.Tensor) -> Any:
        if not self._is_packed:
            return self.__wrapped__(x)
        layer: Any = self.module
        dtype = self.format.compute_dtype(layer, x)
        bias = None if layer.bias is None else layer.bias.to(dtype)
        output = _Linear.apply(x.to(dtype), layer.weight, bias, layer, self.format)
        return output.to(x.dtype) if self.format.keeps_input_dtype else output

    def unpack(self) -> None:
        """A weight that has no values becomes what it was before, if that is known."""
        original: torch.Tensor | None = self._original
        if original is None or not self.weight.is_meta:
            parts = {name: part.clone() for name, part in parts_in(self.format, self.weight.detach()).items()}
            original = self.format.weight_of(self.module, parts)
        swap_identity(self.weight, original)
        del vars(self.module)[_ATTRIBUTE]
        self._is_packed, self._original = False, None
        if vars(self.module).get("forward") is self:  # Otherwise a later override still calls this one.
            self.remove()


def quantized_layers(model: nn.Module) -> dict[int, tuple[str, nn.Module, Format]]:
    """Those that are not packed, by the id of their weight, each with the name of that."""
    found: dict[int, tuple[str, nn.Module, Format]] = {}
    for prefix, layer in model.named_modules() if isinstance(model, nn.Module) else ():
        if format := format_of(layer):
            name = f"{prefix}.weight".lstrip(".")
            if layer.weight.requires_grad or id(layer.weight) in found:
                raise ElixirError(f"{name} is quantised, so it must be frozen and untied. Train adapters beside it")
            found[id(layer.weight)] = name, layer, format
    return found


def packed_weights(model: nn.Module) -> dict[int, PackedWeight]:
    """By the id of each weight."""
    return {id(each.weight): each for layer in model.modules() if (each := vars(layer).get(_ATTRIBUTE)) is not None}


def pack(model: nn.Module, keeps_values: bool = True) -> list[PackedWeight]:
    return [PackedWeight(name, layer, format, keeps_values) for name, layer, format in quantized_layers(model).values()]


@contextlib.contextmanager
def shown_packed(model: nn.Module) -> Iterator[bool]:
    """For a trace, which needs no values. Yields whether anything is quantised. Afterwards the model is as it was."""
    packed = pack(model, keeps_values=False)
    try:
        yield bool(packed)
    finally:
        for weight in packed:
            weight.unpack()
