"""The systems that elixir is compared with, each on one GPU and without a launcher."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from workloads import (
    GIB,
    LEARNING_RATE,
    MAX_NORM,
    WEIGHT_DECAY,
    Batch,
    Trainer,
    Workload,
    accumulate,
    loss_of,
)


class Split(NamedTuple):
    """Twin-Flow's settings: the share of sub-groups updated by the CPU, and their size."""

    ratio: float
    sub_group_numel: int = 200_000_000


# Of n sub-groups Twin-Flow keeps the first int((1 - ratio) * n) on the GPU, at 16 bytes a parameter (master,
# fp32 gradient, two moments), so its peak moves in steps of one sub-group. Each list starts with the fullest
# split that fitted the cap on an H100. The others are tried if it runs out of memory.
TWIN_FLOW_SPLITS = {
    "capped": (
        # A fourth sub-group of 2e8 would need 24.1 GiB, and 5 of 22 smaller ones ran out of memory.
        Split(0.8),  # 3 of 16: 21.1 GiB, and 23.9 reserved
    ),
    "large": (
        Split(0.45),  # 18 of 33: 73.1 GiB, and 75.8 reserved
        Split(0.48),  # 17 of 33, 70 GiB
        Split(0.5),  # 16 of 33, 67 GiB
    ),
}
DEFAULT_SPLIT = Split(0.8)


def compute(workload: Workload, device: torch.device, *, recompute: bool) -> Trainer:
    """Forward and backward alone: what a step would cost if memory and the update were free."""
    model = workload.model.build(device, torch.bfloat16)
    if recompute:
        _recompute_blocks(model)

    def step(batches: Sequence[Batch]) -> torch.Tensor:
        loss = accumulate(model, batches)
        model.zero_grad()
        return loss

    return Trainer(step)


def plain(workload: Workload, device: torch.device, *, compiled: bool = False) -> Trainer:
    """`compiled` is for a Llama, whose blocks and loss are then compiled one by one."""
    model = workload.model.build(device, torch.float32)
    if compiled:
        for block in model.model.layers:
            block.compile()
        model.loss_function = torch.compile(model.loss_function)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step(batches: Sequence[Batch]) -> torch.Tensor:
        loss = accumulate(model, batches, autocast=device.type)
        nn.utils.clip_grad_norm_(parameters, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Trainer(step)


def torchao_offload(workload: Workload, device: torch.device) -> Trainer:
    """fp32 weights on the GPU under autocast, Liger's kernels, every block recomputed, and AdamW on the CPU."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from torchao.optim import CPUOffloadOptimizer

    if workload.accumulation > 1:
        raise ValueError("torchao cannot accumulate gradients that it offloads")
    apply_liger_kernel_to_llama()
    model = workload.model.build(device, torch.float32)
    _recompute_blocks(model)
    # It cannot clip. So each norm is taken before its own hook frees the gradient, and fused AdamW does the scaling.
    norms: list[torch.Tensor] = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda weight: norms.append(weight.grad.norm()))
    settings = {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY, "fused": True}
    optimizer = CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, offload_gradients=True, **settings)

    def step(batches: Sequence[Batch]) -> torch.Tensor:
        loss = accumulate(model, batches, autocast=device.type)
        divisor = (torch.stack(norms).norm() / MAX_NORM).clamp(min=1.0)
        norms.clear()
        divisor_on_host = divisor.cpu()
        for each in optimizer.optim_dict.values():
            each.grad_scale = divisor_on_host
        if optimizer.d_opt is not None:
            optimizer.d_opt.grad_scale = divisor
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Trainer(step)


def fsdp2_offload(workload: Workload, device: torch.device, scratch: Path) -> Trainer:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    _join_group_of_one(device, scratch)
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (1,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda"),
    }
    # The fp32 model exceeds the cap, so each part is drawn on the GPU just before FSDP moves it to the host.
    model = workload.model.build(torch.device("meta"), torch.float32)
    _recompute_blocks(model)
    decoder = model.model
    for block in decoder.layers:
        _draw_weights(block, device)
        fully_shard(block, **settings)
    for part in (decoder.embed_tokens, decoder.norm, model.lm_head):
        _draw_weights(part, device)
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config).to(device)
    fully_shard(model, **settings)

    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step(batches: Sequence[Batch]) -> torch.Tensor:
        loss = accumulate(model, batches)
        _clip_host_shards(parameters)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Trainer(step)


def zero2_offload(workload: Workload, device: torch.device, scratch: Path) -> Trainer:
    return _deepspeed(workload, device, scratch, {"stage": 2})


def reflow(workload: Workload, device: torch.device, scratch: Path) -> Trainer:
    zero: dict[str, Any] = {"stage": 3, "reflow": {}}
    if workload.cap_bytes <= 8 * GIB:
        # The bf16 weights would leave no room for activations.
        zero |= {
            "offload_param": {"device": "cpu", "pin_memory": True},
            "stage3_max_live_parameters": 300_000_000,
            "stage3_max_reuse_distance": 100_000_000,
            "reduce_bucket_size": 50_000_000,
            "sub_group_size": 200_000_000,
        }
    # Reflow keeps no optimizer state on the GPU, so a whole card has room for every activation.
    return _deepspeed(workload, device, scratch, zero, recompute=workload.cap_bytes < 76 * GIB)


def twin_flow(workload: Workload, device: torch.device, scratch: Path, split: Split) -> Trainer:
    zero = {
        "stage": 3,
        "sub_group_size": split.sub_group_numel,
        "offload_optimizer": {"device": "cpu", "pin_memory": True, "ratio": split.ratio},
    }
    trainer = _deepspeed(workload, device, scratch, zero)
    trainer.details.update(split._asdict())
    return trainer


def prebuild() -> None:
    """Compile DeepSpeed's operators into torch's extension cache, so that no start-up time includes it."""
    from deepspeed.ops.op_builder.cpu.cpu_adam import CPUAdamBuilder
    from deepspeed.ops.op_builder.cpu.reflow_cpu_adam import ReflowCPUAdamBuilder

    # These two are all: Twin-Flow updates its share on the GPU with torch's own AdamW.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda builder: builder().load(), (CPUAdamBuilder, ReflowCPUAdamBuilder)))


def _deepspeed(
    workload: Workload, device: torch.device, scratch: Path, zero: dict[str, Any], *, recompute: bool = True
) -> Trainer:
    import deepspeed

    _join_group_of_one(device, scratch)
    # The bf16 weights alone fit under every cap, so zero.Init is not needed.
    model = workload.model.build(device, torch.bfloat16)
    if recompute:
        _recompute_blocks(model)
    config = {
        "train_micro_batch_size_per_gpu": workload.model.batch_size,
        "gradient_accumulation_steps": workload.accumulation,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": True},
        # Named here so that DeepSpeed picks the CPU Adam class that each mode requires.
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY}},
        # This timer would synchronise the device twice a step.
        "timers": {"throughput": {"enabled": False}},
        "zero_optimization": {
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
            "overlap_comm": True,
            "reduce_bucket_size": 200_000_000,
            **zero,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)

    def step(batches: Sequence[Batch]) -> torch.Tensor:
        for batch in batches:
            loss = loss_of(engine, batch)
            engine.backward(loss)
            engine.step()  # Updates only after the last micro-batch.
        return loss.detach()

    def drain() -> None:
        # Reflow commits masters and moments on CPU threads during the next step, and has no public wait.
        if "reflow" in zero:
            engine.optimizer._wait_for_pending_state_updates()

    return Trainer(step, drain, {"zero_optimization": config["zero_optimization"], "recompute": recompute})


def _join_group_of_one(device: torch.device, scratch: Path) -> None:
    """With a group in place DeepSpeed looks for neither a launcher nor MPI, but it still reads LOCAL_RANK."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=(scratch / "store").as_uri(), rank=0, world_size=1)


def _recompute_blocks(model: Any) -> None:
    # The non-reentrant form is the faster: it stops before the block's last matrix product.
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})


@torch.no_grad()
def _draw_weights(module: nn.Module, device: torch.device) -> None:
    """Fill part of a meta Llama as Transformers would: normal matrices, and norm scales of one."""
    for parameter in module.to_empty(device=device).parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=0.02)
        else:
            parameter.fill_(1.0)


@torch.no_grad()
def _clip_host_shards(parameters: Sequence[Any]) -> None:
    """`clip_grad_norm_` for one rank's shards, by dot products, which BLAS spreads over all cores."""
    gradients = [parameter.grad.to_local().view(-1) for parameter in parameters]
    norm = sum(torch.dot(gradient, gradient).item() for gradient in gradients) ** 0.5
    if norm > MAX_NORM:
        for gradient in gradients:
            gradient.mul_(MAX_NORM / norm)
