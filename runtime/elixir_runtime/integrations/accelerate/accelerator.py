"""`ElixirAccelerator`: Accelerate's `Accelerator`, with the models and the optimizers placed by a plan."""

import contextlib
import inspect
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim import Optimizer

from elixir_planner.errors import ElixirError
from elixir_runtime.api.checkpoint import load_checkpoint, save_checkpoint
from elixir_runtime.api.module import ElixirModule
from elixir_runtime.api.optimizer import ElixirOptimizer
from elixir_runtime.integrations.handle import Handle
from elixir_runtime.integrations.planning import PlanLike, Planning, Weights
from elixir_runtime.integrations.stock_scaler import read_scaler
from elixir_runtime.utils.env import DEFAULT_TIMEOUT_SECONDS, gpu_device

from .first_step import load_calls, save_calls
from .job import Job, Loop, PreparedOptimizer

STATE_FOLDER = "elixir"
_CALLS_NAME = "first_calls.safetensors"
_STOCK_OPTIMIZER_NAME = "optimizer.bin"  # A sharded save removes it, so a folder that has it was last saved plain.


class _NeverJoined(Joinable):
    """Stands in for DDP where torch's `Join` is turned off, and still wants something to join."""

    def __init__(self) -> None:
        super().__init__()

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return JoinHook()

    @property
    def join_device(self) -> torch.device:
        return gpu_device()

    @property
    def join_process_group(self) -> Any:
        return None


class ElixirAccelerator(Accelerator):
    """Takes the Accelerator's arguments. It plans and wraps the prepared models when the loop first calls them.

    Args:
        plan: A `Plan` or the path of one. Default: search for one.
        weights: A safetensors folder or a hub name that fills the trained model, if that is on the meta device.
        sample: The batch to plan for. Default: the model's first arguments, grown to the loader's longest batch.
        **kwargs: Besides the Accelerator's own, options of `search`, such as `device_memory` and `step_fn`.
    """

    _models: list[nn.Module]
    _optimizers: list[Any]

    def __init__(
        self, *args: Any, plan: PlanLike = None, weights: Weights = None, sample: Any = None, **kwargs: Any
    ) -> None:
        known = inspect.signature(Accelerator).parameters
        options = {key: kwargs.pop(key) for key in list(kwargs) if key not in known}
        if "frozen" in options:
            raise ElixirError("ElixirAccelerator has no option frozen=. Pass the frozen models to prepare()")
        self._planning = Planning("ElixirAccelerator", plan, weights, sample, options)
        super().__init__(*args, **kwargs)
        self._check()
        self.scaler = None  # ElixirModule.backward scales the loss.
        self._is_saving = False
        self._job = self._new_job()

    def _check(self) -> None:
        sharded = "the plan shards the model itself. Drop it from the arguments and from Accelerate's config"
        kind = self.distributed_type.value
        refusals = {
            kind.lower(): (kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM"), sharded),
            "parallelism_config": (self.parallelism_config, sharded),
            "fp8": (self.mixed_precision == "fp8", "use bf16"),
            "dynamo_backend": (self.state.dynamo_plugin.backend.value != "NO", "pass compile=True instead"),
            "a DDP communication hook": (
                self.ddp_handler and self.ddp_handler.comm_hook.value != "no",
                "the plan reduces the gradients itself",
            ),
            "save_on_each_node": (
                self.project_configuration.save_on_each_node,
                "all ranks write one checkpoint, in a folder that they share",
            ),
            "tensor=, pipeline= or microbatches=": (
                self._planning.has_mesh,
                "each rank runs its own batch. Use ElixirTrainer, or a loop around an ElixirModule",
            ),
            f"the device {self.device.type}": (
                self.device.type != gpu_device().type,
                'it runs on CUDA, or on the CPU if there is no GPU or CUDA_VISIBLE_DEVICES="" hides it',
            ),
        }
        for name, (is_set, reason) in refusals.items():
            if is_set:
                raise ElixirError(f"ElixirAccelerator cannot be used with {name}: {reason}")

    def _new_job(self) -> Job:
        self._loaders: list[Any] = []
        return Job(self._planning, self._loop)

    def _loop(self) -> Loop:
        precision = None if self.mixed_precision == "no" else str(self.mixed_precision)
        timeout = self.init_handler.timeout.total_seconds() if self.init_handler else DEFAULT_TIMEOUT_SECONDS
        return Loop(self.num_processes, precision, self.gradient_accumulation_steps, timeout, self._loaders)

    @property
    def elixir(self) -> ElixirModule:
        """The wrapper around the trained model, with `plan` and `memory_stats()`.

        Before the first step, all ranks must ask for it together, and it is planned from `sample` or the loader.
        """
        return self._job.wrap()

    def elixir_of(self, frozen: nn.Module) -> ElixirModule:
        """The wrapper around a frozen model that was prepared."""
        self._job.wrap()
        return self._planning.frozen_wrapper(frozen)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        self._loaders.append(data_loader)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Returns the model itself, which stays where it is until the loop first calls it."""
        if isinstance(model, ElixirModule):
            raise ElixirError("ElixirAccelerator wraps the model itself. Pass the plain model, and the plan as plan=")
        if next(model.parameters(), None) is None:
            return super().prepare_model(model, device_placement, evaluation_mode)
        if evaluation_mode and model not in self._job.models:
            model.requires_grad_(False)
        self._job.add_model(model)
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        for model in self._job.models:  # Another Accelerator must not take it for one that is ready to run.
            vars(model).pop("_is_accelerate_prepared", None)
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        if isinstance(optimizer, ElixirOptimizer):
            raise ElixirError("ElixirAccelerator wraps the optimizer itself. Pass the plain one")
        if not isinstance(optimizer, PreparedOptimizer):
            self._optimizers.append(optimizer := self._job.add_optimizer(optimizer))
        return optimizer

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        if not (handle := Handle(self.elixir)).has_optimizer and handle.is_cast:
            raise ElixirError(
                "no optimizer of this model has been prepared. A plain one would update the 16-bit weights and not "
                "their fp32 master weights, and so lose small updates. Pass the optimizer to accelerator.prepare()"
            )
        self.elixir.backward(loss / self.gradient_accumulation_steps, **kwargs)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        elixir = self._job.wrapper_of(model)
        with contextlib.nullcontext() if elixir is None else elixir.no_sync():
            yield

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        """As in Accelerate, it has an effect only on several GPUs."""
        if self.multi_device and not (self.even_batches if even_batches is None else even_batches):
            raise ElixirError(
                "ElixirAccelerator cannot join uneven inputs: a rank that has run out of batches still holds shards "
                "that the others need. Use even_batches=True, and gather_for_metrics() to drop the repeated samples"
            )
        return super().join_uneven_inputs([_NeverJoined()], even_batches)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Gradients are always shown without the loss scale."""

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor] | torch.Tensor, max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if norm_type == 2 and (optimizer := self._job.optimizer_with(listed)) is not None:
            return optimizer.clip_grad_norm_(max_norm)
        return nn.utils.clip_grad_norm_(listed, max_norm, norm_type)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        elixir = self._job.wrapper_of(model)
        is_for_hooks = self._is_saving and not unwrap  # `save_state` itself asks so, and needs no copy of the model.
        return super().get_state_dict(model, unwrap) if elixir is None or is_for_hooks else elixir.state_dict()

    def free_memory(self, *objects: Any) -> Any:
        """Every rank calls this. The models are plain afterwards, on the CPU."""
        self._job.release()
        self._job = self._new_job()
        return super().free_memory(*objects)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Every rank calls this. The models and the optimizers go into sharded checkpoints."""
        self._fill_weights()
        if self._job.trained is None or self._job.wrapper_of(self._job.trained) is None:
            location = super().save_state(*args, **kwargs)
            if self.is_main_process and (older := Path(location, STATE_FOLDER)).is_dir():
                shutil.rmtree(older)
            return location

        def save(models: list[nn.Module], weights: list[Any], output_dir: str) -> None:
            weights.clear()
            self._optimizers.clear()
            folder = Path(output_dir, STATE_FOLDER)
            for path, elixir, optimizer, extra in self._checkpoints(folder):
                save_checkpoint(path, elixir, optimizer, extra=extra)
            if self.is_main_process:
                save_calls(folder / _CALLS_NAME, [self._job.calls.get(model, []) for model in self._job.models])
                Path(output_dir, _STOCK_OPTIMIZER_NAME).unlink(missing_ok=True)

        self._is_saving = True
        try:
            with self._lists_lent(), self.register_save_state_pre_hook(save):
                return super().save_state(*args, **kwargs)
        finally:
            self._is_saving = False

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Every rank calls this. The stock Accelerator's checkpoints load too."""

        def load(models: list[nn.Module], input_dir: str | os.PathLike[str]) -> None:
            job, folder = self._job, Path(input_dir, STATE_FOLDER)
            if not folder.is_dir() or Path(input_dir, _STOCK_OPTIMIZER_NAME).exists():
                self._fill_weights()
                models[:] = map(self._receiver_for, models)
                job.load_scale(read_scaler(input_dir) if self.mixed_precision == "fp16" else {})
                return
            models.clear()
            self._optimizers.clear()
            if job.elixir is None and not self._planning.has_step:
                job.calls.update(zip(job.models, load_calls(folder / _CALLS_NAME), strict=False))
            job.wrap()
            for path, elixir, optimizer, extra in self._checkpoints(folder):
                load_checkpoint(path, elixir, optimizer, extra=extra)

        kwargs.setdefault("map_location", "cpu")  # On several GPUs, a stock checkpoint would go to the device whole.
        with self._lists_lent(), self.register_load_state_pre_hook(load):
            super().load_state(*args, **kwargs)

    def _receiver_for(self, model: nn.Module) -> Any:
        """What Accelerate loads a plain file into. It would take the weights of one chunk for tied ones."""
        elixir = self._job.wrapper_of(model)
        return model if elixir is None else SimpleNamespace(state_dict=dict, load_state_dict=elixir.load_state_dict)

    def _fill_weights(self) -> None:
        """A model that was built empty gets its values when it is wrapped."""
        if self._planning.weights is not None or any(p.is_meta for m in self._job.models for p in m.parameters()):
            self._job.wrap()

    @contextlib.contextmanager
    def _lists_lent(self) -> Iterator[None]:
        """Hooks take what they have dealt with out of Accelerate's lists. Inside, those are copies."""
        models, optimizers = self._models, self._optimizers
        self._models, self._optimizers = list(models), list(optimizers)
        self._unplanned = [model for model in models if model not in self._job.models]
        try:
            yield
        finally:
            self._models, self._optimizers = models, optimizers

    def _checkpoints(self, folder: Path) -> Iterator[tuple[Path, ElixirModule, ElixirOptimizer | None, dict[str, Any]]]:
        """One for each optimizer of the trained model, and one for each frozen model, which a loop may edit."""
        job, optimizers = self._job, [each.optimizer for each in self._job.optimizers]
        others = [*self._unplanned, *(each for each in optimizers if not isinstance(each, ElixirOptimizer))]
        extra = {f"other_{number}": other for number, other in enumerate(others)}
        for number, optimizer in enumerate(
            [each for each in optimizers if isinstance(each, ElixirOptimizer)] or [None]
        ):
            yield folder / f"trained_{number}", self.elixir, optimizer, extra
        for number, model in enumerate(model for model in job.models if model is not job.trained):
            yield folder / f"frozen_{number}", self.elixir_of(model), None, {}
