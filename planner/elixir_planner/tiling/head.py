"""Makes a model's output head return deferred logits, so that its loss is computed in token tiles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from elixir_planner.plan.schema import TiledModule
from elixir_planner.utils.forward_override import ForwardOverride
from elixir_planner.utils.torch_compat import in_custom_function, in_transform

from .logits import defer_linear
from .loss import HeadTiling, Linear
from .tile_loss import tile_loss
from .weight_copies import copy_of, is_ordinary

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


def _operands(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Linear | None:
    """Those of a call that amounts to a linear layer on rows of tokens."""
    if func is functional.linear and len(args) > 1:
        layer = Linear(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias"))
    elif func in _MATMULS and len(args) == 2 and args[1].dim() == 2:
        layer = Linear(args[0], args[1].t(), None)
    else:
        return None
    is_dense = all(each is None or (each.layout == torch.strided and not each.is_nested) for each in layer)
    if not (is_dense and layer.hidden.dim() > 1 and layer.weight.dim() == 2 and layer.hidden.numel()):
        return None
    fits = layer.hidden.shape[-1] == layer.weight.shape[1] and layer.hidden.device == layer.weight.device
    return layer if fits and (layer.bias is None or layer.bias.shape == layer.weight.shape[:1]) else None


def _dtype_of(layer: Linear) -> torch.dtype | None:
    """The float dtype in which the layer would run, if there is one."""
    dtypes, device = {each.dtype for each in layer if each is not None}, layer.hidden.device.type
    if not all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes):
        return None
    if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device)
    return dtypes.pop() if len(dtypes) == 1 else None


class _Deferring(TorchFunctionMode):
    def __init__(self, tiling: HeadTiling) -> None:
        super().__init__()
        self._tiling = tiling

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        layer = _operands(func, args, kwargs)
        logits = None if layer is None else self._defer(layer)
        return func(*args, **kwargs) if logits is None else logits

    def _defer(self, layer: Linear) -> torch.Tensor | None:
        dtype, width = _dtype_of(layer), layer.hidden.shape[-1]
        is_training = torch.is_grad_enabled()
        # Outside training, the logits are likely to be read. A few, as in generation, are smaller than the weight.
        if dtype is None or not (is_training or layer.hidden.numel() // width > max(self._tiling.tokens, width)):
            return None
        hidden = layer.hidden.to(dtype, copy=not is_training)
        weight, bias = (None if each is None else copy_of(each, dtype) for each in (layer.weight, layer.bias))
        copies = Linear(hidden, weight, bias)
        if not all(each is None or is_ordinary(each) for each in copies):
            return None
        return defer_linear(copies, len(layer.weight), self._tiling)


class TiledHead(ForwardOverride):
    """The module's own `forward` still runs. Only the linear layer in it is deferred."""

    def __init__(self, module: nn.Module, planned: TiledModule, compile: Compile) -> None:
        super().__init__(module)
        self._tiling = HeadTiling(planned.tokens, planned.recomputes, compile(tile_loss))

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if in_transform() or in_custom_function():
            return self.__wrapped__(*args, **kwargs)
        with _Deferring(self._tiling):
            return self.__wrapped__(*args, **kwargs)
