"""The step of an optimizer that needs whole parameters: the user's own object steps once, as on a plain model."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe.copies import NO_STATE, StateLayout, full_name, run_step
from elixir_planner.modeling.optimizer_probe.stand_ins import MemoryWatch, standing_in
from elixir_planner.modeling.optimizer_probe.whole_trial import whole_needs
from elixir_planner.utils.torch_compat import tree_map_only
from elixir_planner.utils.units import format_bytes
from elixir_runtime.engine.param_io import GRAD, STATE, WEIGHT
from elixir_runtime.memory.flat_param import ParamSlot
from elixir_runtime.utils.observability import logger, profiled

from .paging import Paged, Pager
from .state import ShardedState


class WholeStepper:
    """For one optimizer. `entries` is its own `state` dict, which an optimizer inside it may share."""

    def __init__(self, optimizer: Optimizer, state: ShardedState, entries: Any, reason: str) -> None:
        self._optimizer, self._state, self._reason = optimizer, state, reason
        self._engine, self._name = state.param_map.engine, full_name(type(optimizer))
        self._entries: Any = entries if isinstance(entries, dict) else defaultdict(dict)
        self._made: dict[ParamSlot, StateLayout] = {}  # By the last step, whose values nothing else refers to.
        self.most_open = 0  # The most parameters that have had memory at once.
        logger.info("%s gets whole parameters, since %s", self._name, reason)

    def _refusal(self, problem: str, remedy: str) -> ElixirError:
        return ElixirError(f"{self._name} needs whole parameters, since {self._reason}. But {problem}. {remedy}")

    def adopt(self, slots: list[ParamSlot]) -> None:
        """Check that the plan has room for a step on these, all of the optimizer's trainable parameters."""
        plan, again = self._engine.plan, "Pass the optimizer to search() as optimizer="
        if self._state.param_map.ranks.replica.size > 1:
            raise self._refusal("no rank of a mesh has them", "Search without tensor= and pipeline=")
        if narrow := [slot.name for slot in slots if slot.flat_param.is_8bit]:
            raise self._refusal(f"the plan keeps 8-bit Adam state for {narrow[0]}", again)
        needs, predicted = whole_needs(self._optimizer), plan.predicted
        unused_bytes = plan.device_budget_bytes - predicted.device_bytes - predicted.reserve_bytes
        room_bytes = plan.update_room_bytes + unused_bytes
        if needs.scratch_bytes + needs.kept_bytes > room_bytes:
            needed, room = format_bytes(needs.scratch_bytes + needs.kept_bytes), format_bytes(room_bytes)
            raise self._refusal(f"its step takes {needed} on the device, where the plan leaves {room}", again)
        counts = {slot: needs.slots.get(id(slot.parameter), 0) for slot in slots}
        for slot, count in counts.items():
            if count > (planned := slot.flat_param.chunk.storage.state_slots):
                raise self._refusal(f"it keeps {count} tensors for {slot.name}, with room for {planned}", again)
        self._state.claim(slots)
        self._state.whole.update(slots)
        for slot, count in counts.items():
            slot.flat_param.grow_state(count)

    def _entry(self, pager: Pager, paged: Paged) -> dict[str, Any]:
        """The parameter's state as the optimizer has it. As in torch's `load_state_dict`, counts stay on the CPU."""
        layout, device = self._state.layouts.get(paged.slot, NO_STATE), self._engine.device
        entry = dict(layout.scalars)
        if layout is not self._made.get(paged.slot):
            entry = layout.copied_scalars()
            for key in entry.keys() - {"step"}:
                entry[key] = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), entry[key])
        paged.keys = layout.keys
        return entry | {key: pager.new_page(paged, STATE + number) for number, key in enumerate(layout.keys)}

    def step(self) -> None:
        """The gradients are read with their clipping factor, and without the loss scale."""
        by_id, pager = self._state.param_map.by_id, Pager(self._engine)
        infos = [by_id[id(p)] for group in self._optimizer.param_groups for p in group["params"]]
        parameters = [Paged(info.slot, self._entries) for info in infos if info.slot and info.chunk.trainable]
        self._state.check_owned(paged.slot for paged in parameters if paged.slot.has_grad)
        with profiled("update", self._name):
            self._step_stand_ins(pager, parameters)
            pager.release(parameters)
        self.most_open = max(self.most_open, pager.most_open)
        torch.autograd.graph.increment_version([paged.parameter for paged in parameters if paged.slot.has_grad])

    def _step_stand_ins(self, pager: Pager, parameters: list[Paged]) -> None:
        optimizer, state, entries = self._optimizer, self._state, self._entries
        pairs = []
        entries.update(state.other_entries)
        for paged in parameters:
            stand_in = nn.Parameter(pager.new_page(paged, WEIGHT), paged.parameter.requires_grad)
            if paged.slot.has_grad:
                stand_in.grad = pager.new_page(paged, GRAD)
            if state.owns(paged.slot) and (entry := self._entry(pager, paged)):
                entries[paged.parameter] = entry
            pairs.append((paged.parameter, stand_in))
        shown, optimizer.state = optimizer.state, entries
        try:
            with standing_in(pairs):
                for paged, (_, displaced) in zip(parameters, pairs, strict=True):
                    paged.slot.parameter = displaced
                try:
                    with pager, MemoryWatch(pager.need):
                        run_step(optimizer)
                finally:  # After an error too, the shards get what the step has done, as a plain model would.
                    pager.finish(parameters)
                    self._keep_state(parameters)
                cleared = [paged for paged in parameters if paged.parameter.grad is None]
        finally:
            optimizer.state = shown
            entries.clear()
            for paged in parameters:
                paged.slot.parameter = paged.parameter
        for paged in cleared:
            paged.parameter.grad = None

    def _keep_state(self, parameters: list[Paged]) -> None:
        state, entries = self._state, self._entries
        for paged in (paged for paged in parameters if state.owns(paged.slot)):
            entry = entries.get(paged.parameter, {})
            layout = StateLayout(paged.keys, {key: value for key, value in entry.items() if key not in paged.keys})
            self._made[paged.slot] = state.set_whole_layout(paged.slot, layout)
        state.other_entries = {key: value for key, value in entries.items() if not torch.is_tensor(key)}
