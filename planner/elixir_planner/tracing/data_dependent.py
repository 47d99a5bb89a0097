"""Makes up the values that a step reads and a trace does not have, and remembers what was assumed.

A value's origin says why another step could have another value: it comes from the input, from chance, or from the
weights. If such a value decides a branch or a shape, the plan gets a note that says so.
"""

from collections import Counter
from typing import Any, Literal

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .value_checks import CheckOutcomes

# Where a real value came from, if another step could have another. A later one hides an earlier one.
Origin = Literal["input", "chance", "weights"]
_ORDER: tuple[Origin, ...] = ("input", "chance", "weights")
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READABLE_NAMES = {"_local_scalar_dense": "item", "index": "indexing by a mask"}
_THRESHOLDS = {"_local_scalar_dense", "max", "min", "gt", "ge", "lt", "le"}
_LOOP_ROUNDS = 64


def strided(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.layout == torch.strided]


class ValueGuesser:
    """Makes up values for fake tensors, and follows the origins of real ones.

    `draw` is the value of every lone uniform random number, which is how a model decides to skip a layer.
    """

    def __init__(self, draw: float, outcomes: CheckOutcomes) -> None:
        self.draw, self.outcomes = draw, outcomes
        self.reads: dict[Origin, set[str]] = {origin: set() for origin in _ORDER}
        self._origins = WeakIdKeyDictionary()
        self._generator = torch.Generator().manual_seed(0)
        self._asked = Counter[Any]()

    def mark(self, tensors: list[torch.Tensor], origin: Origin) -> None:
        for tensor in strided(tensors):
            self._origins[tensor.untyped_storage()] = origin

    def origin_of(self, tensors: list[torch.Tensor]) -> Origin | None:
        found = {self._origins.get(tensor.untyped_storage()) for tensor in strided(tensors)}
        return next((origin for origin in reversed(_ORDER) if origin in found), None)

    def note_read(self, name: str, origin: Origin | None) -> None:
        """A value has reached Python or decided a shape."""
        if origin is not None:
            self.reads[origin].add(_READABLE_NAMES.get(name, name.strip("_").removesuffix("_backward")))

    def follow(self, func: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor], made_up: bool) -> None:
        """Pass origins on through an operator that ran on real values."""
        name = func.overloadpacket.__name__
        origin = "weights" if made_up else self.origin_of(inputs)
        if name == "rand" and outputs[0].numel() == 1:
            outputs[0].fill_(self.draw)
        if origin != "weights" and torch.Tag.nondeterministic_seeded in func.tags:
            origin = "chance"
        if origin is None:
            return
        if name == "index":  # Only a mask makes the result's shape depend on values.
            masks = [tensor for tensor in inputs[1:] if tensor.dtype == torch.bool]
            self.note_read(name, "weights" if made_up and masks else self.origin_of(masks))
        elif not _READS.isdisjoint(func.tags):
            self.note_read(name, origin)
        self.mark(outputs, origin)

    def value_for(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """A real tensor for the operator `name` to read in place of a fake one."""
        if not (tensor.is_floating_point() or tensor.is_complex()):
            # A large mask selects everything, which is the worst case; a lone flag reports nothing unusual.
            fill = tensor.numel() > 1 if tensor.dtype == torch.bool else self.outcomes.integer()
            return torch.full(tensor.shape, fill, dtype=tensor.dtype, device="cpu")
        # In (0, 1): valid as a score, a probability and a size.
        value = torch.rand(tensor.shape, generator=self._generator, device="cpu").clamp_(0.01, 0.99)
        if name in _THRESHOLDS:
            # A loop that waits for a value to become small, or large, must end.
            self._asked[name, tensor.shape] += 1
            rounds, rest = divmod(self._asked[name, tensor.shape], _LOOP_ROUNDS)
            value *= 1.0 if rest else 0.0 if rounds % 2 else 1e4
        return value.to(tensor.dtype)

    def notes(self) -> list[str]:
        texts: dict[Origin, str] = {
            "weights": "on values that the weights give ({}). The trace assumed random ones, such as balanced routing",
            "chance": "on random numbers ({}). The trace assumed fixed draws, chosen to skip no layer",
            "input": "on the input's values ({}). The trace assumed the sample's",
        }
        return [
            f"Control flow or shapes depend {text.format(', '.join(sorted(self.reads[origin])))}. "
            "Other paths train correctly, at another speed and activation size."
            for origin, text in texts.items()
            if self.reads[origin]
        ]
