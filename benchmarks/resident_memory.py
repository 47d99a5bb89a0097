"""Peak resident memory per rank of a 100M-parameter model on 4 CPU ranks: the tightest plan against DDP.

Each side runs in processes of its own, and the peak covers the whole process: the interpreter, torch, building the
model, wrapping it and two AdamW steps. Needs Linux and about 10 GiB of memory. Exits with 1 above the target.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from elixir_planner import InfeasibleError, Plan, search
from elixir_runtime import ElixirModule, ElixirOptimizer

TARGET = 0.45
RANKS, WIDTH, LAYERS, ROWS = 4, 1024, 12, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def build() -> nn.Module:
    return nn.Sequential(*(Block() for _ in range(LAYERS)))


def tightest_plan(model: nn.Module) -> Plan:
    sample = torch.zeros(ROWS, WIDTH)
    try:
        return search(model, sample, RANKS, device_memory=1)
    except InfeasibleError as refusal:
        return search(model, sample, RANKS, device_memory=refusal.min_device_bytes)


def train(rank: int, folder: Path, plan: Plan | None) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    model = ElixirModule(build(), plan) if plan else nn.parallel.DistributedDataParallel(build())
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if isinstance(model, ElixirModule):
        optimizer = ElixirOptimizer(model, optimizer)
    for _ in range(2):
        model(torch.randn(ROWS, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if isinstance(model, ElixirModule):
        model.close()
    # Unlike getrusage, this does not inherit the parent's peak.
    (folder / f"peak-{rank}").write_text(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    dist.destroy_process_group()


def peak_bytes(plan: Plan | None) -> int:
    """Of the largest rank."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder), plan), RANKS)
        return 1024 * max(int(file.read_text()) for file in Path(folder).glob("peak-*"))


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with torch.device("meta"):
        model = build()
    print(f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.1f}M parameters on {RANKS} CPU ranks")
    ours, ddp = peak_bytes(tightest_plan(model)), peak_bytes(None)
    print(f"peak resident memory per rank: {ours / 2**20:.0f} MiB, and {ddp / 2**20:.0f} MiB under DDP")
    print(f"ratio {ours / ddp:.3f} (target: at most {TARGET})")
    return int(ours / ddp > TARGET)


if __name__ == "__main__":
    sys.exit(main())
