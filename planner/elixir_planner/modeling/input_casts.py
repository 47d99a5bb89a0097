"""Casts a model's float inputs to the plan's precision, apart from those that must keep their values.

A target of 1001 is 1000 in bf16. So an input keeps its dtype if the traced step showed that it can: it meets 16-bit
tensors only in operators that promote, and in loss functions. The tracer and the runtime share these rules.
"""

import dataclasses
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from elixir_planner.plan import Plan
from elixir_planner.utils.pytree import map_tensors, tensors_in

from .step import cast_dtype

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_OTHER_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}
_STRICT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNN, nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell)


def positional_names(model: nn.Module) -> list[str]:
    """So that an input has one name, whether it is passed by position or by keyword."""
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """The samples in a list of samples share their names, since their number changes from batch to batch."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_tensors(item, f"{name}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _named_tensors(item, f"{name}[{'' if isinstance(item, Mapping) else index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _named_tensors({f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}, name)


def any_position(name: str) -> str:
    """`targets[]` for `targets[3]`: the name of all the tensors in that list."""
    return re.sub(r"\[\d+\]$", "[]", name)


def map_inputs(
    positional: list[str], arguments: Arguments, change: Callable[[torch.Tensor, frozenset[str]], torch.Tensor]
) -> Arguments:
    """Replace each tensor among a call's arguments. `change` is also given its names, such as `batch.labels`."""

    def map_argument(value: Any, argument: str) -> Any:
        names: dict[int, set[str]] = defaultdict(set)
        for name, tensor in _named_tensors(value, argument):
            names[id(tensor)].add(name)
        return map_tensors(value, lambda tensor: change(tensor, frozenset(names[id(tensor)] or {argument})))

    args, kwargs = arguments
    keys = [*positional, *map(str, range(len(positional), len(args)))]
    return tuple(map(map_argument, args, keys)), {key: map_argument(value, key) for key, value in kwargs.items()}


class WideLosses(TorchFunctionMode):
    """Computes a loss of a 16-bit prediction and a wider target in the wider dtype, as autocast does.

    Several of torch's loss functions refuse mixed dtypes, some of them only in backward.
    """

    def __init__(self, on_widening: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._on_widening = on_widening

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name.endswith("_loss") or name in _OTHER_LOSSES:
            dtypes = {tensor.dtype for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()}
            if len(dtypes) > 1:
                self._on_widening()
                widest = torch.float64 if torch.float64 in dtypes else torch.float32
                args, kwargs = map_tensors((args, kwargs), lambda t: t.to(widest) if t.is_floating_point() else t)
        return func(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class InputCasts:
    """`uncast` names the inputs that keep their dtype. `widens_losses` is set if a loss function then meets two."""

    precision: str | None
    uncast: frozenset[str] = frozenset()
    widens_losses: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "InputCasts":
        return cls(plan.precision, frozenset(plan.uncast_inputs), plan.widens_losses)

    def dtype(self, tensor: torch.Tensor, names: frozenset[str]) -> torch.dtype:
        is_uncast = all(name in self.uncast or any_position(name) in self.uncast for name in names)
        return tensor.dtype if is_uncast else cast_dtype(tensor, self.precision)


def _cast_to_the_weights(layer: nn.Module, args: tuple[Any, ...]) -> Any:
    """A forward pre-hook for a layer that would raise if it were given another dtype than its weights'."""
    if not (args and isinstance(args[0], torch.Tensor) and args[0].dtype in (torch.float32, torch.float64)):
        return None
    return args[0].to(next(layer.parameters(), args[0]).dtype), *args[1:]


class InputCaster:
    """Applies `casts` to a model. Call `enter` from a forward pre-hook, and `leave` from a hook that always runs."""

    def __init__(self, model: nn.Module, casts: InputCasts) -> None:
        self._casts, self._positional = casts, positional_names(model)
        self._modes: list[WideLosses] = []
        # A branch that was not traced may feed an uncast input to a layer, as teacher forcing does with a target.
        layers = [layer for layer in model.modules() if casts.uncast and type(layer) in _STRICT_LAYERS]
        self._hooks = [layer.register_forward_pre_hook(_cast_to_the_weights) for layer in layers]

    def enter(self, arguments: Arguments) -> Arguments:
        if self._casts.widens_losses:
            self._modes.append(WideLosses().__enter__())
        return map_inputs(
            self._positional, arguments, lambda tensor, names: tensor.to(self._casts.dtype(tensor, names))
        )

    def leave(self) -> None:
        if self._modes:
            self._modes.pop().__exit__(None, None, None)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
