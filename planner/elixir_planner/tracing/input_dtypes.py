"""Finds the float inputs that can keep their dtype under a 16-bit precision. See `input_casts`.

Every input starts out uncast. As soon as one, or a tensor that inherited its dtype, reaches an operator that needs
it in 16 bits, the trace stops and is made again with that input cast. For features this is the first layer.
"""

from collections.abc import Callable, Set
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.modeling.input_casts import Arguments, InputCasts, WideLosses, map_inputs, positional_names
from elixir_planner.modeling.step import cast_dtype

_HALVES = (torch.float16, torch.bfloat16)
_PROMOTING = {"cat", "stack", "copy_"}  # Beside the element-wise operators.
_STRICT_ELEMENT_WISE = {"lerp", "lerp_", "heaviside", "heaviside_", "_prelu_kernel"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


class MustBeCast(Exception):
    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


def _needs_16_bits(func: Any, inputs: list[torch.Tensor]) -> bool:
    name = func.overloadpacket.__name__
    if name in _PRODUCTS and any(tensor.requires_grad for tensor in inputs):
        return True  # A model that casts its weights to the input's dtype would run in fp32.
    promotes = name in _PROMOTING or (torch.Tag.pointwise in func.tags and name not in _STRICT_ELEMENT_WISE)
    return not promotes and any(tensor.dtype in _HALVES for tensor in inputs)


class InputDtypes:
    """Watches one trace. `cast` has the inputs that earlier traces found to need casting.

    With `decided`, it only applies those casts. A pipeline stage sees too little of the step to decide for itself.
    """

    def __init__(self, precision: str | None, cast: Set[str] = frozenset(), decided: InputCasts | None = None) -> None:
        self._precision, self._cast, self._decided = precision, cast, decided
        self._sources = WeakIdKeyDictionary()  # For each tensor, the uncast inputs whose dtype it has.
        self._widens_losses = False
        self.offered: set[str] = set()  # The inputs that were left uncast.
        self.used: set[str] = set()  # Those of them that an operator read.

    @property
    def casts(self) -> InputCasts:
        return self._decided or InputCasts(self._precision, frozenset(self.offered), self._widens_losses)

    def watch(self, model: nn.Module, forbid_replay: Callable[[], None]) -> None:
        """Hook the model. A block that is recomputed in backward would not have its losses widened."""
        positional, modes = positional_names(model), list[WideLosses | None]()

        def on_widening() -> None:
            self._widens_losses = True
            forbid_replay()

        def enter(_: nn.Module, args: Any, kwargs: Any) -> Arguments:
            arguments = map_inputs(positional, (args, kwargs), self._offer)
            widens = self._decided.widens_losses if self._decided else self.offered
            modes.append(WideLosses(on_widening).__enter__() if widens else None)
            return arguments

        def leave(*_: Any) -> None:
            if modes and (mode := modes.pop()):
                mode.__exit__(None, None, None)

        model.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        model.register_forward_hook(leave, always_call=True)

    def _offer(self, tensor: torch.Tensor, names: frozenset[str]) -> torch.Tensor:
        if self._decided:
            return tensor.to(self._decided.dtype(tensor, names))
        wanted = cast_dtype(tensor, self._precision)
        if wanted not in _HALVES or wanted.itemsize >= tensor.element_size() or names & self._cast:
            return tensor.to(wanted)
        self._sources[tensor] = names | self._sources.get(tensor, frozenset())
        self.offered |= names
        return tensor

    def check(self, func: Any, inputs: list[torch.Tensor]) -> frozenset[str]:
        """Before an operator of the forward pass. Returns the inputs that it reads, for `follow`."""
        names = frozenset[str]().union(*(self._sources.get(tensor, ()) for tensor in inputs if self.offered))
        if names and _needs_16_bits(func, inputs):
            raise MustBeCast(names)
        self.used |= names
        return names

    def follow(self, names: frozenset[str], outputs: list[torch.Tensor]) -> None:
        for tensor in outputs:
            if names and tensor.is_floating_point() and tensor.dtype not in _HALVES:
                self._sources[tensor] = names
