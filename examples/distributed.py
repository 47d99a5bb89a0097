"""Train on several ranks, with the weights, gradients and optimizer state sharded among them.

On one host:

    torchrun --standalone --nproc-per-node 2 examples/distributed.py weights.pt

On two hosts, with RANK set to 0 on the host named FIRST and to 1 on the other:

    torchrun --nnodes 2 --node-rank $RANK --master-addr $FIRST --nproc-per-node 2 examples/distributed.py weights.pt
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

from elixir_planner import search
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, init_distributed, seed_all


def build():
    seed_all(0)
    blocks = (nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(6))
    return nn.Sequential(*blocks, nn.Linear(128, 4))


def batches(rank, count=10):
    generator = torch.Generator().manual_seed(rank)  # Each rank reads its own data.
    for _ in range(count):
        x = torch.randn(32, 128, generator=generator)
        yield x, x[:, :4].argmax(dim=1)


def loss_of(model, batch):
    logits = model(batch[0])
    return nn.functional.cross_entropy(logits, batch[1].to(logits.device))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)


def main(path):
    init_distributed()
    model = build()
    plan = search(model, next(batches(0)), dist.get_world_size(), step_fn=loss_of, zero=3)
    model = ElixirModule(model, plan)
    optimizer = ElixirOptimizer(model, adamw(model), max_norm=1.0)
    for batch in batches(model.data_rank):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"rank {model.data_rank} on {gpu_device()}: loss {loss.item():.4f}")

    weights = model.state_dict()
    if dist.get_rank() == 0:
        print(plan)
        torch.save(weights, path)
    model.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
