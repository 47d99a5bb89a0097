"""What `check` compares a plan with: the same model under DDP, with fp32 masters and a plain optimizer."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.input_casts import InputCaster, InputCasts
from elixir_planner.modeling.microbatch import microbatches_of
from elixir_planner.modeling.optimizer_probe.combined import Combined
from elixir_planner.modeling.optimizer_probe.copies import is_bitsandbytes
from elixir_planner.modeling.step import call_model, cast_dtype, loss_of
from elixir_planner.plan import Plan
from elixir_planner.utils.dtypes import dtype_named
from elixir_planner.utils.pytree import map_tensors
from elixir_runtime.parallel.microbatch import accumulate
from elixir_runtime.utils.env import gpu_device


def copy_of(model: nn.Module) -> nn.Module:
    # Tensors computed from weights, as `weight_norm` keeps, refuse to be copied. Forward computes them anew.
    held = (value for module in model.modules() for value in vars(module).values())
    memo = {id(value): value.detach() for value in held if isinstance(value, torch.Tensor) and not value.is_leaf}
    try:
        result = copy.deepcopy(model, memo)
    except Exception as error:
        raise ElixirError(f"check works on copies, and copy.deepcopy(model) failed: {error}") from error
    result.zero_grad()
    return result


def optimizer_like(optimizer: Optimizer, replacements: dict[int, Any]) -> Optimizer:
    """A new optimizer with the same groups and settings, over the tensors that `replacements` gives for each id."""
    if isinstance(optimizer, Combined):
        return Combined([optimizer_like(member, replacements) for member in optimizer.members])
    portable = {"fused": None, "foreach": None, "capturable": False}

    def settings(group: dict[str, Any]) -> dict[str, Any]:
        return {key: portable.get(key, value) for key, value in group.items() if key != "param_names"}

    if any(id(parameter) not in replacements for group in optimizer.param_groups for parameter in group["params"]):
        raise ElixirError("the optimizer has tensors that are not the model's. Build it from model.parameters()")
    groups = [{**settings(g), "params": [replacements[id(p)] for p in g["params"]]} for g in optimizer.param_groups]
    accepted = inspect.signature(type(optimizer)).parameters
    arguments = settings(optimizer.defaults)
    if is_bitsandbytes(type(optimizer)):  # It keeps these outside its defaults. Some classes have bits of their own.
        arguments |= vars(vars(optimizer)["args"])
        if type(optimizer).__name__.endswith("bit"):
            del arguments["optim_bits"]
    return type(optimizer)(groups, **{k: v for k, v in arguments.items() if k in accepted})


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU, in fp32 if it had 16 bits."""
    is_half = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().to_dense().to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)


def largest(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense().abs().max() if tensor.numel() else torch.zeros(())


class _ScaledBackward(TorchFunctionMode):
    """Multiplies whatever a step calls `backward` on."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.backward or func is torch.autograd.backward:
            args = (map_tensors(args[0], lambda loss: loss * self._factor), *args[1:])
        return func(*args, **(kwargs or {}))


class _Anchored(nn.Module):
    """Gives DDP a pass that touches none of the model, in which to average what has accumulated."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model, self.anchor = model, nn.Parameter(torch.zeros(1, device=device))

    def forward(self, call: tuple[Any, Any] | None) -> Any:
        return self.anchor.sum() if call is None else self.model(*call[0], **call[1])


class Reference:
    """Stands where an `ElixirModule` would in a step function.

    The step runs under `no_sync`, and DDP averages afterwards. That gives DDP's result also for steps that DDP
    refuses when it averages during backward: reentrant checkpoints, weights used in the loss, several passes.

    A `factor` other than 1 scales every loss and is divided out again. It changes nothing but the rounding.
    """

    def __init__(self, model: nn.Module, plan: Plan, optimizer: Optimizer, factor: float = 1.0) -> None:
        device = gpu_device()
        self.module, self._factor = copy_of(model).to(device), factor
        self.weights = dict(self.module.named_parameters())
        self.masters: dict[str, torch.Tensor] = {}
        chunks = [chunk for local in plan.rank_plans for chunk in local.chunks]
        dtypes = {member.name: dtype_named(chunk.dtype) for chunk in chunks for member in chunk.members}
        self.stepped_whole = {member.name for chunk in chunks if chunk.storage.whole_step for member in chunk.members}
        for name, weight in self.weights.items():
            if plan.nproc > 1:
                dist.broadcast(weight.data, 0)
            cast = weight.data.to(dtypes[name])
            self.masters[name] = widened(weight if weight.requires_grad else cast)
            weight.data = cast
            if weight.requires_grad:
                weight.register_hook(lambda grad, name=name: self._parts.append((name, largest(grad))))
        for name, buffer in self.module.named_buffers():
            if any(name in local.cast_buffers for local in plan.rank_plans):
                buffer.data = buffer.data.to(cast_dtype(buffer, plan.precision))
        caster = InputCaster(self.module, InputCasts.of(plan))
        self.module.register_forward_pre_hook(
            lambda _, *call: caster.enter(map_tensors(call, lambda tensor: tensor.to(device))),
            prepend=True,
            with_kwargs=True,
        )
        self.module.register_forward_hook(lambda *_: caster.leave(), always_call=True)
        self.optimizer = optimizer_like(optimizer, {id(p): self.masters[n] for n, p in model.named_parameters()})
        self._ddp = None
        if plan.nproc > 1:
            self._ddp = DistributedDataParallel(_Anchored(self.module, device), find_unused_parameters=True)
        self.loss_scale = self._scale_used = 1.0
        self._parts: list[tuple[str, torch.Tensor]] = []
        self._syncing, self._microbatches = True, plan.microbatches

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._ddp is None:
            return self.module(*args, **kwargs)
        with self._ddp.no_sync():
            output = self._ddp((args, kwargs))
        self._ddp.require_forward_param_sync = self._syncing and torch.is_grad_enabled()  # Buffers, as without no_sync.
        return output

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        self._scale_used = self.loss_scale
        (loss if self.loss_scale == 1 else loss.float() * self.loss_scale).backward(**kwargs)

    def forward_backward(self, inp: Any) -> torch.Tensor:
        batches = microbatches_of(inp, self._microbatches)
        return accumulate(self, batches, lambda batch: loss_of(call_model(self, batch)))  # type: ignore[arg-type]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def stepping(self, loss_scale: float) -> Any:
        """The context in which to run one step."""
        self.module.zero_grad()
        self.loss_scale, self._scale_used, self._parts = loss_scale, 1.0, []
        return nullcontext() if self._factor == 1 else _ScaledBackward(self._factor)

    def gradients(self) -> dict[str, torch.Tensor]:
        """Average over the ranks. Call it once, when the step has run."""
        if self._ddp is not None:
            due, self._ddp.require_forward_param_sync = self._ddp.require_forward_param_sync, False
            self._ddp(None).backward()
            self._ddp.require_forward_param_sync = due
        scale = self._scale_used * self._factor
        return {name: widened(w.grad) / scale for name, w in self.weights.items() if w.grad is not None}

    def term_sizes(self) -> dict[str, float]:
        """For each gradient, the largest term in its sum over passes and ranks: rounding goes by that, not the sum."""
        sizes = dict.fromkeys(self.weights, 0.0)
        for name, size in self._parts:
            sizes[name] = max(sizes[name], float(size) / (self._scale_used * self._factor))
        values = torch.tensor(list(sizes.values()), dtype=torch.float64, device=gpu_device())
        if self._ddp is not None:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return dict(zip(sizes, values.tolist(), strict=True))

    def set_weight(self, name: str, master: torch.Tensor) -> None:
        self.masters[name].copy_(master)
        self.weights[name].data.copy_(master)

    def update(self, gradients: dict[str, torch.Tensor], factor: float) -> None:
        for name, master in self.masters.items():
            master.grad = widened(gradients[name]) * factor if name in gradients else None
        self.optimizer.step()
        for name, master in self.masters.items():
            if master.grad is not None:
                self.weights[name].data.copy_(master)
            master.grad = None
