"""Measure one system on one workload and write the result as JSON.

`throughput.py` starts this once per run: peak memory, the cap and start-up time all belong to a process.
"""

from __future__ import annotations

import argparse
import gc
import json
import logging
import os
import platform
import random
import resource
import sys
import tempfile
import time
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

import ours
import peers
import timeline
from workloads import WORKLOADS, Llama, Trainer, Workload

BASELINES = ("compute", "compute-recomputed")
PEERS = ("plain", "plain-compiled", "torchao", "fsdp2-offload", "zero2-offload", "reflow", "twin-flow")
OURS = ("elixir-liger", "elixir", "elixir-compiled", "elixir-step", "elixir-unclipped")
SYSTEMS = (*BASELINES, *PEERS, "release", *OURS)  # `release` is elixir at its last release.


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def build(args: argparse.Namespace, workload: Workload, device: torch.device, scratch: Path) -> Trainer:
    split = peers.Split(args.ratio, args.sub_group_numel)
    builders = {
        "compute": lambda: peers.compute(workload, device, recompute=False),
        "compute-recomputed": lambda: peers.compute(workload, device, recompute=True),
        "plain": lambda: peers.plain(workload, device),
        "plain-compiled": lambda: peers.plain(workload, device, compiled=True),
        "torchao": lambda: peers.torchao_offload(workload, device),
        "fsdp2-offload": lambda: peers.fsdp2_offload(workload, device, scratch),
        "zero2-offload": lambda: peers.zero2_offload(workload, device, scratch),
        "reflow": lambda: peers.reflow(workload, device, scratch),
        "twin-flow": lambda: peers.twin_flow(workload, device, scratch, split),
        "release": lambda: ours.elixir(workload, args.hardware),  # `throughput.py` puts its packages on the path.
        "elixir": lambda: ours.elixir(workload, args.hardware),
        "elixir-compiled": lambda: ours.elixir(workload, args.hardware, compile=True),
        "elixir-step": lambda: ours.elixir(workload, args.hardware, compile=True, train_step=True),
        "elixir-unclipped": lambda: ours.elixir(workload, args.hardware, False, compile=True, train_step=True),
        "elixir-liger": lambda: ours.elixir_with_liger(workload, args.hardware),
    }
    return builders[args.system]()


def measure(args: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    workload = _as_toy(WORKLOADS[args.workload]) if args.toy else WORKLOADS[args.workload]
    steps = args.steps or workload.steps
    on_gpu = torch.cuda.is_available()
    if not (on_gpu or args.toy) and args.workload != "tiny":
        raise RuntimeError(f"{args.workload} needs a GPU; only the tiny workload runs without one")
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    machine = _machine()  # Reflow confines the main thread to a few cores later on.
    available_bytes = _meminfo_bytes("MemAvailable")
    torch.set_num_threads(core_count())
    torch.manual_seed(0)
    if on_gpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        if args.system not in BASELINES:
            total_bytes = torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, workload.cap_bytes / total_bytes))

    trainer = build(args, workload, device, scratch)
    if on_gpu:
        torch.cuda.empty_cache()  # Blocks left over from building the model would count as reserved.

    random.seed(0)  # Every system gets the same lengths, whatever it drew while it was built.

    def train(count: int) -> torch.Tensor:
        """Run steps back to back, then wait for everything that they started."""
        for _ in range(count):
            loss = trainer.step([workload.model.batch(device) for _ in range(workload.accumulation)])
        trainer.drain()
        if on_gpu:
            torch.cuda.synchronize()
        return loss

    first_loss = train(1).item()
    first_step_seconds = time.time() - args.started
    print(f"first step ended after {first_step_seconds:.1f} s with loss {first_loss:.4f}", flush=True)
    if workload.warmup_steps > 1:
        train(workload.warmup_steps - 1)

    # Building the model and cuDNN's algorithm search peak on their own, so they are reported apart.
    before = _allocator_stats()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    gc.collect()  # A full collection comes once in dozens of steps, and would swamp a window this short.
    traffic, started = psutil.Process().io_counters(), time.perf_counter()
    loss = train(steps)
    step_seconds = (time.perf_counter() - started) / steps
    total_traffic = psutil.Process().io_counters()
    after = _allocator_stats()
    traced = timeline.record(lambda: train(timeline.STEPS)) if args.profile else None

    return {
        "step_seconds": step_seconds,
        "steps": steps,
        "first_step_seconds": first_step_seconds,
        "first_loss": first_loss,
        "last_loss": loss.item(),
        "device_allocated_bytes": after.get("allocated_bytes.all.peak"),
        "device_reserved_bytes": after.get("reserved_bytes.all.peak"),
        "startup_device_allocated_bytes": before.get("allocated_bytes.all.peak"),
        # Each retry empties the cache and stalls the device: the sign of a run too close to its cap.
        "allocator_retries": after.get("num_alloc_retries", 0) - before.get("num_alloc_retries", 0),
        # Pinned pages are mapped and resident, so RSS has them. The machine's own count is a cross-check.
        "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "host_available_drop_bytes": available_bytes - _meminfo_bytes("MemAvailable"),
        # For each step. A read that the page cache serves is not counted.
        "storage_read_bytes": (total_traffic.read_bytes - traffic.read_bytes) / steps,
        "storage_written_bytes": (total_traffic.write_bytes - traffic.write_bytes) / steps,
        "machine": machine,
        "timeline": traced,
        "counters": trainer.counters(),
        **trainer.details,
    }


def _as_toy(workload: Workload) -> Workload:
    """For a CPU. The model has 1/3,000 of the parameters of an 8B one, and the budgets shrink as much."""
    model, scale = Llama(256, 512, 4, 4, 2, vocabulary=512, sequence=16, batch_size=1), 3000
    host_bytes = workload.host_bytes and workload.host_bytes // scale
    budgets = {"cap_bytes": workload.cap_bytes // scale, "disk_bytes": workload.disk_bytes // scale}
    return replace(workload, model=model, host_bytes=host_bytes, warmup_steps=1, steps=2, **budgets)


def _allocator_stats() -> dict[str, Any]:
    return torch.cuda.memory_stats() if torch.cuda.is_available() else {}


def _meminfo_bytes(key: str) -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields[key].split()[0]) * 1024


def _machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("transformers", "torchvision", "deepspeed", "torchao", "liger-kernel"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU",
        "cores": core_count(),
        "ram_bytes": _meminfo_bytes("MemTotal"),
        "versions": versions,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--hardware")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--ratio", type=float, default=peers.DEFAULT_SPLIT.ratio)
    parser.add_argument("--sub-group-numel", type=int, default=peers.DEFAULT_SPLIT.sub_group_numel)
    parser.add_argument("--started", type=float, default=time.time(), help="Unix time of the launch")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = measure(args, Path(scratch))
        except Exception as error:  # Any failure is a result: the table shows it.
            logging.getLogger(__name__).exception("the run failed")
            message = " ".join(f"{type(error).__name__}: {error}".split())
            result = {"error": message, "out_of_memory": "out of memory" in message}
    args.out.write_text(json.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    # A normal exit joins the systems' worker threads, which after a failure may never end.
    os._exit(int("error" in result))


if __name__ == "__main__":
    main()
