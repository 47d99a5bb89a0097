"""The meshes that "auto" picks for large models, on a fast and a slow network. All simulated: it needs no GPU.

python benchmarks/meshes.py [7B] [70B]
"""

from __future__ import annotations

import sys
import time
from dataclasses import replace

import torch

from elixir_planner import Hardware, Plan
from elixir_planner.api import read_config
from elixir_planner.autoparallel.driver import MeshSearch
from workloads import Llama

SEQUENCE, BATCH = 4096, 16
MODELS = {"7B": Llama(4096, 11008, 32, 32, 32), "70B": Llama(8192, 28672, 80, 64, 8)}
GPUS = (8, 64, 256, 1024)
# Bytes per second for each GPU: a 400 Gbit/s port of its own, or one of 100 Gbit/s for a host of eight.
NETWORKS = {"fast": 40e9, "slow": 1.25e9}


def row(plan: Plan) -> list[str]:
    def rate(step_seconds: float, data_ranks: int) -> str:
        return f"{BATCH * SEQUENCE * data_ranks / plan.nproc / step_seconds:,.0f}"

    grid, plain = plan.grid, next(each for each in plan.candidates if each.grid.data == plan.nproc)
    chunks = [chunk for local in plan.rank_plans for chunk in local.chunks]
    levels = sorted({chunk.placement.zero for chunk in chunks})
    ways = [f"ZeRO {'/'.join(map(str, levels))}"] * (grid.data > 1)
    ways += ["offload"] * any(chunk.placement.offloads for chunk in chunks)
    ways += ["recompute"] * any("recompute" in block.mode for local in plan.rank_plans for block in local.blocks)
    without = {"simulated": "{}", "bounded": "under {}"}.get(plain.verdict, plain.verdict)
    return [
        f"{grid.data} x {grid.rows} x {grid.stages}",
        ", ".join(ways) or "-",
        rate(plan.predicted.step_seconds, grid.data),
        without.format(plain.step_seconds and rate(plain.step_seconds, plan.nproc)),
    ]


def main(names: list[str]) -> None:
    print("| Model | GPUs | Network | Data x tensor x pipeline | Also | Tokens/s per GPU | With data ranks only |")
    print("|---|--:|---|---|---|--:|--:|")
    for name in names:
        llama = replace(MODELS[name], sequence=SEQUENCE, batch_size=BATCH)
        model, batch = llama.build(torch.device("meta"), torch.bfloat16), llama.batch(torch.device("cpu"))
        hardware = replace(Hardware.load("h100"), host_bytes=2**40)
        mesh = {"tensor": "auto", "pipeline": "auto", "microbatches": BATCH}
        search = MeshSearch(config := read_config(model, batch, hardware=hardware, **mesh))  # One set of traces.
        for nproc in GPUS:
            networks = NETWORKS if nproc > hardware.devices_per_host else {"none": hardware.network_bandwidth}
            for network, bandwidth in networks.items():
                config.hardware, started = replace(hardware, network_bandwidth=bandwidth), time.perf_counter()
                plan = search.best_plan(nproc, config.budget_for(nproc, None), use_ilp=False)
                print(f"| {' | '.join([name, f'{nproc:,}', network, *row(plan)])} |", flush=True)
                print(f"searched in {time.perf_counter() - started:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))
