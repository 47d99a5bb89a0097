"""One optimizer's step on the shards: the gradient's norm, clipping, the loss scale, and then the update."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.optim import Optimizer

from elixir_planner.modeling.optimizer_probe.combined import members_of
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot

from .grad_scaler import LossScale
from .rules import RuleMaker, Step
from .state import ShardedState
from .step_fn import Rule
from .updater import Updater

Members = list[list[ParamSlot]]  # This rank's trainable parameters in each parameter group.


def _clipping_factor(norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


class Stepper:
    """The engine must be quiesced for its methods, and prepared for an update for `clip` and `step`."""

    def __init__(self, optimizer: Optimizer, state: ShardedState, loss_scale: LossScale) -> None:
        self._optimizer, self._state, self._loss_scale = optimizer, state, loss_scale
        self._param_map, self._engine = state.param_map, state.param_map.engine
        self._updater = Updater(self._engine)
        self.rule_makers = [RuleMaker(plain, state) for plain in members_of(optimizer)]
        self._done: set[FlatParam] = set()  # The chunks that have had the next step already.

    def _by_optimizer(self, members: Members) -> list[tuple[RuleMaker, Members]]:
        groups = iter(members)
        plain = zip(self.rule_makers, members_of(self._optimizer), strict=True)
        return [(rule_maker, [next(groups) for _ in each.param_groups]) for rule_maker, each in plain]

    def adopt(self, members: Members) -> None:
        for rule_maker, own in self._by_optimizer(members):
            rule_maker.adopt(own)

    def _steps(self, members: Members) -> list[Step]:
        return [rule_maker.for_next_step(own) for rule_maker, own in self._by_optimizer(members)]

    def clip(self, members: Members, max_norm: float) -> torch.Tensor:
        """Returns the norm before clipping."""
        gradients = self._engine.gradients
        gradients.wants_norms = True
        slots = [slot for group in members for slot in group if slot.has_grad]
        self._updater.fence()
        gradients.apply_clipping(slots)
        norm = self._grad_norm(set(slots))
        gradients.clipping.update(dict.fromkeys(slots, _clipping_factor(norm, max_norm)))
        return norm.float()

    def step(self, members: Members, max_norm: float | None) -> tuple[torch.Tensor | None, bool]:
        """Returns the norm before clipping if it was needed, and whether an overflow made it skip the update."""
        may_defer = not self._done  # Early updates leave the CPU no idle time in backward.
        if self._done:
            members = [[slot for slot in group if slot.flat_param not in self._done] for group in members]
            self._done.clear()
        steps, gradients, scale = self._steps(members), self._engine.gradients, self._loss_scale
        slots = [slot for step in steps for slot in step.slots]
        self._updater.fence()
        clipping, norm = gradients.shared_clipping(slots), None
        factor = torch.full((), 1 / gradients.scale, dtype=torch.float64, device=self._engine.device)
        if max_norm is not None or scale.enabled:
            norm = self._grad_norm(set(slots)) * clipping
            if scale.enabled:
                scale.record(has_overflowed := not norm.isfinite())
                if has_overflowed:
                    return norm.float(), True
            if max_norm is not None and max_norm != math.inf:
                clipping = clipping * _clipping_factor(norm, max_norm)
                gradients.clipping.update(dict.fromkeys(slots, clipping))
        self._updater.update(rules := _rules_of(steps), factor * clipping, may_defer)
        self._note_layouts(rules)
        for step in steps:
            step.finish()
        return None if norm is None else norm.float(), False

    def early(self, members: Members) -> Callable[[FlatParam], None] | None:
        """What gives one chunk its part of a step that does not clip, if the optimizer allows that."""
        if self._loss_scale.enabled or not all(rule_maker.steps_parts_alone for rule_maker in self.rule_makers):
            return None
        return partial(self._step_chunk, members)

    def _step_chunk(self, members: Members, flat_param: FlatParam) -> None:
        own = [[slot for slot in group if slot.flat_param is flat_param] for group in members]
        if rules := _rules_of(self._steps(own)):
            self._updater.update_early(flat_param, rules)
            self._note_layouts(rules)
            self._done.add(flat_param)

    def forget_early(self) -> None:
        """The step that some chunks have had will not be taken."""
        self._done.clear()

    def _note_layouts(self, rules: dict[ParamSlot, Rule]) -> None:
        layouts = self._state.layouts
        for slot, rule in rules.items():
            layouts[slot] = rule.after.with_unsharded_of(layouts[slot]) if layouts[slot].unsharded else rule.after

    def _grad_norm(self, slots: set[ParamSlot]) -> torch.Tensor:
        """Over the whole mesh, with each element counted once. It tells every rank of an overflow too."""
        param_map = self._param_map
        if param_map.ranks.replica.size == 1:
            return self._updater.grad_norm(slots)
        own = self._updater.grad_norm({slot for slot in slots if param_map.is_first_copy(slot.name)})
        return param_map.ranks.all_reduce(own.square()).sqrt()


def _rules_of(steps: list[Step]) -> dict[ParamSlot, Rule]:
    return {slot: rule for step in steps for slot, rule in step.rules.items()}
