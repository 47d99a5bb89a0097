"""Train a small network in one process.

python examples/plain_loop.py
"""

import torch
from torch import nn

from elixir_planner import search
from elixir_runtime import ElixirModule, ElixirOptimizer, seed_all


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(6))
        )
        self.head = nn.Linear(256, 1)

    def forward(self, x, target):
        return nn.functional.mse_loss(self.head(self.blocks(x)), target)


def batch():
    x = torch.randn(64, 256)
    return {"x": x, "target": x[:, :1]}


seed_all(0)
model = Regressor()
plan = search(model, batch(), device_memory="50%")
print(plan)

model = ElixirModule(model, plan)
optimizer = ElixirOptimizer(model, torch.optim.AdamW(model.parameters(), lr=1e-3), max_norm=1.0)
for step in range(1, 61):
    loss = model(**batch())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 or step % 20 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
