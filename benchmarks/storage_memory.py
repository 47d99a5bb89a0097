"""Measures the host memory that loading, saving, resuming and exporting need beyond what the plan holds.

    python benchmarks/storage_memory.py [--nproc 4] [--layers 11] [--placement offloaded] [--folder /scratch]

Each rank's figure is the kernel's high-water mark of its resident memory during the operation, less what it held
before. The host's is the sum over the ranks, as if all peaked at once. For loading, which also allocates the
shards, the bytes that the plan gives them are subtracted. Exits with 1 above 0.3 of a model copy. Needs Linux.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from transformers import LlamaConfig, LlamaForCausalLM

from elixir_planner import Plan, search, simple_search
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, init_distributed, load_checkpoint, save_checkpoint
from elixir_runtime.memory.allocator import trim_heap

LIMIT_COPIES = 0.3
IDS = torch.arange(4).view(1, 4)
BATCH = {"input_ids": IDS, "labels": IDS}


def build(layers: int, width: int = 1024, vocabulary: int = 32_000) -> LlamaForCausalLM:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, **sizes))


def make_plan(model: torch.nn.Module, options: argparse.Namespace) -> Plan:
    if options.placement == "offloaded":
        return simple_search(model, options.nproc, shard_device="cpu", inp=BATCH)
    return search(model, BATCH, options.nproc, zero=int(options.placement[-1]), solver="greedy", device_memory="1TiB")


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def run_all(folder: Path, layers: int, sizes: tuple[int, ...]) -> dict[str, tuple[int, float]]:
    """This rank's extra bytes and seconds for each operation."""
    results = {}

    def measure(name: str, operation: Callable[[], Any], planned: Callable[[Any], int] = lambda _: 0) -> Any:
        trim_heap()  # Memory that the allocator kept would hide what the operation needs.
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before, started = status_bytes("VmRSS"), time.perf_counter()
        result = operation()
        results[name] = (status_bytes("VmHWM") - before - planned(result), time.perf_counter() - started)
        return result

    def held_bytes(model: ElixirModule) -> int:
        stats = model.memory_stats()
        in_ram = stats["held_device_bytes"] if gpu_device().type == "cpu" else 0
        return stats["host_bytes"] // model.plan.ranks_per_host + in_ram

    with torch.device("meta"):
        inner = build(layers, *sizes)
    plan = Plan.load(folder / "plan.json")
    model = measure("load", lambda: ElixirModule(inner, plan, weights=folder / "source"), held_bytes)
    optimizer = ElixirOptimizer(model, torch.optim.AdamW(model.parameters()))
    model(**BATCH).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    model.synchronize()
    measure("save", lambda: save_checkpoint(folder / "checkpoint", model, optimizer))
    measure("resume", lambda: load_checkpoint(folder / "checkpoint", model, optimizer))
    measure("export", lambda: model.save_pretrained(folder / "export"))
    model.close()
    return results


def run_rank(rank: int, folder: Path, options: argparse.Namespace) -> None:
    size = str(options.nproc)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    torch.set_num_threads(1)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=options.nproc)
    init_distributed()
    # A tiny model goes first, so that imports and the start of CUDA, which no model's size changes, are not counted.
    run_all(folder / "tiny", 1, (64, 64))
    (folder / f"rank-{rank}.json").write_text(json.dumps(run_all(folder / "real", options.layers, ())))
    dist.barrier()
    dist.destroy_process_group()


def prepare(folder: Path, options: argparse.Namespace, *sizes: int) -> int:
    """Writes a model and its plan. Returns the bytes of one copy."""
    model = build(*sizes)
    model.save_pretrained(folder / "source")
    make_plan(model, options).save(folder / "plan.json")
    return sum(parameter.nbytes for parameter in model.parameters())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--layers", type=int, default=11, help="11 make 1 GB")
    parser.add_argument("--placement", choices=("offloaded", "zero0", "zero1", "zero2", "zero3"), default="offloaded")
    parser.add_argument("--folder", help="needs room for five copies of the model, and must not be in RAM")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).absolute()
        prepare(folder / "tiny", options, 1, 64, 64)
        model_bytes = prepare(folder / "real", options, options.layers)
        mp.spawn(run_rank, (folder, options), options.nproc)
        ranks = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    print(f"{model_bytes / 1e9:.2f} GB model, {options.nproc} ranks on {gpu_device().type}, {options.placement}")
    print(f"{'':8}{'extra MB':>10}{'copies':>8}{'seconds':>9}")
    worst = 0.0
    for operation in ranks[0]:
        extra_bytes = sum(max(rank[operation][0], 0) for rank in ranks)
        seconds, worst = max(rank[operation][1] for rank in ranks), max(worst, extra_bytes / model_bytes)
        print(f"{operation:8}{extra_bytes / 1e6:10.0f}{extra_bytes / model_bytes:8.2f}{seconds:9.1f}")
    if worst > LIMIT_COPIES:
        print(f"{worst:.2f} of a model copy is above the limit of {LIMIT_COPIES}", file=sys.stderr)
    return int(worst > LIMIT_COPIES)


if __name__ == "__main__":
    sys.exit(main())
