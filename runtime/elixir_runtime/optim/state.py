"""The one owner of an optimizer's state: which parameters have any, what it is called, and where its elements lie."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe import dry_runs
from elixir_planner.modeling.optimizer_probe.adam_variants import AdamVariant
from elixir_planner.modeling.optimizer_probe.combined import member_with
from elixir_planner.modeling.optimizer_probe.copies import NO_STATE, Options, Placeholder, StateLayout, options_of
from elixir_planner.modeling.optimizer_probe.stand_ins import shardable_keys
from elixir_planner.utils.dtypes import state_dtype
from elixir_runtime.engine.lazy_tensor import LazyTensor
from elixir_runtime.engine.param_io import STATE
from elixir_runtime.engine.param_map import ParamInfo, ParamMap
from elixir_runtime.memory.blockwise import Encoded, decode
from elixir_runtime.memory.flat_param import ParamSlot

from . import state_8bit
from .kernels import adam


class ShardedState:
    """The tensor `layouts[slot].keys[n]` lies in the slot's piece of `flat_param.state[n]`.

    Every rank has the layouts of all its stage's parameters, even of those that it owns no piece of. Until a
    parameter has state, its pieces are zero.
    """

    def __init__(self, param_map: ParamMap, name: str) -> None:
        self.param_map, self._engine, self._name = param_map, param_map.engine, name
        self.layouts: dict[ParamSlot, StateLayout] = {}
        self.other_entries: dict[Hashable, Any] = {}  # Those of `optimizer.state` whose keys are not tensors.
        self.whole: set[ParamSlot] = set()  # Those whose optimizer needs whole parameters. Its state may be anything.
        self._token = object()
        self._tensor_keys: set[str] = set()  # What the optimizer has been seen to call its tensors.
        self._scalar_examples: dict[str, Any] = {}

    def owns(self, slot: ParamSlot) -> bool:
        return slot.state_owner is self._token

    def check_owned(self, slots: Iterable[ParamSlot]) -> None:
        for slot in slots:
            if slot.state_owner is not self._token:
                raise ElixirError(
                    f"a newer ElixirOptimizer has taken over {slot.name}, and the plan has room for one state. "
                    "Give each parameter to one optimizer"
                )

    def claim(self, slots: Iterable[ParamSlot]) -> None:
        """Take over those that this optimizer has not had before."""
        for slot in slots:
            if slot not in self.layouts:
                if slot.state_owner is not None:
                    self._zero(slot, range(len(slot.flat_param.state)))
                slot.state_owner, self.layouts[slot] = self._token, NO_STATE

    def _zero(self, slot: ParamSlot, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._engine.access.write_piece(slot, STATE + number, torch.zeros((), device="cpu"))

    def check_room(self, layout: StateLayout) -> None:
        planned = self._engine.plan.optimizer
        if len(layout.keys) > planned.state_slots:
            raise ElixirError(
                f"the plan is for {planned.name}, with room for {planned.state_slots} state tensors per weight, "
                f"but this {self._name} keeps {len(layout.keys)}: {', '.join(layout.keys)}. "
                "Pass it to search() as optimizer=, with the options that it will come to have"
            )

    def make_room(self, slots: list[ParamSlot], layout: StateLayout, variant: AdamVariant | None) -> None:
        self.check_room(layout)
        for slot in slots if layout.keys else ():
            self._check_codec(self.param_map.by_name[slot.name], variant)
            self._check_slots(self.param_map.by_name[slot.name], layout)
        for flat_param in dict.fromkeys(slot.flat_param for slot in slots):
            flat_param.grow_state(len(layout.keys))

    def _check_slots(self, info: ParamInfo, layout: StateLayout) -> None:
        """A plan for several optimizers has less room for some weights than for others."""
        if len(layout.keys) > (planned := info.chunk.storage.state_slots):
            raise ElixirError(
                f"the plan has room for {planned} state tensors for {info.name}, but this {self._name} keeps "
                f"{len(layout.keys)}. Pass all of the model's optimizers to search(), as optimizer=[first, second]"
            )

    def _check_codec(self, info: ParamInfo, variant: AdamVariant | None) -> None:
        codec = variant.codec_of(info.meta.numel(), info.parameter) if variant else "plain"
        if codec != info.chunk.storage.state_codec:
            kept, planned = ("8-bit", "32-bit") if codec == "8bit" else ("32-bit", "8-bit")
            raise ElixirError(
                f"this {self._name} keeps {kept} state for {info.name}, and the plan has room for {planned} state. "
                "Pass the optimizer to search() as optimizer="
            )
        if codec == "8bit" and (any(info.cuts) or not info.meta.is_contiguous()):
            cause = "is split over tensor ranks" if any(info.cuts) else "is not contiguous"
            raise ElixirError(
                f"{info.name} {cause}, so the blocks of its 8-bit state would not be those of {self._name}. "
                "Use 32-bit state, or contiguous weights without tensor parallelism"
            )

    def learn(self, layout: StateLayout, earlier: StateLayout = NO_STATE) -> StateLayout:
        """Note what a step has made of `earlier`, and check that there is room for it."""
        self._tensor_keys.update(layout.keys)
        self._scalar_examples.update({key: v for key, v in layout.scalars.items() if key not in earlier.scalars})
        self.check_room(layout)
        return layout

    def usual_layout(self, optimizer: Optimizer, group: Mapping[str, Any]) -> StateLayout:
        """That of a parameter after its first steps in this group."""
        optimizer = member_with(optimizer, group)
        check_options(optimizer, group)
        return NO_STATE if self.is_whole(group) else self.learn(dry_runs.state_after_first_steps(optimizer, group))

    def layout_to_load(self, optimizer: Optimizer, group: Mapping[str, Any]) -> StateLayout:
        """`usual_layout` for saved options, which may be from after the optimizer turned to whole parameters."""
        try:
            return self.usual_layout(optimizer, group)
        except dry_runs.NeedsWholeParameters:
            return NO_STATE

    def is_whole(self, group: Mapping[str, Any]) -> bool:
        return bool(self.whole) and any(self.param_map.by_id[id(p)].slot in self.whole for p in group["params"])

    def set_whole_layout(self, slot: ParamSlot, layout: StateLayout) -> StateLayout:
        """After a step on whole parameters, which has written the tensors."""
        self._zero(slot, range(len(layout.keys), len(self.layouts[slot].keys)))
        self.layouts[slot] = layout
        return layout

    def next_layout(self, optimizer: Optimizer, options: Options, layout: StateLayout) -> StateLayout:
        """The state after one more step. Raises if the step cannot be taken."""
        check_options(optimizer, options)
        if adam.covers(type(optimizer), options, layout):
            return self.learn(adam.next_layout(layout), layout)
        with self.needing_room([layout]):
            return self.learn(dry_runs.dry_run(optimizer, options, layout)[0], layout)

    @contextmanager
    def needing_room(self, layouts: Iterable[StateLayout]) -> Iterator[None]:
        """Around a trial step. If that fails on an unsharded tensor's placeholder, the cause is lack of room."""
        try:
            yield
        except Exception as error:
            if Placeholder.__name__ not in str(error):
                raise
            for layout in layouts:
                unsharded = (key for key, value in layout.scalars.items() if value is Placeholder.UNSHARDED)
                self.check_room(StateLayout((*layout.keys, *unsharded)))
            raise

    def layout_of(self, info: ParamInfo, entry: Mapping[str, Any]) -> StateLayout:
        """Checks the state of one parameter, as torch.optim would hold it, and sorts it into tensors and scalars."""
        if not isinstance(entry, Mapping):
            raise ElixirError(f"the optimizer's state of {info.name} must be a dict, not a {type(entry).__name__}")
        if info.slot in self.whole:
            return self._whole_layout_of(info, entry)
        keys, scalars, entry = [], {}, state_8bit.from_library(entry)
        for key, value in entry.items():
            if isinstance(value, Encoded):
                fits = state_8bit.fits(value, info.meta.shape)
            else:
                fits = isinstance(value, torch.Tensor) and value.shape == info.meta.shape
            if key in self._tensor_keys and not fits and value is not None:
                raise ElixirError(
                    f"the state of {info.name} is for another optimizer or shape: "
                    f"{key!r} must be a tensor of shape {tuple(info.meta.shape)}"
                )
            if fits and (key in self._tensor_keys or key not in self._scalar_examples):
                keys.append(key)
            elif isinstance(value, torch.Tensor):
                scalars[key] = value.detach().to("cpu", copy=True)
            elif key == "step" and isinstance(example := self._scalar_examples.get(key), torch.Tensor):
                scalars[key] = example.new_tensor(value)  # Old releases of torch saved a number.
            else:
                scalars[key] = copy.deepcopy(value)
        is_8bit = info.chunk.storage.state_codec == "8bit"
        if is_8bit or len(keys) > info.chunk.storage.state_slots:  # What the step does not know of can stay as it is.
            for key in [key for key in keys if key not in self._tensor_keys]:
                keys.remove(key)
                scalars[key] = entry[key].clone() if isinstance(entry[key], LazyTensor) else entry[key]
        if is_8bit and keys:  # Each moment has its own table, and so its own slot.
            keys.sort(key=state_8bit.MOMENTS.__getitem__)
            if len(keys) == 1:
                raise ElixirError(f"the 8-bit state of {info.name} has only {keys[0]!r}. Give both moments, or neither")
        layout = StateLayout(tuple(keys), scalars)
        self.check_room(layout)
        self._check_slots(info, layout)
        return layout

    def converted(self, slot: ParamSlot, entry: Mapping[str, Any]) -> Mapping[str, Any]:
        """The entry with its values as `write` takes them."""
        return entry if slot in self.whole else state_8bit.from_library(entry)

    def _whole_layout_of(self, info: ParamInfo, entry: Mapping[str, Any]) -> StateLayout:
        """A constructor may have made state in the 16 bits that the parameter had, where the step will have 32."""
        shape, dtype = info.meta.shape, state_dtype(info.meta.dtype)
        keys = shardable_keys(entry, shape, dtype)
        if not self.layouts.get(info.slot) and info.own_dtype != dtype:  # type: ignore[arg-type]
            keys += shardable_keys(entry, shape, info.own_dtype)
        keys = keys[: info.chunk.storage.state_slots]
        scalars = {key: value for key, value in entry.items() if key not in keys}
        return StateLayout(tuple(keys), StateLayout((), scalars).copied_scalars())

    def _unsharded_keys(self, slot: ParamSlot, layout: StateLayout) -> tuple[str, ...]:
        shape = self.param_map.by_name[slot.name].meta.shape
        shaped = (key for key, value in layout.scalars.items() if torch.is_tensor(value) and value.shape == shape)
        return tuple(key for key in shaped if key not in self._scalar_examples)

    def assign(self, layouts: Mapping[ParamSlot, StateLayout]) -> None:
        """Give parameters other state, whose tensors must be written next."""
        alike: dict[Hashable, StateLayout] = {}  # Neighbours that share a layout are updated as one.
        self.claim(layouts)
        for slot, layout in layouts.items():
            slot.flat_param.grow_state(len(layout.keys))
            self._zero(slot, range(len(layout.keys), len(self.layouts[slot].keys)))
            if slot in self.whole:
                self.layouts[slot] = layout
            elif unsharded := self._unsharded_keys(slot, layout):
                self.layouts[slot] = StateLayout(layout.keys, dict(layout.scalars), unsharded)
            else:
                self.layouts[slot] = alike.setdefault(layout.fingerprint, layout)

    def replace(self, layouts: Mapping[ParamSlot, StateLayout]) -> None:
        """Like `assign`, for state that is loaded: every other parameter loses its own."""
        self.assign({slot: NO_STATE for slot in self.layouts if self.owns(slot)} | dict(layouts))
        for layout in (self.layouts[slot] for slot in layouts):
            for key in layout.unsharded:
                layout.scalars[key] = layout.scalars[key].detach().to(self._engine.device, copy=True)

    def write(self, slot: ParamSlot, key: str, full: torch.Tensor | Encoded) -> None:
        if isinstance(full, Encoded):
            if slot.flat_param.is_8bit:
                self._engine.access.write_encoded(slot, self.place_of(slot, key), state_8bit.own_part(slot, full))
                return
            full = decode(full, state_8bit.MOMENTS[key])
        own = self.param_map.take(self.param_map.by_name[slot.name], full.detach())
        self._engine.access.put(slot, self.place_of(slot, key), slot.flattened(own))

    def place_of(self, slot: ParamSlot, key: str) -> int:
        """What `ParamIO` calls this tensor."""
        self.check_owned([slot])
        if key not in self.layouts[slot].keys:
            raise ElixirError(f"the optimizer no longer keeps {key!r} for {slot.name}. Read optimizer.state again")
        return STATE + self.layouts[slot].keys.index(key)


def check_options(optimizer: Optimizer, group: Mapping[str, Any]) -> None:
    # Loading a plain optimizer adds "differentiable" to its defaults alone.
    if lacking := optimizer.defaults.keys() - group.keys() - {"differentiable"}:
        raise ElixirError(
            f"a parameter group lacks {min(lacking)!r}. Add groups with add_param_group(), which fills in the defaults"
        )


def check_loadable(
    state: ShardedState, optimizer: Optimizer, group: Mapping[str, Any], layouts: Iterable[StateLayout]
) -> None:
    """Whether the optimizer could take a step with this group's options from each of these."""
    if state.is_whole(group):  # Nothing is known of such state.
        return
    for layout in {layout.fingerprint: layout for layout in layouts}.values():
        try:
            state.next_layout(member_with(optimizer, group), options_of(group), layout)
        except (ElixirError, dry_runs.NeedsWholeParameters) as error:
            if not (isinstance(error, ElixirError) or isinstance(error.__cause__, KeyError)):
                continue  # It lacks no entry. The next step turns to whole parameters, as it would have without a load.
            raise ElixirError(f"the saved state is for another optimizer or shape: {error}") from error
