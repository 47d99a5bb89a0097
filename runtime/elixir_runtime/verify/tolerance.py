"""Judges one step of a plan against DDP's, allowing for rounding and for nothing else.

Two runs that are left to themselves drift apart: Adam turns the rounding noise in a gradient that is mathematically
zero into a full-size update, and a last-bit change in a weight can flip a ReLU or a router. A tolerance wide enough
for that would hide real faults. So each step starts afresh. DDP computes gradients from the plan's weights, and the
plain optimizer computes weights from the plan's gradients, both having been compared first.

How much rounding can explain is measured, tensor by tensor, with a twin of the reference that rounds differently.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from elixir_planner.errors import ElixirError

from .ddp_reference import Reference, largest, widened

TWIN_LOSS_FACTOR = 13 / 16  # Exact in every dtype, not a power of two, and too small to cause an overflow.
_TWIN_GRADIENT_FACTOR = 1 + 2**-18
_WHOLE_TWIN_GRADIENT_FACTOR = 1 + 2**-12  # Muon rounds to bf16, which would hide the other from a small matrix.
_NOISE_MARGIN = 4
_UPDATE_FRACTION = 1e-3  # Of the largest change that an update makes to a tensor.
_NORM_FRACTION = 1e-3
_MOVE_FRACTION, _MOVE_NOISE_FRACTION = 1e-2, 1 / 8  # Noise points anywhere, so it hardly changes a move's length.


@dataclass(frozen=True)
class Difference:
    """`kind` is "loss", "gradient", "gradient norm", "weight" or "buffer". Steps count from 1."""

    kind: str
    name: str
    step: int
    detail: str

    def __str__(self) -> str:
        what = f"{self.kind} of {self.name}" if self.kind == "gradient" else f"{self.kind} {self.name}".strip()
        when = f"{'after' if self.kind == 'weight' else 'in'} step {self.step}" if self.step else "at the start"
        return f"the {what} differs {when}: {self.detail}"


@dataclass
class Outcome:
    """What the forward and backward passes of one step gave."""

    losses: list[torch.Tensor]
    gradients: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]


class _Move(NamedTuple):
    """How far the reference's update has moved a tensor from `start`, and by how much the plan's may differ."""

    start: torch.Tensor
    length: torch.Tensor
    allowed: float


def _precision(dtype: torch.dtype) -> float:
    """The fraction of a sum's largest term by which another order of summing may change it."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return torch.finfo(dtype).eps * (2 if dtype.itemsize < 4 else 64)


def _gap(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Equal infinities, as in a mask, are no gap. A NaN on one side only is an infinite one."""
    one, other = (widened(t) if t.is_floating_point() or t.is_complex() else t.cpu().double() for t in (one, other))
    same = (one == other) | (one.isnan() & other.isnan())
    return (one - other).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def _size(tensor: torch.Tensor) -> float:
    return float(largest(widened(tensor).nan_to_num(0, 0, 0))) if tensor.dtype != torch.bool else 0.0


def _noise(reference: torch.Tensor, twin: torch.Tensor | None) -> float:
    return 0.0 if twin is None or twin.shape != reference.shape else _NOISE_MARGIN * _size(_gap(reference, twin))


class Judge:
    """Keeps the first difference, and the largest gap seen in each kind of tensor."""

    def __init__(self, reference: Reference, twin: Reference) -> None:
        self._reference, self._twin = reference, twin
        self.first: Difference | None = None
        self.compared = 0
        self.gaps: dict[str, float] = {}
        self._allowed: dict[str, Any] = dict.fromkeys(reference.masters, 0.0)
        self._moves: dict[str, _Move] = {}

    def differ(self, kind: str, name: str, step: int, detail: str) -> None:
        self.first = self.first or Difference(kind, name, step, detail)

    def _compare(self, kind: str, name: str, step: int, ours: Any, theirs: Any, allowed: Any) -> None:
        self.compared += 1
        if ours is None or theirs is None or ours.shape != theirs.shape:
            shapes = ["none" if tensor is None else f"shape {tuple(tensor.shape)}" for tensor in (ours, theirs)]
            return self.differ(kind, name, step, f"the plan gives {shapes[0]}, and the reference {shapes[1]}")
        gap = _gap(ours, theirs)
        self.gaps[kind] = max(self.gaps.get(kind, 0.0), float(largest(gap)))
        if (beyond := gap > allowed).any():
            at = tuple(int(i) for i in torch.unravel_index((gap - allowed).argmax(), gap.shape)) if gap.dim() else ()
            where = f"{int(beyond.sum()):,} of {gap.numel():,} elements, most at {list(at)}: " if at else ""
            limit = float(torch.as_tensor(allowed).expand(gap.shape)[at])
            values = f"{ours[at].item():.8g} under the plan and {theirs[at].item():.8g} in the reference"
            self.differ(kind, name, step, f"{where}{values}, where rounding explains {limit:.2g}")

    def adopt_weights(self, weights: dict[str, torch.Tensor]) -> None:
        """Go on from the plan's very bits. A tensor that is further off stays, for `compare_weights` to judge."""
        for name, master in self._reference.masters.items():
            agrees = bool((_gap(weights[name], master) <= self._allowed[name]).all())
            value = weights[name] if agrees and self._reference.weights[name].requires_grad else master
            self._reference.set_weight(name, value)
            self._twin.set_weight(name, value)

    def compare_weights(self, weights: dict[str, torch.Tensor], step: int) -> None:
        for name, master in self._reference.masters.items():
            # Where forward wrote to a weight, as `Embedding(max_norm=)` does, only the weight's own bits are known.
            weight = self._reference.weights[name]
            edited = weight.detach().cpu() != master.to(weight.dtype)
            expected = torch.where(edited, widened(weight), master)
            allowed = self._allowed[name] + torch.where(edited, _precision(weight.dtype) * _size(expected), 0.0)
            self._compare("weight", name, step, weights[name], expected, allowed)
            self._allowed[name] = 0.0
            if (move := self._moves.pop(name, None)) is not None and not edited.any():
                length = (widened(weights[name]) - move.start).norm()
                self._compare(
                    "weight", f"{name}, by the length of its update,", step, length, move.length, move.allowed
                )
            for model in (self._reference, self._twin):
                model.set_weight(name, weights[name])

    def compare_forward(self, ours: Outcome, theirs: Outcome, twins: Outcome, step: int) -> None:
        for loss, expected, twin in zip(ours.losses, theirs.losses, twins.losses, strict=True):
            allowed = _noise(expected, twin) + _precision(expected.dtype) * _size(expected)
            self._compare("loss", "", step, loss, expected, allowed)
        for name, expected in theirs.buffers.items():
            allowed = _noise(expected, twins.buffers.get(name)) + _precision(expected.dtype) * _size(expected)
            self._compare("buffer", name, step, ours.buffers.get(name), expected, allowed)

    def compare_gradients(self, ours: Outcome, theirs: Outcome, twins: Outcome, step: int) -> None:
        sizes = self._reference.term_sizes()
        # Last layers first: a fault spreads from where it happens to every gradient computed after it.
        for name, weight in reversed(self._reference.weights.items()):
            if name in ours.gradients or name in theirs.gradients:
                expected = theirs.gradients.get(name)
                noise = 0.0 if expected is None else _noise(expected, twins.gradients.get(name))
                allowed = noise + _precision(weight.dtype) * sizes[name]
                self._compare("gradient", name, step, ours.gradients.get(name), expected, allowed)

    def update(self, gradients: dict[str, torch.Tensor], max_norm: float | None) -> float:
        """Apply the plan's gradients with the plain optimizer. Returns their norm."""
        reference, twin = self._reference, self._twin
        trained = {id(master) for group in reference.optimizer.param_groups for master in group["params"]}
        gradients = {name: grad for name, grad in gradients.items() if id(reference.masters[name]) in trained}
        norm = math.sqrt(sum(float(grad.abs().double().square().sum()) for grad in gradients.values()))
        clip = 1.0 if max_norm is None else min(max_norm / (norm + 1e-6), 1.0)
        before = {name: reference.masters[name].clone() for name in gradients}
        reference.update(gradients, clip)
        twin.update(gradients, clip * (_WHOLE_TWIN_GRADIENT_FACTOR if twin.stepped_whole else _TWIN_GRADIENT_FACTOR))
        for name, old in before.items():
            new = reference.masters[name]
            rounding = 4 * torch.finfo(new.dtype).eps * torch.maximum(new.abs(), old.abs())
            noise = _gap(new, twin.masters[name])
            if name in twin.stepped_whole:
                # Its step mixes the elements, so a rounding can show up in any of them. That allows each a lot.
                length = (new - old).norm()
                allowed = _MOVE_FRACTION * length + _MOVE_NOISE_FRACTION * noise.norm() + rounding.norm()
                self._moves[name], noise = _Move(old, length, float(allowed)), largest(noise)
            self._allowed[name] = rounding + _NOISE_MARGIN * noise + _UPDATE_FRACTION * _size(new - old)
        return norm

    def compare_norm(self, ours: torch.Tensor, norm: float, step: int) -> None:
        """Adam hardly changes when all gradients are scaled, so the weights alone would not show wrong clipping."""
        self._compare("gradient norm", "", step, ours.cpu().reshape(()), torch.tensor(norm), _NORM_FRACTION * norm)


def require_finite(outcome: Outcome, step: int) -> None:
    """Two runs that both end in NaN have not been shown to agree."""
    for name, gradient in outcome.gradients.items():
        if not gradient.isfinite().all():
            raise ElixirError(
                f"nothing can be compared: without any plan, the gradient of {name} is inf or NaN in step {step}. "
                "Check the batch and the loss, or lower the learning rate"
            )
    if not any(gradient.any() for gradient in outcome.gradients.values()) and step == 1:
        raise ElixirError("nothing can be compared: the step gives no weight a gradient other than zero")
