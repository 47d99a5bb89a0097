"""Gives a block loans (see `loans`) in the place of its lazy weights, for the length of each call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.utils.forward_override import ForwardOverride
from elixir_planner.utils.torch_compat import in_backward, saved_tensor_hooks, storage_id
from elixir_runtime.memory.flat_param import ParamSlot
from elixir_runtime.utils.saved_tensors import pack_as_is, unpack_as_is
from elixir_runtime.utils.torch_compat import in_function_transform, never_compile

from .loans import Lender, LentParameter, Place


class _SavedLoans:
    """Saved-tensor hooks that stand in front of the others, such as a checkpoint's, and pass all but loans on."""

    def __init__(self, lender: Lender, slots: dict[int, ParamSlot]) -> None:
        self._lender, self._slots = lender, slots
        hooks: tuple[Callable[..., Any], ...] = saved_tensor_hooks() or (pack_as_is, unpack_as_is)
        self._pack, self._unpack = hooks

    def pack(self, tensor: torch.Tensor) -> Any:
        if type(tensor) in (torch.Tensor, LentParameter) and tensor.layout == torch.strided:
            if (slot := self._slots.get(storage_id(tensor))) is not None and not (tensor.is_conj() or tensor.is_neg()):
                return Place.of(slot, tensor)
        return self._pack(tensor)

    def unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, Place):
            return self._lender.view(packed)
        return self._unpack(packed)  # type: ignore[no-any-return]


class PlainWeights(ForwardOverride):
    """While the block runs, its modules hold loans of the lazy weights among these `slots`, but for those in `apart`.

    A persistent weight needs no loan. It only takes their class, since blocks share a graph only if their weights do.
    """

    def __init__(
        self, name: str, module: nn.Module, lender: Lender, slots: list[ParamSlot], apart: list[nn.Module]
    ) -> None:
        super().__init__(module)
        never_compile(_SavedLoans.pack)
        never_compile(_SavedLoans.unpack)
        self._name, self._lender = name, lender
        self._borrows = True  # As of its last forward pass, which a recomputation must repeat.
        by_id = {id(slot.parameter): slot for slot in slots}
        entries = [
            (owner, key, by_id[id(held)])
            for _, owner in module.named_modules(memo=set(apart))
            for key, held in owner._parameters.items()
            if id(held) in by_id and by_id[id(held)].meta.numel()
        ]
        self._entries = [entry for entry in entries if not entry[2].flat_param.is_persistent]
        self._persistent = [slot.parameter for _, _, slot in entries if slot.flat_param.is_persistent]

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        persistent = [parameter for parameter in self._persistent if type(parameter) is nn.Parameter]
        try:
            for parameter in persistent:
                parameter.__class__ = LentParameter
            return self._call_with_loans(args, kwargs)
        finally:
            for parameter in persistent:
                parameter.__class__ = nn.Parameter

    def _call_with_loans(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # `functional_call` may have put other tensors there, and torch.func allows no saved-tensor hooks.
        entries = [
            (owner, key, slot) for owner, key, slot in self._entries if owner._parameters.get(key) is slot.parameter
        ]
        if not in_backward():
            self._lender.turn_to(self._name)
            self._borrows = self._lender.is_lending
        if not entries or not self._borrows or in_function_transform():
            return self.__wrapped__(*args, **kwargs)
        lease = self._lender.lease(self._name, list(dict.fromkeys(entry[2] for entry in entries)))
        lent, saved = lease.parameters, _SavedLoans(self._lender, lease.slots)
        try:
            for owner, key, slot in entries:
                owner._parameters[key] = lent[slot]  # type: ignore[assignment]
            with torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack):
                output = self.__wrapped__(*args, **kwargs)
        except BaseException:  # Also how a recomputation stops early.
            lease.has_raised = True
            raise
        finally:
            for owner, key, slot in entries:
                if owner._parameters.get(key) is lent[slot]:
                    owner._parameters[key] = slot.parameter  # type: ignore[assignment]
            edited = self._lender.take_back(lease)
        if edited is not None:
            raise ElixirError(
                f"{self._name} edited {edited.name} in place, which it did not do in the step that search() traced, "
                "so the edit went to a copy and would be lost. Search with a step in which the block makes the "
                "edit, or make it outside the block"
            )
        return output
