"""The models and optimizers that an `ElixirAccelerator` has prepared, from then until they are planned and wrapped.

One model is trained, and any others are frozen. All stay as they are until the first is called. A frozen model that
is called before the trained one runs under its smallest plan meanwhile. The trained model's first call plans them all.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from elixir_planner.errors import ElixirError, InfeasibleError
from elixir_planner.modeling.calls import ModuleCall
from elixir_runtime.api.calls import as_sample
from elixir_runtime.api.module import ElixirModule
from elixir_runtime.api.optimizer import ElixirOptimizer
from elixir_runtime.api.planning import from_every_rank
from elixir_runtime.integrations.endings import take_back
from elixir_runtime.integrations.handle import Handle
from elixir_runtime.integrations.hf.accelerator import widen_outputs
from elixir_runtime.integrations.planning import Planning
from elixir_runtime.integrations.samples import longest_batch
from elixir_runtime.integrations.step import Phase, Step
from elixir_runtime.utils.overrides import Hook

from .first_step import Calls, Interception, grown, has_own_loss, numel_of, run_evaluation, run_step


class PreparedOptimizer(AcceleratedOptimizer):
    """Its `optimizer` is the user's until the model is wrapped, and then the `ElixirOptimizer` around that."""

    optimizer: Any

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)

    @property
    def step_was_skipped(self) -> bool:
        return isinstance(self.optimizer, ElixirOptimizer) and self.optimizer.step_was_skipped


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


class Loop(NamedTuple):
    """The Accelerator's settings, some of which may change until the first step."""

    nproc: int
    precision: str | None
    accumulation: int
    timeout_seconds: float
    loaders: list[Any]


class Job:
    def __init__(self, planning: Planning, loop: Callable[[], Loop]) -> None:
        self._planning, self._loop, self._precision = planning, loop, loop().precision
        self.trained: nn.Module | None = None
        self.elixir: ElixirModule | None = None
        self.models: list[nn.Module] = []
        self.optimizers: list[PreparedOptimizer] = []
        self.calls: Calls = {}  # Those that the plan is for.
        self._loaded_scale: dict[str, Any] = {}  # It waits here until the model is wrapped.
        self._interception = Interception(self.models, self._on_call)

    def add_model(self, model: nn.Module) -> None:
        if model in self.models:
            return
        if self.elixir is not None:
            raise ElixirError(
                f"this {type(model).__name__} is prepared after the plan was made, which has no room for it. "
                "Prepare all models before the first step, or call accelerator.free_memory() and start again"
            )
        if any(parameter.requires_grad for parameter in model.parameters()):
            if self.trained is not None:
                raise ElixirError(
                    f"ElixirAccelerator trains one model, and both the {type(self.trained).__name__} and the "
                    f"{type(model).__name__} require gradients. Call requires_grad_(False) on the one that is not "
                    "trained, or make both the parts of one nn.Module"
                )
            self.trained = model
        take_back(model)
        self.models.append(model)
        self._interception.turn_on()

    def add_optimizer(self, optimizer: Optimizer) -> PreparedOptimizer:
        self.optimizers.append(prepared := PreparedOptimizer(optimizer))
        if self.elixir is not None:
            self._wrap_optimizers(self.elixir)
        return prepared

    def wrapper_of(self, model: nn.Module) -> ElixirModule | None:
        """None for a model that is plain, or plain again."""
        if model is not self.trained:
            return self._planning.wrapper_of(model)
        return None if self.elixir is None or Handle(self.elixir).is_unwrapped else self.elixir

    def _on_call(self, model: nn.Module, call: ModuleCall) -> bool:
        if self._planning.has_step and self.trained is not None:
            if self.elixir is None:
                self._wrap()
            return False
        if model is not self.trained:
            if self.elixir is None and all(call.name != seen.name for seen in self.calls.get(model, ())):
                self.calls.setdefault(model, []).append(call := as_sample(call))
                if self.wrapper_of(model) is None:
                    self._planning.wrap_smallest(model, call, self._loop().nproc, self._loop().timeout_seconds)
                    self._widen(model)
            return True
        if self._planning.has_sample:
            if self.elixir is None:
                self._wrap()
            return False
        if call.name and call.has_grad:
            raise ElixirError(
                f"the loop calls {call.name} and not the model itself, so ElixirAccelerator cannot tell what the step "
                "is. Describe it in step_fn=, as a function of the model and a batch that returns the loss"
            )
        if self.elixir is None:
            self._plan_for(as_sample(call))
        elif call.has_grad:  # The plan is for an evaluation, or for the step of the run that saved a checkpoint.
            call = self._grown(as_sample(call))
            is_covered = any(each.has_grad and numel_of(call) <= numel_of(each) for each in self.calls.get(model, ()))
            if not all(from_every_rank(is_covered)):
                self.elixir.replan(call)
                self.calls[model] = [call]
        return not call.has_grad

    def _grown(self, call: ModuleCall) -> ModuleCall:
        loaders = self._loop().loaders
        return grown(call, loaders[0]) if call.has_grad and loaders else call

    def _evaluations(self) -> list[Phase]:
        """The other loaders' batches are taken to reach the model as the first one's do, without gradients."""
        if self.trained is None or not (calls := self.calls.get(self.trained)):
            return []
        others = (grown(calls[0], loader, may_shrink=True) for loader in self._loop().loaders[1:])
        return [partial(run_evaluation, other) for other in others if numel_of(other) > numel_of(calls[0])]

    def _longest_batch(self) -> Any:
        if not (loaders := self._loop().loaders):
            raise ElixirError(
                "ElixirAccelerator has no batch to plan for yet. Prepare the training loader, or pass sample="
            )
        return longest_batch(loaders[0])

    def _plan_for(self, call: ModuleCall) -> None:
        """The largest batch may not suit the other arguments, and the call as it came is then planned for."""
        assert self.trained is not None
        if (largest := self._grown(call)) is not call:
            try:
                self.calls[self.trained] = [largest]
                self._wrap()
                return
            except InfeasibleError:
                raise
            except ElixirError:
                warnings.warn("the plan is for the first batch. Pass the largest as sample=", stacklevel=2)
        self.calls[self.trained] = [call]
        self._wrap()

    def wrap(self) -> ElixirModule:
        """Plan with what is known by now, if that has not happened yet."""
        if self.elixir is None:
            self._interception.turn_off()
            try:
                self._wrap()
            finally:
                self._interception.turn_on()
        assert self.elixir is not None
        return self.elixir

    def _wrap(self) -> None:
        if (model := self.trained) is None:
            raise ElixirError("no model that requires gradients has been prepared. Call accelerator.prepare(model)")
        frozen = [other for other in self.models if other is not model]
        for other in frozen:
            take_back(other)
        before = {other: self.calls[other] for other in frozen if self.calls.get(other)}
        after = [other for other in frozen if other not in before]
        own = [each.optimizer for each in self.optimizers if self._is_of(model, each)]

        def find_sample() -> Any:
            return self.calls[model][0]._replace(has_grad=True) if self.calls.get(model) else self._longest_batch()

        loop = self._loop()
        settings = {"optimizer": own if len(own) > 1 else next(iter(own), "adamw"), "accumulation": loop.accumulation}
        step = Step(find_sample, [partial(run_step, before, after)], list, self._evaluations, settings)
        hooks = [self._widening_hook(each) for each in self.models if self._precision]
        try:
            self.elixir = elixir = self._planning.wrap(
                model, loop.nproc, self._precision, step, lambda: False, loop.timeout_seconds, dict.fromkeys(frozen)
            )
        except BaseException as error:
            for hook in hooks:
                hook.remove()
            if after and not self._planning.has_step:
                error.add_note(
                    f"The frozen {type(after[0]).__name__} has not been called yet, and was taken to get the trained "
                    "model's arguments. If it does not, describe the step in step_fn="
                )
            raise
        for each, hook in zip(self.models, hooks, strict=False):
            Handle(elixir if each is model else self._planning.frozen_wrapper(each)).remove_at_unwrap(hook)
        Handle(elixir).lasting.is_called_directly = True
        self.load_scale(self._loaded_scale)
        self._wrap_optimizers(elixir)

    def load_scale(self, state: dict[str, Any]) -> None:
        self._loaded_scale = state
        if self.elixir is not None:
            Handle(self.elixir).loss_scale.load_state_dict(state)

    def _widen(self, model: nn.Module) -> None:
        if self._precision:
            Handle(self._planning.frozen_wrapper(model)).remove_at_unwrap(self._widening_hook(model))

    def _widening_hook(self, model: nn.Module) -> Any:
        return model.register_forward_hook(Hook(partial(_widen_outputs, len(self.models) == 1), is_traced=True))

    @staticmethod
    def _is_of(model: nn.Module, optimizer: Optimizer) -> bool:
        return not _parameter_ids(optimizer).isdisjoint(map(id, model.parameters()))

    def _wrap_optimizers(self, elixir: ElixirModule) -> None:
        for each in self.optimizers:
            if self._is_of(elixir.module, each) and not isinstance(each.optimizer, ElixirOptimizer):
                each.optimizer = ElixirOptimizer(elixir, each.optimizer)
            elif self._precision == "fp16" and not isinstance(each.optimizer, ElixirOptimizer):
                raise ElixirError(
                    f"this {type(each.optimizer).__name__} has none of the model's parameters, so it would not skip "
                    "a step whose fp16 gradients overflow. Make its tensors parameters of the model, or use bf16"
                )

    def optimizer_with(self, parameters: list[torch.Tensor]) -> ElixirOptimizer | None:
        """The one whose parameters with gradients are exactly those among `parameters` that have any."""
        wanted = {id(parameter) for parameter in parameters if parameter.grad is not None}
        for each in (each.optimizer for each in self.optimizers if isinstance(each.optimizer, ElixirOptimizer)):
            if wanted == {id(p) for group in each.param_groups for p in group["params"] if p.grad is not None}:
                return each
        return None

    def release(self) -> None:
        """Leave plain models. Every rank calls this."""
        self._interception.turn_off()
        for model in self.models:
            take_back(model)


def _widen_outputs(is_alone: bool, module: nn.Module, args: Any, output: Any) -> Any:
    """A copy of the logits in fp32 is large, and a loop that trains on the model's own loss does not need it."""
    return widen_outputs(not (is_alone and has_own_loss(output)), module, args, output)
