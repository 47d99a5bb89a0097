"""Finds out what state an optimizer keeps for each weight, and whether it needs whole parameters."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from elixir_planner.errors import ElixirError, one_line
from elixir_planner.modeling.weights import Weight
from elixir_planner.plan.schema import OptimizerSpec
from elixir_planner.plan.storage import Storage
from elixir_planner.utils.log import logger
from elixir_planner.utils.units import parse_choice

from .adam_variants import AdamVariant, adam_variant, usual_codec
from .combined import Combined, hidden_matrices, members_of
from .copies import full_name
from .dry_runs import NeedsWholeParameters, check_optimizer, state_after_first_steps
from .whole_trial import whole_needs

OptimizerLike = str | type[Optimizer] | Optimizer | Sequence[Optimizer]
BY_NAME = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}
ADAMW_8BIT = "AdamW8bit"
_CHOICES: dict[str, type[Optimizer] | str] = {
    **BY_NAME,
    "muon+adamw": torch.optim.Muon,
    **dict.fromkeys(("adamw-8bit", "adamw_8bit", "adamw8bit"), ADAMW_8BIT),
}
_ADAM_SLOTS = 2


@dataclass(frozen=True)
class OptimizerNeeds:
    """What must be stored for each weight so that it can be trained."""

    name: str
    state_slots: int  # The most that any weight has.
    state_of: Callable[[Weight], Storage] = field(compare=False)
    kept_bytes: int = 0  # These two are on every device. See `WholeNeeds`.
    scratch_bytes: int = 0
    fp32_gradients: bool = False
    # Whether it is an Adam whose moments do not depend on the weights. That saves time, and stores nothing.
    can_defer_moments: bool = field(default=False, compare=False)

    @property
    def spec(self) -> OptimizerSpec:
        return OptimizerSpec(self.name, self.state_slots)

    def storage_of(self, weight: Weight) -> Storage:
        if not weight.trainable:
            return Storage()
        is_widened = self.fp32_gradients and weight.dtype.itemsize == 2
        return replace(self.state_of(weight), grad_dtype="float32" if is_widened else None)


def parse_optimizer(name: object) -> type[Optimizer] | str:
    """One of torch's classes, or `ADAMW_8BIT`, which can be planned for without the library that has it."""
    return parse_choice(name, "optimizer", _CHOICES)


def describe(optimizer: OptimizerLike, model: nn.Module | None = None) -> OptimizerNeeds:
    """Refuses an optimizer that cannot be sharded. Without `model`, a class is tried on a small one."""
    parameters = dict(model.named_parameters()) if isinstance(model, nn.Module) else {}
    if isinstance(optimizer, list | tuple):
        optimizer = Combined(optimizer)
    elif not isinstance(optimizer, Optimizer):
        is_class = isinstance(optimizer, type) and issubclass(optimizer, Optimizer)
        kind = optimizer if is_class else parse_optimizer(optimizer)
        if isinstance(kind, str):
            return OptimizerNeeds(kind, _ADAM_SLOTS, lambda w: Storage(_ADAM_SLOTS, state_codec=usual_codec(w.numel)))
        model = model if isinstance(model, nn.Module) else nn.Linear(6, 4, device="meta")
        parameters = _meta_copies(model)
        optimizer = example(kind, model, parameters)  # type: ignore[arg-type]
    needs = [(member, _member_needs(member, parameters)) for member in members_of(optimizer)]
    by_id = {id(p): own for member, own in needs for group in member.param_groups for p in group["params"]}
    return OptimizerNeeds(
        "+".join(own.name for _, own in needs),
        max(own.state_slots for _, own in needs),
        lambda weight: by_id.get(id(parameters.get(weight.name)), needs[-1][1]).state_of(weight),
        sum(own.kept_bytes for _, own in needs),
        max(own.scratch_bytes for _, own in needs),
        can_defer_moments=all(map(_can_defer_moments, members_of(optimizer))),
    )


def _can_defer_moments(optimizer: Optimizer) -> bool:
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(
        not group["amsgrad"] and (group["decoupled_weight_decay"] or not group["weight_decay"])
        for group in optimizer.param_groups
    )


def _member_needs(optimizer: Optimizer, parameters: dict[str, nn.Parameter]) -> OptimizerNeeds:
    try:
        check_optimizer(optimizer)
        if variant := adam_variant(optimizer):
            return _adam_needs(optimizer, variant, parameters)
        slots = max(len(state_after_first_steps(optimizer, group).keys) for group in optimizer.param_groups)
    except NeedsWholeParameters as reason:
        logger.info("%s gets whole parameters, since %s", type(optimizer).__name__, reason)
        return _whole_needs(optimizer, parameters)
    return OptimizerNeeds(type(optimizer).__name__, slots, lambda weight: Storage(slots))


def _whole_needs(optimizer: Optimizer, parameters: dict[str, nn.Parameter]) -> OptimizerNeeds:
    known = set(map(id, parameters.values()))
    if any(id(p) not in known for group in optimizer.param_groups for p in group["params"]):
        raise ElixirError(
            f"this {type(optimizer).__name__} needs whole parameters, and has tensors that are not the model's. "
            "Build it from the parameters of the model that you search for"
        )
    needs = whole_needs(optimizer)
    most = max(needs.slots.values(), default=0)

    def state_of(weight: Weight) -> Storage:
        """A weight that this optimizer lacks may be for another, which then needs room."""
        slots = needs.slots.get(id(parameters.get(weight.name)))
        return Storage(_ADAM_SLOTS) if slots is None else Storage(slots, whole_step=needs.step)

    if any(parameter.requires_grad and id(parameter) not in needs.slots for parameter in parameters.values()):
        most = max(most, _ADAM_SLOTS)
    return OptimizerNeeds(type(optimizer).__name__, most, state_of, needs.kept_bytes, needs.scratch_bytes)


def _adam_needs(optimizer: Optimizer, variant: AdamVariant, parameters: dict[str, nn.Parameter]) -> OptimizerNeeds:
    def state_of(weight: Weight) -> Storage:
        return Storage(_ADAM_SLOTS, state_codec=variant.codec_of(weight.numel, parameters.get(weight.name)))

    name = type(optimizer).__name__
    if variant.codec_of(2**30) == "8bit" and not name.endswith("8bit"):  # The Trainer's is `AdamW(optim_bits=8)`.
        name += "8bit"
    return OptimizerNeeds(name, _ADAM_SLOTS, state_of)


def example(
    kind: type[Optimizer], model: nn.Module, parameters: dict[str, nn.Parameter], with_momentum: bool = True
) -> Optimizer:
    """One with default settings, for `model`'s parameters or copies of them. Muon has AdamW beside it."""
    if kind is torch.optim.Muon:
        hidden = hidden_matrices(model)
        if not hidden:
            raise ElixirError("Muon updates matrices, and this model trains none. Use AdamW")
        rest = [p for name, p in parameters.items() if name not in hidden]
        muon = torch.optim.Muon([parameters[name] for name in hidden])
        return Combined([muon, torch.optim.AdamW(rest)]) if rest else muon
    options = {"momentum": 0.9} if with_momentum and "momentum" in inspect.signature(kind).parameters else {}
    try:
        return kind(list(parameters.values()), **options)  # type: ignore[arg-type]
    except Exception as error:
        raise ElixirError(
            f"{full_name(kind)} cannot be made with default settings ({one_line(error)}). Pass an instance"
        ) from error


def _meta_copies(model: nn.Module) -> dict[str, nn.Parameter]:
    """A constructor may allocate state of the parameters' size. Without any that train, there is one small one."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad and not is_lazy(p)}
    with torch.device("meta"):
        copies = {name: nn.Parameter(torch.empty(p.shape, dtype=p.dtype)) for name, p in trained.items()}
        return copies or {"": nn.Parameter(torch.empty(4, 6))}
