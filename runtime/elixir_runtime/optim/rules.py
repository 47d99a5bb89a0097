"""Works out what a step does to each parameter, and whether that can be done to slices or needs whole parameters."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from elixir_planner.modeling.optimizer_probe.adam_variants import adam_variant
from elixir_planner.modeling.optimizer_probe.copies import StateLayout, is_simple, options_of, simple_attributes
from elixir_planner.modeling.optimizer_probe.dry_runs import (
    ELEMENT_WISE,
    Layouts,
    NeedsWholeParameters,
    check_optimizer,
)
from elixir_planner.modeling.optimizer_probe.step_probe import Outcome, StepProbe
from elixir_runtime.memory.flat_param import ParamSlot

from .kernels import adam
from .state import ShardedState, check_options
from .step_fn import Rule
from .whole_step import WholeStepper

_Pasts = dict[StateLayout, list[ParamSlot]]  # A group's parameters that have a gradient, by their state.
_OWN_ENTRIES = weakref.WeakKeyDictionary[Optimizer, dict[Any, Any]]()


def own_entries(optimizer: Optimizer) -> Any:
    """The dict that was its `state` before it was wrapped. An optimizer inside it may go on using that dict."""
    if isinstance(optimizer.state, dict):
        _OWN_ENTRIES[optimizer] = optimizer.state
    return _OWN_ENTRIES.get(optimizer, defaultdict(dict))


class Step(NamedTuple):
    """`rules` are for the `Updater`. `finish` does the rest: a step on whole parameters, or the optimizer's counts."""

    slots: list[ParamSlot]  # Those that have a gradient.
    rules: dict[ParamSlot, Rule]
    finish: Callable[[], None] = lambda: None


class RuleMaker:
    """For one plain optimizer. In its methods, `members` are the trainable parameters of each of its groups."""

    def __init__(self, optimizer: Optimizer, state: ShardedState) -> None:
        self._optimizer, self._state, self._probe = optimizer, state, StepProbe()
        self._own_entries = own_entries(optimizer)
        self.whole: WholeStepper | None = None

    def adopt(self, members: list[list[ParamSlot]]) -> None:
        """Check the optimizer on the parameters that it has, and make room for their state."""
        if self.whole is not None:
            self.whole.adopt([slot for slots in members for slot in slots])
            return
        try:
            self._adopt_slices(members)
        except NeedsWholeParameters as reason:
            self._turn_whole(members, reason)

    def _turn_whole(self, members: list[list[ParamSlot]], reason: Exception) -> None:
        whole = WholeStepper(self._optimizer, self._state, self._own_entries, str(reason))
        whole.adopt([slot for slots in members for slot in slots])
        self.whole = whole

    def _adopt_slices(self, members: list[list[ParamSlot]]) -> None:
        optimizer, state = self._optimizer, self._state
        check_optimizer(optimizer)
        if any(map(state.is_whole, optimizer.param_groups)):
            raise NeedsWholeParameters("it did when it was last wrapped")
        variant = adam_variant(optimizer)
        layouts = [state.usual_layout(optimizer, group) for group in optimizer.param_groups]
        for group, slots, layout in zip(optimizer.param_groups, members, layouts, strict=True):
            state.claim(slots)
            state.make_room(slots, layout, variant)
            if variant or adam.covers(type(optimizer), group, layout):
                for flat_param in {slot.flat_param for slot in slots}:
                    on_host = flat_param.placement.update == "host"
                    device = torch.device("cpu") if on_host else state.param_map.engine.device
                    adam.find_kernel(device, flat_param.dtype, flat_param.is_8bit)

    @property
    def steps_parts_alone(self) -> bool:
        """Whether a step on some parameters and then one on the others are known to equal one step on all."""
        return self.whole is None and (bool(adam_variant(self._optimizer)) or type(self._optimizer) in ELEMENT_WISE)

    def for_next_step(self, members: list[list[ParamSlot]]) -> Step:
        """An optimizer that has run on slices turns to whole parameters for good at the first step that needs them."""
        if self.whole is None:
            try:
                return self._on_slices(members)
            except NeedsWholeParameters as reason:
                self._turn_whole(members, reason)
        assert self.whole is not None
        return Step([slot for slots in members for slot in slots if slot.has_grad], {}, self.whole.step)

    def _on_slices(self, members: list[list[ParamSlot]]) -> Step:
        optimizer, state = self._optimizer, self._state
        pasts = [self._pasts(slots) for slots in members]
        variant = adam_variant(optimizer)
        outcome = None if variant or type(optimizer) in ELEMENT_WISE else self._try_step(pasts)
        attributes = None if outcome is None else simple_attributes(optimizer)
        defaults, rules = options_of(optimizer.defaults), {}
        for number, (group, by_layout) in enumerate(zip(optimizer.param_groups, pasts, strict=True)):
            options = {key: v if is_simple(v) else copy.deepcopy(v) for key, v in options_of(group).items()}
            for before, slots in by_layout.items():
                if variant:
                    after = variant.next_layout(before)
                elif outcome is None:
                    after = state.next_layout(optimizer, options, before)
                else:
                    after = state.learn(outcome.layouts[number][before], before)
                if len(after.keys) > len(before.keys):
                    state.make_room(slots, after, variant)
                rule = Rule(type(optimizer), defaults, options, before, after, attributes, variant)
                rules.update(dict.fromkeys(slots, rule))
        return Step([*rules], rules) if outcome is None else Step([*rules], rules, partial(outcome.apply_to, optimizer))

    def _pasts(self, slots: list[ParamSlot]) -> _Pasts:
        by_layout: _Pasts = defaultdict(list)
        for slot in slots:
            if slot.has_grad:
                by_layout[self._state.layouts[slot]].append(slot)
        merged: _Pasts = defaultdict(list)
        alike: dict[Hashable, StateLayout] = {}
        for layout, chosen in by_layout.items():
            self._state.check_owned(chosen)
            past = layout.for_step() if layout.unsharded else layout
            merged[alike.setdefault(past.fingerprint, past) if len(by_layout) > 1 else past] += chosen
        return merged

    def _try_step(self, pasts: list[_Pasts]) -> Outcome:
        def parameters() -> Layouts:
            by_name = self._state.param_map.by_name
            return {by_name[s.name].parameter: past for group in pasts for past, slots in group.items() for s in slots}

        for group in self._optimizer.param_groups:
            check_options(self._optimizer, group)
        with self._state.needing_room(past for group in pasts for past in group):
            return self._probe.next_step(self._optimizer, [list(group) for group in pasts], parameters)
