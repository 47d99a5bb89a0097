"""Refuses a model that does not fit its plan, when it is wrapped and after later changes."""

from typing import Any

from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.weights import weights_of
from elixir_planner.plan import Plan
from elixir_planner.utils.dtypes import dtype_name
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot


def check_match(module: nn.Module, plan: Plan) -> None:
    """Refuse a plan that was made for another model, naming the first difference."""
    planned = {member.name: (member, chunk) for chunk in plan.chunks for member in chunk.members}
    problem = None
    # A weight that the model casts back in forward is planned in its own dtype.
    uncast = {n for n, p in module.named_parameters() if n in planned and planned[n][1].dtype == dtype_name(p.dtype)}
    for weight in weights_of(module, plan.precision, uncast):
        if weight.name not in planned:
            problem = f"it does not have {weight.name}"
            break
        member, chunk = planned.pop(weight.name)
        if member.shape != weight.shape:
            problem = f"{weight.name} has shape {weight.shape}, and {member.shape} in the plan"
        elif chunk.dtype != dtype_name(weight.dtype):
            problem = f"{weight.name} is {dtype_name(weight.dtype)}, and {chunk.dtype} in the plan"
        elif weight.trainable and not chunk.trainable:
            problem = f"{weight.name} is trainable, and frozen in the plan"
        if problem:
            break
    blocks = {*(block.name for block in plan.blocks), *plan.compiled_blocks, *plan.plain_weight_blocks}
    blocks |= {each.name for each in plan.tiled}
    blocks |= {segment.first_block for each in plan.passes for segment in each.stages}
    lacking = [*planned, *sorted(blocks - dict(module.named_modules()).keys())]
    if problem or lacking:
        raise other_model(problem or f"the model has no {lacking[0]}")


def other_model(problem: str) -> ElixirError:
    return ElixirError(f"the plan is for another model: {problem}. Run search() on this one")


def check_frozen(flat_params: list[FlatParam]) -> None:
    for slot in (slot for flat_param in flat_params if not flat_param.chunk.trainable for slot in flat_param.slots):
        if slot.parameter.requires_grad:
            raise ElixirError(
                f"{slot.name} was frozen when the plan was made, so it has no gradient or optimizer state. "
                "Call replan() after thawing it. Or search with it trainable, and then freeze and thaw it at any time"
            )


class ParameterWatch:
    """Refuses a parameter that the model has gained since it was wrapped."""

    def __init__(self, module: nn.Module, slots: list[ParamSlot]) -> None:
        self._module, self._slots = module, slots
        self._checked: list[Any] = []  # What was registered at the last check. Holding it keeps its ids unique.
        self._checked_ids: list[int] = []

    def _registered(self) -> list[Any]:
        """Like `parameters()`, in a fraction of its time, since this runs in every step."""
        root = self._module.get_submodule("")  # On a mesh, the user's model and not this rank's view of it.
        owners, seen, found = [root], {id(root)}, list[Any]()
        for owner in owners:
            found += owner._parameters.values()
            for child in owner._modules.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    owners.append(child)
        return found

    def check(self) -> None:
        registered = self._registered()
        if (ids := list(map(id, registered))) == self._checked_ids:
            return
        known = {id(slot.parameter) for slot in self._slots}
        for name, parameter in self._module.named_parameters():
            if id(parameter) not in known:
                raise ElixirError(
                    f"{name} was added or replaced after the model was wrapped, so its gradient is not averaged. "
                    "Call unwrap(), then search() and wrap again"
                )
        self._checked, self._checked_ids = registered, ids
