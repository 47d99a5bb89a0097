"""`ElixirStrategy`: Lightning's DDP strategy, with the model and the optimizer placed by a plan."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.plugins.precision import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.strategy import _ForwardRedirection
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader
from torchmetrics import Metric

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.step import PRECISIONS
from elixir_runtime.api.module import ElixirModule
from elixir_runtime.api.optimizer import ElixirOptimizer
from elixir_runtime.utils.env import gpu_device
from elixir_runtime.utils.rng import generators_kept

from .endings import take_back
from .handle import Handle
from .planning import PlanLike, Planning, Weights
from .samples import longest_batch
from .step import Step
from .stock_scaler import from_scaler

_PRECISIONS = {"32-true": None, "bf16-mixed": "bf16", "bf16-true": "bf16", "16-mixed": "fp16", "16-true": "fp16"}
_STAGES = {
    TrainerFn.FITTING: ("fit_loop", "training_step"),
    TrainerFn.VALIDATING: ("validate_loop", "validation_step"),
    TrainerFn.TESTING: ("test_loop", "test_step"),
    TrainerFn.PREDICTING: ("predict_loop", "predict_step"),
}


class ElixirPrecision(Precision):
    """Leaves casting, loss scaling and clipping by norm to the plan's runtime."""

    elixir: ElixirModule

    def __init__(self, precision: str) -> None:
        self.precision = precision

    def backward(self, tensor: torch.Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if is_overridden("backward", model):
            model.backward(tensor, *args, **kwargs)
        else:
            self.elixir.backward(tensor, **kwargs)

    def optimizer_step(self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any) -> Any:
        optimizer.max_norm = None  # The model's clipping hook runs inside the closure, and decides anew in each step.
        return super().optimizer_step(optimizer, model, closure, **kwargs)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        getattr(optimizer, "_optimizer", optimizer).max_norm = clip_val

    def state_dict(self) -> dict[str, Any]:
        return Handle(self.elixir).loss_scale.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        Handle(self.elixir).loss_scale.load_state_dict(state_dict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Lightning keeps a plugin's state under the name of its class, so it would pass over the stock plugin's."""
        if (name := MixedPrecision.__qualname__) in checkpoint and Handle(self.elixir).loss_scale.enabled:
            self.load_state_dict(from_scaler(checkpoint[name], f"the checkpoint's {name!r}"))


class ElixirStrategy(DDPStrategy):
    """Plans and wraps the model when the Trainer first runs it. It stays wrapped until a call needs it plain.

    Args:
        plan: A `Plan` or the path of one. Default: search for one.
        weights: A safetensors folder or a hub name that fills a model on the meta device.
        sample: The batch to plan for. Default: the longest that the training data can give.
        **options: Options of `search`, such as `device_memory`, and `timeout` in seconds or as a `timedelta`.

    Attributes:
        elixir: The wrapper around the LightningModule, with `plan` and `memory_stats()`.
    """

    strategy_name = "elixir"
    optimizers: list[Any]

    def __init__(self, plan: PlanLike = None, *, weights: Weights = None, sample: Any = None, **options: Any) -> None:
        timeout = options.get("timeout")  # Lightning's own group must wait as long.
        timeout = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
        super().__init__(**{"timeout": timeout} if timeout else {})
        self._planning = Planning("ElixirStrategy", plan, weights, sample, options)
        if self._planning.cuts_batches:
            raise ElixirError(
                "ElixirStrategy cannot be used with pipeline= or microbatches=: Lightning runs backward itself, and "
                "needs every rank to log. Use tensor= and accumulate_grad_batches, or a loop with forward_backward()"
            )
        self._forward_redirection = _ForwardRedirection()
        self._waiting: tuple[Mapping[str, Any], bool] | None = None  # Weights that were restored before the wrapping.
        self._is_fitting = False
        self.elixir: ElixirModule | None = None

    @property
    def precision_plugin(self) -> Any:
        return self._precision_plugin

    @precision_plugin.setter
    def precision_plugin(self, plugin: Any) -> None:
        """The Trainer turns its `precision` argument into a plugin, and hands that over here."""
        if plugin is not None and type(plugin) not in (Precision, HalfPrecision, MixedPrecision):
            raise ElixirError(
                f"ElixirStrategy cannot be used with {type(plugin).__name__}. Set precision to one of {[*_PRECISIONS]}"
            )
        self._precision_plugin = plugin and ElixirPrecision(plugin.precision)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Tensor ranks load the same data."""
        if self.elixir is None:
            return super().distributed_sampler_kwargs  # type: ignore[no-any-return]
        return {"num_replicas": self.elixir.data_world_size, "rank": self.elixir.data_rank}

    def setup(self, trainer: Trainer) -> None:
        model, fitting = self.lightning_module, trainer.state.fn == TrainerFn.FITTING
        self._check(model, fitting)
        self.accelerator.setup(trainer)
        if self.elixir is not None and not Handle(self.elixir).is_current(model):
            Handle(self.elixir).release()
            self.elixir = None
        if self.elixir is None:
            take_back(model)
        if fitting:
            self.setup_optimizers(trainer)
            if isinstance(self.optimizers[0], _MockOptimizer):
                raise ElixirError("ElixirStrategy needs an optimizer, but configure_optimizers returned None")
        if self.elixir is None:
            restored = self._restored_weights(model)
            self.elixir = self._wrap(trainer, model, fitting)
            if restored:
                self.elixir.load_state_dict(*restored)
        _move_properties(model, self.root_device, None)  # Lightning moves logged metrics to the CPU after each run.
        self.model = self.precision_plugin.elixir = self.elixir
        if fitting:
            # With a norm from the start, each gradient is measured on the device as it arrives.
            max_norm = trainer.gradient_clip_val if trainer.gradient_clip_algorithm != "value" else None
            self.optimizers = [ElixirOptimizer(self.elixir, self.optimizers[0], max_norm=max_norm or None)]
        self._is_fitting = fitting

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Callbacks such as `BackboneFinetuning` thaw weights in mid-run, and those need a new plan."""
        module = self.lightning_module
        # Within an accumulation, the gradients are still needed. The next pass then says what is wrong.
        if self.elixir is not None and Handle(self.elixir).has_thawed:
            if batch_idx % module.trainer.accumulate_grad_batches == 0:
                module.zero_grad()
                self.elixir.replan()
                _move_properties(module, self.root_device, None)

    def _holds(self, model: LightningModule) -> bool:
        return self.elixir is not None and self.elixir.module is model and not Handle(self.elixir).is_unwrapped

    def _restored_weights(self, model: LightningModule) -> tuple[dict[str, Any], bool] | None:
        """The checkpoint has masters that the plain model could not hold. What a hook has loaded since then stays."""
        if self._waiting is None:
            return None
        (saved, strict), self._waiting = self._waiting, None
        if any(parameter.is_meta for parameter in model.parameters()):
            return dict(saved), strict
        state = {}
        for key, own in model.state_dict().items():
            if key in saved and torch.is_tensor(own):
                state[key] = saved[key] if torch.equal(own, saved[key].to(own)) else own.to("cpu", copy=True)
        return state, False

    def _check(self, model: LightningModule, fitting: bool) -> None:
        fp16 = _PRECISIONS[self.precision_plugin.precision] == "fp16"
        refusals = {
            "sync_batchnorm": (self._layer_sync, "its collectives cannot be traced"),
            "manual optimization": (not model.automatic_optimization, "write a loop around an ElixirModule instead"),
            "dataloader_iter": (
                is_param_in_hook_signature(model.training_step, "dataloader_iter", explicit=True),
                "let training_step take a batch",
            ),
            "fp16 and the model's own backward": (fp16 and is_overridden("backward", model), "use bf16"),
        }
        for name, (is_set, reason) in refusals.items():
            if is_set and fitting:
                raise ElixirError(f"ElixirStrategy cannot be used with {name}: {reason}")
        if self.root_device != gpu_device():
            raise ElixirError(
                f"Lightning chose {self.root_device}, but this rank's device is {gpu_device()}. "
                "Give devices= a number, and choose or hide GPUs with CUDA_VISIBLE_DEVICES"
            )

    def _wrap(self, trainer: Trainer, model: LightningModule, fitting: bool) -> ElixirModule:
        loop, method = _STAGES[trainer.state.fn]
        methods = ["training_step", method] if is_overridden("training_step", model) else [method]
        if method == "predict_step":  # Its batches seldom have labels.
            methods = [method]
        precision = _PRECISIONS[self.precision_plugin.precision]
        _update_properties(model, device=None, dtype=PRECISIONS.get(precision or ""))
        # Lightning's launcher does not say how many ranks share this host's memory and cores.
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(self.num_processes))
        step = Step(
            partial(self._longest_batch, getattr(trainer, loop)._data_source, fitting),
            [partial(_traced_step, name) for name in dict.fromkeys(methods)],
            settings={
                "optimizer": self.optimizers[0] if fitting else "adamw",
                "accumulation": trainer.accumulate_grad_batches,
            },
        )
        wrapped = self._planning.wrap(
            model, self.world_size, precision, step, lambda: self._is_fitting and not trainer.fit_loop.done
        )
        Handle(wrapped).call_when_moved(partial(_follow_the_weights, model))
        return wrapped

    def _longest_batch(self, source: Any, fitting: bool) -> Any:
        with generators_kept():
            loaders = source.dataloader()
            loaders = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
            if fitting and all(isinstance(loader, DataLoader) for loader in loaders.flattened):
                batch = apply_to_collection(loaders.iterables, DataLoader, longest_batch)
            else:
                batch = longest_batch(loaders.flattened[0])
            batch = self.lightning_module._on_before_batch_transfer(batch)
            return self.batch_to_device(batch, torch.device("cpu"))

    def model_to_device(self) -> None:
        """The plan places the weights."""

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """For `Trainer.init_module`: the whole model may not fit the device."""
        with torch.device("meta" if empty_init else "cpu"):
            yield

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self.model.no_sync():
            yield

    def lightning_module_state_dict(self) -> Any:
        if self.elixir is not None and self._holds(self.lightning_module):
            return self.elixir.state_dict()
        return self.lightning_module.state_dict()

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """At once, since a callback such as the learning rate finder restores a checkpoint in mid-run."""
        model, state = self.lightning_module, checkpoint["state_dict"]
        if self.elixir is not None and self._holds(model):
            self.elixir.load_state_dict(state, strict)
            return
        take_back(model)
        if not any(parameter.is_meta for parameter in model.parameters()):
            model.load_state_dict(state, strict=strict)
        self._waiting = state, strict

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning would go on to move all of the state to the device."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """Unlike other strategies, this leaves the model where it is: it may fit neither the device nor the host."""
        self._is_fitting = False
        if self.elixir is not None and not Handle(self.elixir).is_closed:
            self.elixir.synchronize()
        self.cluster_environment.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()


def _move_properties(model: LightningModule, device: torch.device, dtype: torch.dtype | None) -> None:
    """What Lightning keeps beside the weights."""
    _update_properties(model, device=device, dtype=dtype)
    for metric in (module for module in model.modules() if isinstance(module, Metric)):
        metric.to(device)  # Its states are neither parameters nor buffers.


def _follow_the_weights(model: LightningModule) -> None:
    dtype = next((parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()), None)
    _move_properties(model, next(model.parameters()).device, dtype)


def _traced_step(method: str, model: LightningModule, batch: Any) -> Any:
    """The search puts the model's attributes back. A step that returns nothing is followed through what it logs."""
    logged: list[Any] = []
    vars(model)["log"] = lambda name, value, *_, **__: logged.append(value)
    vars(model)["log_dict"] = lambda dictionary, *_, **__: logged.append(dictionary)
    step = getattr(model.train(), method)
    arguments = (batch, 0) if is_param_in_hook_signature(step, "batch_idx", min_args=2) else (batch,)
    output = _ForwardRedirection()(model, model, method, *arguments)
    return logged if output is None else output
