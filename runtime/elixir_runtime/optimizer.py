"""`ElixirOptimizer`: the user's optimizer, applied to each shard where it lives."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from elixir_planner import optimizers
from elixir_planner.errors import ElixirError

from .core.access import STATE
from .core.store import Slot
from .module import ElixirModule
from .update import adam
from .update.updater import Updater


def _refuse_step(optimizer: Optimizer, *_: Any) -> None:
    raise ElixirError(
        f"this {type(optimizer).__name__} is wrapped, and its state is sharded. Call step() on the ElixirOptimizer"
    )


def _refuse_state(optimizer: Optimizer, *_: Any) -> None:
    raise ElixirError(
        f"this {type(optimizer).__name__} is wrapped, and its state is sharded. "
        "Call state_dict() and load_state_dict() on the ElixirOptimizer"
    )


class ElixirOptimizer(Optimizer):
    """Wraps any element-wise torch optimizer, built before or after the model was wrapped.

    The two share their parameter groups, so a scheduler may be given either.

    Args:
        max_norm: Clip the 2-norm of all of this optimizer's gradients to it, like `clip_grad_norm_`.

    Attributes:
        grad_norm: The norm before clipping in the last step, if it was needed: a tensor on the device.
        step_was_skipped: Whether the last step was dropped because fp16 gradients overflowed.
    """

    def __init__(self, model: ElixirModule, optimizer: Optimizer, *, max_norm: float | None = None) -> None:
        if not isinstance(model, ElixirModule):
            raise ElixirError(
                f"ElixirOptimizer needs the ElixirModule, not a {type(model).__name__}. Wrap the model first"
            )
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, ElixirOptimizer):
            raise ElixirError("pass a plain optimizer instance, such as torch.optim.AdamW(model.parameters())")
        if max_norm is not None and not (isinstance(max_norm, numbers.Real) and max_norm > 0):
            raise ElixirError(f"max_norm must be a positive number, or None for no clipping, not {max_norm!r}")
        self.optimizer, self.max_norm = optimizer, max_norm
        self.grad_norm: torch.Tensor | None = None
        self.step_was_skipped = False
        self._model, self._engine, self._shares = model, model._engine, model._shares
        self._keys = [self._check_group(group) for group in optimizer.param_groups]
        optimizers.check_settings(optimizer)
        self._has_stepped = False
        self._ready, self._token = False, object()
        super().__init__([{"params": []}], optimizer.defaults)
        self._ready, self.param_groups = True, optimizer.param_groups
        self._updater = Updater(self._engine)
        with self._engine.agreement.lock, model._diagnosis.explaining():
            self._engine.rest()
            for group, keys in zip(self.param_groups, self._keys, strict=True):
                self._adopt(group, keys)
        self._engine.gradients.wants_norms |= max_norm is not None or model._loss_scale.enabled
        optimizer.register_step_pre_hook(_refuse_step)
        optimizer.register_state_dict_pre_hook(_refuse_state)
        optimizer.register_load_state_dict_pre_hook(_refuse_state)

    def _check_group(self, group: dict[str, Any]) -> tuple[str, ...]:
        kind, planned = type(self.optimizer), self._engine.plan.optimizer
        for parameter in group["params"]:
            if id(parameter) not in self._shares.by_id:
                raise ElixirError(
                    f"the optimizer has a tensor of shape {tuple(parameter.shape)} that is not a parameter of the "
                    "wrapped model. Build it from model.parameters(), and give other tensors an optimizer of their own"
                )
        keys = optimizers.state_keys(kind, group)
        if len(keys) > planned.state_slots:
            raise ElixirError(
                f"the plan is for {planned.name}, with room for {planned.state_slots} state tensors per weight, "
                f"but this {kind.__name__} keeps {len(keys)}. Pass it to search() as optimizer="
            )
        return keys

    def _trained(self, group: dict[str, Any]) -> list[Slot]:
        """This rank's parts of the group's parameters."""
        shares = (self._shares.by_id[id(parameter)] for parameter in group["params"])
        return [share.slot for share in shares if share.slot and share.chunk.trainable]

    def _adopt(self, group: dict[str, Any], keys: tuple[str, ...]) -> None:
        """Make room for a group's state, and take over any that the optimizer already has."""
        self._engine.lanes.synchronize()  # An earlier optimizer's update may still be under way.
        for slot in self._trained(group):
            slot.store.grow_state(len(keys))
            slot.state_keys, slot.optimizer = keys, self._token
            self._set_state(slot, self.optimizer.state.pop(self._shares.by_name[slot.name].parameter, {}))
            if adam.hyperparameters(type(self.optimizer), group, 1):
                on_host = slot.store.placement.update == "host"
                adam.find_kernel(torch.device("cpu") if on_host else self._engine.device, slot.store.dtype)
        for parameter in group["params"]:  # Another stage has taken its own copy.
            self.optimizer.state.pop(parameter, None)
        self._engine.lanes.synchronize()

    def _set_state(self, slot: Slot, state: dict[str, Any]) -> None:
        started = bool(state) and all(state.get(key) is not None for key in slot.state_keys)
        steps = int(state.get("step", 1)) if started else 0
        for number in range(len(slot.store.state)):
            if steps and number < len(slot.state_keys):
                own = self._shares.take(self._shares.by_name[slot.name], state[slot.state_keys[number]].detach())
                self._engine.access.put(slot, STATE + number, slot.flattened(own))
            elif slot.steps:
                self._engine.access.write_piece(slot, STATE + number, torch.zeros(()))
        slot.steps = steps
        slot.scalars = {key: value for key, value in state.items() if key not in slot.state_keys} if slot.steps else {}
        if adam.hyperparameters(type(self.optimizer), self.optimizer.defaults, 1):
            slot.scalars = {}  # Adam's only scalar is the step count.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._ready:  # The base class's constructor insists on one group.
            return
        self.optimizer.add_param_group(param_group)
        try:
            self._adopt_new_groups()
        except ElixirError:
            self.param_groups.pop()
            raise

    def _adopt_new_groups(self) -> None:
        """They may have been added to the wrapped optimizer."""
        for group in self.param_groups[len(self._keys) :]:
            self._keys.append(self._check_group(group))
            with self._engine.agreement.lock:
                self._adopt(group, self._keys[-1])

    def _adopt_late_options(self) -> None:
        """A scheduler made after wrapping may have turned on state, as OneCycleLR does SGD's momentum."""
        for number, group in enumerate(() if self._has_stepped else self.param_groups):
            if (keys := self._check_group(group)) != self._keys[number]:
                if not any(slot.steps for slot in self._trained(group)):
                    self._keys[number] = keys
                    self._adopt(group, keys)
        self._has_stepped = True

    def _run_inner_hooks(self, hooks: dict[int, Any]) -> None:
        for hook in list(hooks.values()):
            if hook is not _refuse_step:
                hook(self.optimizer, (self.optimizer,), {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Queue the update and return. Each weight's next use waits for its own part only."""
        self._run_inner_hooks(self.optimizer._optimizer_step_pre_hooks)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        engine, scale = self._engine, self._model._loss_scale
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # A scheduler on it would warn otherwise.
        self._model._diagnosis.forwards_in_flight = 0
        with engine.agreement.lock, torch.no_grad(), self._model._diagnosis.explaining():
            self._shares.ranks.meet("in optimizer.step()")
            engine.prepare_update()
            self._adopt_new_groups()
            self._adopt_late_options()
            groups = {s: n for n, group in enumerate(self.param_groups) for s in self._trained(group) if s.has_grad}
            if taken := [slot.name for slot in groups if slot.optimizer is not self._token]:
                raise ElixirError(
                    f"a newer ElixirOptimizer has taken over {taken[0]}, and the plan has room for one state. "
                    "Give each parameter to one optimizer"
                )
            self._updater.fence()
            factor = torch.full((), 1 / engine.gradients.scale, dtype=torch.float64, device=engine.device)
            if self.max_norm is not None or scale.enabled:
                norm = self._grad_norm(set(groups))
                self.grad_norm = norm.float()
                if self.max_norm is not None:
                    factor *= (self.max_norm / (norm + 1e-6)).clamp(max=1.0)
                if scale.enabled:
                    self.step_was_skipped = not norm.isfinite()
                    scale.record(self.step_was_skipped)
            if not self.step_was_skipped:
                self._updater.update(self.optimizer, groups, factor)
        self._run_inner_hooks(self.optimizer._optimizer_step_post_hooks)
        return loss

    def _grad_norm(self, slots: set[Slot]) -> torch.Tensor:
        """Over the whole mesh, with each element counted once. It tells every rank of an overflow too."""
        shares = self._shares
        if shares.ranks.replica.size == 1:
            return self._updater.grad_norm(slots)
        own = self._updater.grad_norm({slot for slot in slots if shares.is_first_copy(slot.name)})
        return shares.ranks.add_up(own.square()).sqrt()

    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._engine.agreement.lock:
            self._engine.backward.recover()
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The state as the plain optimizer would give it, in whole tensors on the CPU. Every rank calls this."""
        engine, shares, doing = self._engine, self._shares, "in optimizer.state_dict()"
        with engine.agreement.lock:
            shares.meet(doing)
            engine.lanes.synchronize()
            self._adopt_new_groups()
            packed = super().state_dict()
            started = [slot for group in self.param_groups for slot in self._trained(group) if slot.steps]
            read = []
            for n in range(max(map(len, self._keys))):
                own = engine.access.read_all([slot for slot in started if n < len(slot.state_keys)], STATE + n)
                read.append(shares.gather({slot.name: tensor for slot, tensor in own.items()}, doing))
            listings = shares.ranks.replica.gather_values({slot.name: self._scalars(slot) for slot in started}, doing)
            scalars = {name: listed for listing in listings for name, listed in listing.items()}
            for group, keys, numbers_ in zip(self.param_groups, self._keys, packed["param_groups"], strict=True):
                for parameter, number in zip(group["params"], numbers_["params"], strict=True):
                    if (name := shares.by_id[id(parameter)].name) in scalars:
                        state = {
                            key: torch.tensor(v) if is_tensor else v for key, (v, is_tensor) in scalars[name].items()
                        }
                        if state := state | {key: read[n][name] for n, key in enumerate(keys)}:
                            packed["state"][number] = state
            return packed

    def _scalars(self, slot: Slot) -> Any:
        """Each with whether it is a tensor. Only ranks that own a piece of a parameter have run the optimizer on it."""
        if type(self.optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            return {"step": [float(slot.steps), True]}
        owner = min(slot.offset // slot.store.owned_numel, self._engine.peers.size - 1)
        listed = {k: [v.item(), True] if torch.is_tensor(v) else [v, False] for k, v in slot.scalars.items()}
        return self._engine.peers.share_value(listed, owner, "saving the optimizer")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank calls this with the same state, from this class or from the plain optimizer."""
        saved_groups = state_dict["param_groups"]
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            raise ElixirError("the saved parameter groups differ in number or size. Build the optimizer as it was then")
        states = []
        for group, saved, keys in zip(self.param_groups, saved_groups, self._keys, strict=True):
            for parameter, number in zip(group["params"], saved["params"], strict=True):
                share, state = self._shares.by_id[id(parameter)], state_dict["state"].get(number, {})
                if state and any(getattr(state.get(key), "shape", None) != parameter.shape for key in keys):
                    raise ElixirError(
                        f"the saved state of {share.name} is for another optimizer or shape: it needs {keys}"
                    )
                states.append((share.slot, state))
        with self._engine.agreement.lock, torch.no_grad():
            self._shares.meet("in optimizer.load_state_dict()")
            self._engine.lanes.synchronize()
            for slot, state in states:
                if slot and slot.store.chunk.trainable:
                    self._set_state(slot, state)
            for group, saved in zip(self.param_groups, saved_groups, strict=True):
                group.update({key: value for key, value in saved.items() if key != "params"})
            self._engine.meet()
