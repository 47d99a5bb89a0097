"""`ElixirOptimizer`: the user's optimizer, applied to each shard where it lives."""

import functools
import inspect
import numbers
from collections import Counter
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe import dry_runs
from elixir_planner.modeling.optimizer_probe.combined import Combined, members_of
from elixir_runtime.checkpoint import optimizer_state_dict
from elixir_runtime.checkpoint.train_state import OptimizerState
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot
from elixir_runtime.optim import hooks, overrides
from elixir_runtime.optim.detached import DetachedOptimizer, detached_state
from elixir_runtime.optim.state_view import StateView
from elixir_runtime.optim.stepper import Stepper
from elixir_runtime.utils.torch_compat import mark_as_stepped, unscheduled_step

from .module import ElixirModule, runtime_of
from .runtime import ModelRuntime


class ElixirOptimizer(Optimizer):
    """Wraps a torch optimizer, built before or after the model was wrapped.

    The two share `param_groups` and `state`, so a scheduler or a hook may be given either.

    Args:
        optimizer: It may be a list, such as Muon and AdamW, which then step, clip and are saved as one.
        max_norm: Clip the 2-norm of all of this optimizer's gradients to it, like `clip_grad_norm_`.

    Attributes:
        grad_norm: The norm before clipping in the last step, if it was needed: a tensor on the device.
        step_was_skipped: Whether the last step was dropped because fp16 gradients overflowed.
    """

    def __init__(
        self, model: ElixirModule, optimizer: Optimizer | Sequence[Optimizer], *, max_norm: float | None = None
    ) -> None:
        if not isinstance(model, ElixirModule):
            raise ElixirError(
                f"ElixirOptimizer needs the ElixirModule, not a {type(model).__name__}. Wrap the model first"
            )
        optimizer = Combined(optimizer) if isinstance(optimizer, list | tuple) else optimizer
        if not isinstance(optimizer, Optimizer) or any(isinstance(m, ElixirOptimizer) for m in members_of(optimizer)):
            raise ElixirError("pass a plain optimizer instance, such as torch.optim.AdamW(model.parameters())")
        if max_norm is not None and not (isinstance(max_norm, numbers.Real) and max_norm > 0):
            raise ElixirError(f"max_norm must be a positive number, or None for no clipping, not {max_norm!r}")
        self.optimizer, self.max_norm = optimizer, max_norm
        self.grad_norm: torch.Tensor | None = None
        self.step_was_skipped = False
        self._model = model
        # This sets up the hooks, as the base class's constructor would, but makes no groups or state of its own.
        super().__setstate__({"defaults": {}})
        self.defaults = optimizer.defaults
        self._attach(runtime_of(model))
        for plain in dict.fromkeys([optimizer, *members_of(optimizer)]):
            hooks.refuse_direct_calls(plain)

    def _attach(self, runtime: ModelRuntime) -> None:
        """Set up all that depends on the plan. `replan()` calls this again."""
        optimizer = self.optimizer
        self._runtime, self._engine, self._param_map = runtime, runtime.engine, runtime.param_map
        self._member_ids: list[list[int]] | None = None  # The groups as they were when they were last checked.
        self._member_slots: list[list[ParamSlot]] = []
        with runtime.diagnosis.explaining(), self._engine.quiesced("wrapping the optimizer"):
            self._view = StateView.of(optimizer, self._param_map)
            self._sharded = self._view.state
            self._stepper = Stepper(optimizer, self._sharded, runtime.loss_scale)
            self._members()
            self._view.take_over(optimizer)
            for plain in (plain for plain in members_of(optimizer) if plain is not optimizer):
                if isinstance(plain.state, dict):
                    plain.state.clear()
                plain.state = optimizer.state
            self._engine.synchronize()
        self._engine.gradients.wants_norms |= self.max_norm is not None or runtime.loss_scale.enabled
        runtime.optimizers[self] = None

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[torch.Tensor, Any]:
        """As torch.optim has it. Its tensors are gathered when they are read, and every rank must edit it alike."""
        self._view.follow(self.optimizer)
        return self._view.get()

    @state.setter
    def state(self, entries: MutableMapping[torch.Tensor, Any]) -> None:
        self.optimizer.state = entries  # type: ignore[assignment]
        self._view.follow(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        """The wrapped optimizer's further methods, such as `train` and `eval`, which training loops look for."""
        if not name.startswith("_") and inspect.ismethod(method := getattr(vars(self).get("optimizer"), name, None)):
            return method
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A scheduler or a model that refers to this can be copied and saved, without the weights or the state."""
        return DetachedOptimizer, (), detached_state(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.optimizer.__setstate__(state)
        self.defaults = self.optimizer.defaults
        self._view.follow(self.optimizer)

    def _members(self) -> list[list[ParamSlot]]:
        """This rank's trainable parameters in each group. The groups may have been edited in any way."""
        if not all(isinstance(group.get("params"), list | tuple) for group in self.param_groups):
            raise ElixirError("each parameter group needs a list as its 'params'. Add groups with add_param_group()")
        try:
            ids = [list(map(id, group["params"])) for group in self.param_groups]
            if ids == self._member_ids:
                return self._member_slots
            groups = [[self._param_map.by_id[id(p)] for p in group["params"]] for group in self.param_groups]
        except KeyError:
            raise self._unknown_parameter() from None
        if len({info for infos in groups for info in infos}) != sum(map(len, groups)):
            ((twice, _),) = Counter(info.name for infos in groups for info in infos).most_common(1)
            raise ElixirError(f"{twice} is in the optimizer's parameter groups twice. List it once")
        members = [[info.slot for info in infos if info.slot and info.chunk.trainable] for infos in groups]
        known = self._sharded.layouts
        if self._member_ids is None or not all(slot in known for slots in members for slot in slots):
            self._stepper.adopt(members)
        self._member_ids, self._member_slots = ids, members
        return members

    def _unknown_parameter(self) -> ElixirError:
        unknown = next(p for group in self.param_groups for p in group["params"] if id(p) not in self._param_map.by_id)
        what = f"a tensor of shape {tuple(unknown.shape)}" if torch.is_tensor(unknown) else type(unknown).__name__
        return ElixirError(
            f"the optimizer has {what} that is not a parameter of the wrapped model. "
            "Build it from model.parameters(), and give other tensors an optimizer of their own"
        )

    def _apply_edits(self) -> list[list[ParamSlot]]:
        """Take in what the user has done to the groups and the state. Returns `_members`."""
        members = self._members()
        self._view.follow(self.optimizer)
        self._view.apply_edits()
        return members

    def _current_state(self) -> OptimizerState:
        """For a checkpoint."""
        remedy = "Pass that in extra=, or save optimizer.state_dict()"
        overrides.warn_if_passed_over(members_of(self.optimizer), "a checkpoint", remedy)
        return self._edited_state()

    def _edited_state(self) -> OptimizerState:
        """With the user's edits taken in, before all of it is read or replaced. The engine must be quiesced."""
        state = OptimizerState(self.optimizer, self._view, self._apply_edits())
        self._sharded.check_owned(state.slots)
        return state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        try:
            self._engine.check_open()
            with self._engine.quiesced("in add_param_group()", strict=False):
                self._members()
        except ElixirError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Queue the update and return. Each weight's next use waits for its own part only."""
        plain = members_of(self.optimizer)
        for each in plain:
            dry_runs.refuse_patched_step(each)
            closure = hooks.before_step(each, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for each in plain:
            mark_as_stepped(each)
        with self._runtime.diagnosis.explaining(), self._engine.quiesced("in optimizer.step()", among="replica"):
            members = self._apply_edits()
            self._engine.prepare_update()
            self._runtime.diagnosis.see_update()
            norm, self.step_was_skipped = self._stepper.step(members, self.max_norm)
            self.grad_norm = self.grad_norm if norm is None else norm
            self._view.refresh()
        for each in plain:
            hooks.after_step(each, closure)
        return loss

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """torch's function for this optimizer's parameters, but without a pass over the gradients.

        Every rank calls this. It returns the 2-norm before clipping.
        """
        with self._runtime.diagnosis.explaining(), self._engine.quiesced("in clip_grad_norm_()", among="replica"):
            members = self._apply_edits()
            self._engine.prepare_update()
            return self._stepper.clip(members, max_norm)

    def _early_stepper(self) -> Callable[[FlatParam], None] | None:
        """What starts one chunk's part of the next step during backward, if nothing has to precede that step."""
        is_watched = any(map(hooks.has_step_hooks, [self, *members_of(self.optimizer)]))
        if self.max_norm is not None or is_watched or unscheduled_step(self) is not ElixirOptimizer.step:
            return None
        for each in members_of(self.optimizer):
            dry_runs.refuse_patched_step(each)
        with self._engine.quiesced("in train_step()"):
            step_chunk = self._stepper.early(self._apply_edits())
        if step_chunk is None:
            return None

        def start(flat_param: FlatParam) -> None:
            step_chunk(flat_param)
            self._view.refresh()  # A step count that is still shown as it was would pass for the user's edit.

        return start

    @functools.wraps(Optimizer.zero_grad)
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._engine.recover()
        self._stepper.forget_early()
        self.optimizer.zero_grad(*args, **kwargs)  # A subclass may have other arguments, or another default.

    def state_dict(self) -> dict[str, Any]:
        """The state as the plain optimizer would give it, in whole tensors on the CPU. Every rank calls this."""
        return overrides.call(self.optimizer, "state_dict", self._gather_state)  # type: ignore[no-any-return]

    def _gather_state(self) -> dict[str, Any]:
        if isinstance(self.optimizer, Combined):
            remedy = "Give it an ElixirOptimizer of its own"
            overrides.warn_if_passed_over(self.optimizer.members, "the state dict of a list", remedy)
        hooks.before_saving(self, self.optimizer)
        with self._engine.quiesced("in optimizer.state_dict()", among="world"):
            slots = self._edited_state().slots
            state_dict = optimizer_state_dict.gather(self._sharded, self.optimizer, slots)
        return hooks.after_saving(state_dict, self.optimizer, self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls this with the same state, from this class or from the plain optimizer."""
        overrides.call(self.optimizer, "load_state_dict", self._load_state, state_dict)

    def _load_state(self, state_dict: dict[str, Any]) -> None:
        state_dict = hooks.before_loading(dict(state_dict), self, self.optimizer)
        with self._engine.quiesced("in optimizer.load_state_dict()", among="world", writes=True):
            self._edited_state()
            optimizer_state_dict.load(self._view, self.optimizer, state_dict)
        hooks.after_loading(self.optimizer, self)
