"""elixir as a user would run it: a searched plan, with nothing tuned by hand."""

from __future__ import annotations

import importlib
import json
import time
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from workloads import LEARNING_RATE, MAX_NORM, WEIGHT_DECAY, Batch, Llama, Trainer, Workload, accumulate


def elixir(workload: Workload, hardware: str | None, clips: bool = True, **options: Any) -> Trainer:
    """`options` go to the search. With `train_step=True` among them, that method takes the loop's place."""
    from elixir_planner import search
    from elixir_runtime import ElixirModule, ElixirOptimizer

    host = torch.device("cpu")
    if isinstance(workload.model, Llama):
        module = workload.model.build(torch.device("meta"), torch.bfloat16)
    else:
        module = workload.model.build(host, torch.float32)
    if workload.qlora_rank:
        module = _with_qlora(module, workload.qlora_rank)
    if workload.disk_bytes:
        options["disk_memory"] = workload.disk_bytes

    started = time.perf_counter()
    plan = search(
        module,
        workload.model.largest_batch(host),
        1,
        precision="bf16",
        device_memory=workload.cap_bytes,
        host_memory=workload.host_bytes,
        optimizer="adamw-8bit" if workload.adamw_8bit else "adamw",
        accumulation=workload.accumulation,
        hardware=_known_part(hardware),
        **options,
    )
    search_seconds = time.perf_counter() - started
    print(plan, flush=True)  # The log then has the plan even if training fails.

    model = ElixirModule(module, plan)
    kind = importlib.import_module("bitsandbytes.optim").AdamW8bit if workload.adamw_8bit else torch.optim.AdamW
    adamw = kind(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    optimizer = ElixirOptimizer(model, adamw, max_norm=MAX_NORM if clips else None)

    def step(batches: Sequence[Batch]) -> torch.Tensor:
        if options.get("train_step"):
            return model.train_step(batches, optimizer)[-1]
        loss = accumulate(model, batches)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    details = {
        "predicted_step_seconds": plan.predicted.step_seconds if clips else plan.predicted.unclipped_seconds,
        "predicted_device_bytes": plan.predicted.device_bytes,
        "predicted_host_bytes": plan.predicted.host_bytes,
        "bound_seconds": plan.predicted.bound_seconds,
        "search_seconds": search_seconds,
        "hardware": hardware,
        "plan": str(plan),
    }
    if workload.disk_bytes:  # The state is read and written once in a step.
        details["disk_bytes"] = plan.predicted.disk_bytes
        details["disk_duplex_bandwidth"] = plan.hardware.disk_duplex_bandwidth
    return Trainer(step, model.synchronize, details, model.memory_stats)


def _known_part(hardware: str | None) -> Any:
    """The release gets the same profile, without the keys that were added after it."""
    from elixir_planner import Hardware

    if hardware is None or not Path(hardware).is_file():
        return hardware
    saved = json.loads(Path(hardware).read_text())
    return Hardware(**{each.name: saved[each.name] for each in fields(Hardware) if each.name in saved})


def _with_qlora(module: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    from elixir_planner import quantize

    return get_peft_model(quantize(module, "nf4"), LoraConfig(r=rank, target_modules="all-linear")).train()


def elixir_with_liger(workload: Workload, hardware: str | None) -> Trainer:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return elixir(workload, hardware)
