"""Everything that wrapping one model makes, behind `ElixirModule`.

An ElixirModule passes unknown attributes on to the user's model, so each public name of its own would hide one of the
model's. What the optimizer, checkpoints and integrations need beyond the user's interface is therefore here.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.input_casts import InputCaster, InputCasts
from elixir_planner.parallel.tp.tensor import full_outputs
from elixir_planner.plan import Plan
from elixir_planner.utils.pytree import map_tensors
from elixir_planner.utils.units import format_bytes
from elixir_runtime.activations.blocks import Blocks
from elixir_runtime.checkpoint.hf.peft import base_of
from elixir_runtime.checkpoint.state_dict import EditWatch
from elixir_runtime.checkpoint.train_state import OptimizerState
from elixir_runtime.engine.param_map import ParamMap
from elixir_runtime.groups.grouping import Grouping
from elixir_runtime.memory.flat_param import FlatParam
from elixir_runtime.optim.grad_scaler import LossScale, unscaling_others
from elixir_runtime.parallel.microbatch import RunForward
from elixir_runtime.parallel.runner import Runner
from elixir_runtime.utils.observability import logger
from elixir_runtime.utils.overrides import Hook, override_all

from . import plain_save
from .calls import LargestCall
from .diagnosis import Diagnosis
from .step_timer import StepTimer
from .unwrap import Unwrapper

_COUNTS = ("fetches", "prefetches", "misses", "late_reductions", "deferred_updates")


class Removable(Protocol):
    def remove(self) -> None: ...


class WrappedOptimizer(Protocol):
    """An `ElixirOptimizer`, to the code that saves its state, moves it to another plan or steps it."""

    optimizer: torch.optim.Optimizer

    def _current_state(self) -> OptimizerState: ...

    def _attach(self, runtime: "ModelRuntime") -> None: ...

    def _early_stepper(self) -> Callable[[FlatParam], None] | None: ...

    def step(self) -> Any: ...

    def zero_grad(self) -> None: ...


@dataclass
class Lasting:
    """What outlasts a change of plan. All but the last two fields are for the integrations to set."""

    hooks: list[Removable] = field(default_factory=list)  # They are removed with the runtime's own.
    on_moved: Callable[[], None] = lambda: None  # For a trainer that keeps track of the weights' device.
    is_called_directly: bool = False  # The loop calls the model itself where it would call DDP.
    # Searches in the place of `replan()`, from its sample, the options that the plan records, and the user's.
    searcher: Callable[[Any, dict[str, Any], dict[str, Any]], Plan] | None = None
    search_options: dict[str, Any] = field(default_factory=dict)  # Those of earlier calls of `replan()`.
    largest_call: LargestCall = field(default_factory=LargestCall)


class ModelRuntime:
    """Hooks the model's calls, and undoes all of that when the model is unwrapped or closed."""

    def __init__(self, param_map: ParamMap, lasting: Lasting) -> None:
        model, engine, plan = param_map.model, param_map.engine, param_map.plan
        self.param_map, self.model, self.engine, self.plan = param_map, model, engine, plan
        self.world, self.lasting = param_map.ranks.world, lasting
        self.unwrapper, self._last_stats = Unwrapper(param_map), dict[str, float]()
        engine.counts.clear()  # Initialisation is outside the schedule, and says nothing about it.
        self._blocks, self._runner = Blocks(engine), Runner(param_map)
        self.grouping = Grouping(engine)  # After the blocks, so that turns change outside their overrides.
        chunks = (chunk for local in plan.rank_plans for chunk in local.chunks)
        self.loss_scale = LossScale(any(chunk.trainable and chunk.dtype == "float16" for chunk in chunks))
        self._parameter_ids = {id(slot.parameter) for slot in engine.slots}
        self.diagnosis, self.edits = Diagnosis(engine, StepTimer(plan, self.world.rank == 0)), EditWatch()
        self._caster = InputCaster(model, InputCasts.of(plan))
        self.optimizers = weakref.WeakKeyDictionary[WrappedOptimizer, None]()  # In one order on every rank.
        self.hooks: list[Removable] = [
            *override_all(model, "save_pretrained", partial(plain_save.save_pretrained, param_map)),
            *override_all(model, "save_lora_adapter", partial(plain_save.save_lora_adapter, param_map)),
            model.register_load_state_dict_post_hook(Hook(self.edits.forget)),
            model.register_forward_pre_hook(Hook(self._before_forward), prepend=True, with_kwargs=True),
            model.register_forward_hook(Hook(self._after_forward), always_call=True),
        ]
        if (base := base_of(model)) is not model and param_map.ranks.replica.size == 1:
            self.hooks += [  # PEFT's `generate` calls the base model itself, and needs prefetching too.
                base.register_forward_pre_hook(Hook(lambda *_: engine.enter_forward()), prepend=True),
                base.register_forward_hook(Hook(lambda *_: engine.leave_forward()), always_call=True),
            ]
        if param_map.ranks.replica.size > 1:
            self.hooks += [
                model.register_forward_pre_hook(Hook(self._runner.before_forward), prepend=True, with_kwargs=True),
                model.register_forward_hook(Hook(full_outputs), prepend=True),
            ]
        engine.synchronize()
        logger.info(
            "Wrapped %s on rank %d of %d: %d chunks, %s on the device and %s on the host",
            type(model).__name__,
            self.world.rank,
            self.world.size,
            len(engine.flat_params),
            format_bytes(engine.memory.held_bytes["device"]),
            format_bytes(engine.memory.held_bytes["host"]),
        )

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.grouping.turns.before_model()
        self.edits.check_now_and_then()
        if self.lasting.is_called_directly and not self.engine.is_in_pass:
            self.engine.sync_buffers()
        if not self.engine.is_in_pass:
            self._blocks.lender.refresh()
        self.engine.enter_forward()
        if torch.is_grad_enabled() and self.lasting.searcher is None:
            self.lasting.largest_call.see((args, kwargs))
        self.diagnosis.see_input((args, kwargs))
        return self._caster.enter(self.to_device((args, kwargs)))

    def _after_forward(self, *_: Any) -> None:
        self._caster.leave()
        self._blocks.release()
        self.engine.leave_forward()

    @contextmanager
    def without_input_casts(self) -> Iterator[None]:
        self._caster.remove()
        try:
            yield
        finally:
            self._caster = InputCaster(self.model, InputCasts.of(self.plan))

    def to_device(self, value: Any) -> Any:
        device = self.engine.device

        def move(tensor: torch.Tensor) -> torch.Tensor:
            # CUDA has read pageable memory by the time the call returns. Pinned memory it may read later, after the
            # caller has reused it, so that copy blocks.
            safe = device.type == "cuda" and tensor.is_cpu and not tensor.is_pinned()
            return tensor.to(device, non_blocking=safe)

        return map_tensors(value, move)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        scale = self.loss_scale.value
        scaled = loss.float() * scale if self.loss_scale.enabled else loss
        with self.engine.scaled_by(scale), self.diagnosis.explaining():
            with unscaling_others(scaled, self._parameter_ids, scale):
                scaled.backward(**kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return self.engine.syncing_gradients(False)

    def run_microbatches(self, wrapper: nn.Module, batch: Any, run_forward: RunForward) -> torch.Tensor:
        """Cut the batch as the plan says, add the gradient of the mean loss, and return that loss.

        It calls `backward` and `no_sync` on `wrapper`, the ElixirModule, since a subclass may override them.
        """
        with self.diagnosis.explaining():
            return self._runner.run(wrapper, batch, run_forward, self.loss_scale.value)

    def memory_stats(self) -> dict[str, Any]:
        engine = self.engine
        if engine.is_unwrapped:
            return dict(self._last_stats)
        if engine.closed:
            raise ElixirError("this ElixirModule is closed. Call memory_stats() before close()")
        peak, held, disk = engine.memory.held_bytes["device"], engine.memory.held_bytes, engine.memory.disk
        if engine.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(engine.device) - self.diagnosis.baseline_bytes
        return {
            "device_bytes": peak,
            "predicted_device_bytes": engine.plan.predicted.device_bytes,
            "host_bytes": held["host"] * self.plan.ranks_per_host,
            "predicted_host_bytes": self.plan.predicted.host_bytes,
            "step_seconds": self.diagnosis.timer.step_seconds,
            "predicted_step_seconds": self.plan.predicted.step_seconds,
            "disk_bytes": disk.size_bytes * self.plan.ranks_per_host if disk else 0,
            "disk_read_bytes": disk.read_bytes if disk else 0,
            "disk_written_bytes": disk.written_bytes if disk else 0,
            "held_device_bytes": held["device"],
            "pinned_bytes": engine.memory.pinned_bytes,
            "uploaded_weight_bytes": engine.weights.uploaded_bytes,
            "offloaded_gradient_bytes": engine.gradients.downloaded_bytes,
            "offloaded_activation_bytes": self._blocks.moved_bytes,
            "evictions": engine.weights.pool.evictions,
            "loans": self._blocks.lender.count,
            "pool_overflows": engine.weights.pool.overflows,
            **{key: engine.counts[key] for key in _COUNTS},
            "groups": self.grouping.count,
            "early_updates": engine.early_updates.count,
        }

    def unwrap(self, is_joint: bool) -> None:
        """`is_joint` says whether all ranks make this call. See Note [Unwrapping alone]."""
        self.unwrapper.check_between_passes()
        with (
            torch.inference_mode(False),
            self.engine.quiesced("in unwrap()", "world" if is_joint else "rank", strict=False),
        ):
            self.unwrapper.check_room(is_joint)
            self.edits.check()
            self._last_stats = self.memory_stats()
            self.unwrapper.return_weights(is_joint)
            self._unhook()
            _remove_all(self.lasting.hooks)
        if is_joint:
            self.close()
        self.lasting.on_moved()
        logger.info("Unwrapped %s on rank %d", type(self.model).__name__, self.world.rank)

    def vacate(self) -> None:
        """Close, and leave the model on the meta device to be wrapped again. Every rank calls this."""
        if not self.engine.closed:
            with self.engine.quiesced("in replan()", "world", strict=False):
                self.unwrapper.return_weights(is_joint=True, without=self.param_map.by_name.values())
            self._shut_down()

    def _unhook(self) -> None:
        if self.hooks:
            self._runner.close()
            self.grouping.turns.close()
            self._blocks.close()
            self._caster.remove()
        _remove_all(self.hooks)

    def _shut_down(self) -> None:
        self._unhook()
        self.engine.close()
        self.param_map.ranks.close()

    def close(self) -> None:
        _remove_all(self.lasting.hooks)
        if not self.engine.closed:
            self._shut_down()


def _remove_all(hooks: list[Removable]) -> None:
    while hooks:
        hooks.pop().remove()
