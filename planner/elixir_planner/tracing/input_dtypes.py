"""Finds the float inputs that can keep their dtype under a 16-bit precision. See `input_casts`.

Every input starts out uncast. One must be cast if it, or a tensor that inherited its dtype, reaches an operator that
needs 16 bits, or becomes a prediction that the model returns. The trace is then made again. It stops as soon as no
input is left to decide, which for a lone tensor of features is at the first layer.
"""

from collections.abc import Callable, Set
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.modeling.input_casts import (
    Arguments,
    InputCasts,
    WideLosses,
    any_position,
    map_inputs,
    positional_names,
)
from elixir_planner.modeling.step import cast_dtype
from elixir_planner.utils.pytree import map_tensors, tensors_in

_HALVES = (torch.float16, torch.bfloat16)
_PROMOTING = {"cat", "stack", "copy_"}  # Beside the element-wise operators.
_STRICT_ELEMENT_WISE = {"lerp", "lerp_", "heaviside", "heaviside_", "_prelu_kernel"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution"}


class MustBeCast(Exception):
    """Ends a trace that has to be made again, with `InputDtypes.needing_cast` cast."""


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
        self.needing_cast: set[str] = set()
        self.returned: set[str] = set()  # Those of the last whose only fault is to widen the model's output.

    @property
    def casts(self) -> InputCasts:
        """If all the tensors of a list in the sample are uncast, so are those that a longer list has."""
        lists = set(map(any_position, self.offered)) - set(map(any_position, self._cast))
        uncast = {any_position(name) if any_position(name) in lists else name for name in self.offered}
        return self._decided or InputCasts(self._precision, frozenset(uncast), self._widens_losses)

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

        def check_output(_: nn.Module, args: Any, output: Any) -> None:
            """A caller may feed a prediction to a 16-bit layer of its own. Losses have no dimensions."""
            if modes:  # The model has called itself.
                return
            for tensor in tensors_in(output):
                if tensor.dim() and tensor.requires_grad:
                    self.returned |= self._sources.get(tensor, set()) - self.needing_cast
            self.needing_cast |= self.returned
            if self.needing_cast:
                raise MustBeCast

        model.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        model.register_forward_hook(leave, always_call=True)
        model.register_forward_hook(check_output)

    def _offer(self, tensor: torch.Tensor, names: frozenset[str]) -> torch.Tensor:
        if self._decided:
            return tensor.to(self._decided.dtype(tensor, names))
        wanted = cast_dtype(tensor, self._precision)
        if wanted not in _HALVES or wanted.itemsize >= tensor.element_size() or names & self._cast:
            return tensor.to(wanted)
        self._sources[tensor] = names | self._sources.get(tensor, frozenset())
        self.offered |= names
        return tensor

    def check(self, func: Any, args: Any, inputs: list[torch.Tensor]) -> tuple[Any, frozenset[str]]:
        """Before an operator of the forward pass. Returns its arguments, and the uncast inputs that `follow` needs.

        Where an input turns out to need casting, the arguments are cast, so that this trace can find the others too.
        """
        names = frozenset[str]().union(*(self._sources.get(tensor, ()) for tensor in inputs if self.offered))
        self.used |= names
        if not (names and _needs_16_bits(func, inputs)):
            is_loss = "loss" in func.__name__ or "cross_entropy" in func.__name__  # Its result is no prediction.
            return args, frozenset() if is_loss else names
        self.needing_cast |= names
        if self.offered <= self.needing_cast:
            raise MustBeCast
        return map_tensors(
            args, lambda t: t.to(cast_dtype(t, self._precision)) if t in self._sources else t
        ), frozenset()

    def follow(self, names: frozenset[str], outputs: list[torch.Tensor]) -> None:
        for tensor in outputs:
            if names and tensor.is_floating_point() and tensor.dtype not in _HALVES:
                self._sources[tensor] = names
