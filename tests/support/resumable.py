"""A small training job that saves and loads checkpoints."""

import torch
from torch import nn

import models
from elixir_planner.plan.placement import Placement
from elixir_runtime import ElixirModule, ElixirOptimizer, load_checkpoint, save_checkpoint, seed_all
from parity import OFFLOADED, placed, world

PLACEMENTS = {
    "replicated": Placement(0),
    "zero1": Placement(1),
    "zero3": Placement(3),
    "offloaded": OFFLOADED,
    "streamed": Placement(3, "host", "host", "host"),
}


class Mixed(nn.Module):
    """Has each kind of tensor that a checkpoint treats differently."""

    def __init__(self, width=12, dropout=0.0, channels_last=True):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last if channels_last else torch.preserve_format)
        self.first, self.frozen = nn.Linear(20, width), nn.Linear(width, width).requires_grad_(False)
        self.block = models.Residual(width, dropout)
        self.tied = nn.Linear(width, 20, bias=False)
        self.again = nn.Linear(width, 20, bias=False)
        self.again.weight = self.tied.weight
        self.gain, self.unused = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(7))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        x = self.block(self.frozen(self.first(self.conv(x).flatten(1))))
        return (self.gain * self.tied(x) + self.again(x.tanh())).float().square().mean()


def batch(step):
    """Whatever the world size, the ranks share the same six rows."""
    return torch.randn(6, 3, 3, 3, generator=torch.Generator().manual_seed(step)).chunk(world())[models.rank()]


class TracedWorkload:
    def __init__(self, placement="offloaded", seed=0, kind="AdamW", precision=None, dtype=torch.float32, **options):
        seed_all(seed)
        inner = Mixed(**options).to(dtype)
        groups = [{"params": [p for p in inner.parameters() if (p.dim() > 1) == wide]} for wide in (True, False)]
        groups[1]["weight_decay"] = 0.0
        settings = {"momentum": 0.9} if kind == "SGD" else {"eps": 1e-3}
        plain = getattr(torch.optim, kind)(groups, lr=1e-2, weight_decay=0.1, **settings)
        self.dtype, chosen = dtype, PLACEMENTS[placement]
        frozen = Placement(chosen.zero, chosen.weights)
        make_plan = placed(lambda chunk: chosen if chunk.trainable else frozen)
        self.model = ElixirModule(inner, make_plan(inner, batch(0).to(dtype), optimizer=plain, precision=precision))
        self.optimizer = ElixirOptimizer(self.model, plain, max_norm=1.0)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4], gamma=0.5)
        seed_all(seed + models.rank())

    def train(self, steps):
        for step in steps:
            self.model.backward(self.model(batch(step).to(self.dtype)))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def save(self, path, background=False, **extra):
        extra = {"scheduler": self.scheduler, **extra}
        return save_checkpoint(path, self.model, self.optimizer, extra=extra, background=background)

    def load(self, path):
        return load_checkpoint(path, self.model, self.optimizer, extra={"scheduler": self.scheduler})

    def state(self):
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return dict(self.model.state_dict()), self.optimizer.state_dict()["state"], rates, self.scheduler.last_epoch


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
