"""Random models, budgets, world sizes and loops against DDP. ELIXIR_SEEDS=500 draws more of them."""

import contextlib
import os
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import models
from elixir_planner import search
from elixir_planner.solver.candidates import candidates
from elixir_runtime import gpu_device
from optimizer_edits import edit_optimizer
from parity import adamw, by_turns, compare, least_bytes, placed, sgd, world
from ranks import on_ranks
from stateful_blocks import draw_scaler

_SEEDS = range(int(os.environ.get("ELIXIR_SEEDS", 12)))
# The mode of a plan that is placed by hand, or None for a search. Taken in turn, so that a few seeds cover all.
_MODES = (None, "offload", None, "recompute", "recompute+offload", None, "keep")
_ROWS = 48  # Enough for activations that are worth offloading.


class _Block(nn.Module):
    def __init__(self, draw, earlier, has_state):
        super().__init__()
        hidden = draw.choice([1, 7, 32, 100])
        self.up, self.down = nn.Linear(32, hidden, bias=draw.random() < 0.5), nn.Linear(hidden, 32)
        self.norm = draw.choice([nn.Identity, nn.LayerNorm, nn.BatchNorm1d])(32)
        self.dropout, self.gain = nn.Dropout(draw.choice([0.0, 0.2])), nn.Parameter(torch.tensor(0.5))
        if earlier and draw.random() < 0.3:
            self.norm = draw.choice(earlier).norm
        if draw.random() < 0.2:
            self.up.requires_grad_(False)
        self.transposes = draw.random() < 0.3  # `down` then gets no gradient.
        self.scaler = draw_scaler(draw) if has_state else nn.Identity()

    def forward(self, x):
        hidden = self.dropout(self.scaler(torch.tanh(self.up(self.norm(x)))))
        return x + self.gain * (hidden @ self.up.weight if self.transposes else self.down(hidden))


class _Model(nn.Module):
    def __init__(self, seed, may_checkpoint):
        super().__init__()
        draw, self.blocks, self.head = random.Random(seed), nn.ModuleList(), nn.Linear(32, 3)
        self.checkpoints = may_checkpoint and draw.random() < 0.4
        for index in range(draw.randint(3, 5)):  # One has no state, so that a plan can give it any mode.
            self.blocks.append(_Block(draw, list(self.blocks), has_state=index != 1 and not self.checkpoints))

    def forward(self, x, path=None):
        for block in self.blocks if path is None else [self.blocks[index % len(self.blocks)] for index in path]:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(x).square().mean()


def _loop(seed, run):
    shared, own = random.Random(seed), random.Random(f"{seed} {models.rank()}")

    def forward():
        draw = shared.choice([None, shared, own])
        path = draw and [draw.randrange(5) for _ in range(draw.randint(0, 4))]
        return run(models.features(own.randrange(100), rows=shared.choice([5, _ROWS])), path=path)

    run(models.features(rows=_ROWS)).backward()  # The traced step, so that every mode of the plan has run.
    for _ in range(3):
        count = shared.randint(1, 3)
        for micro in range(count):
            with run.model.no_sync() if micro < count - 1 and shared.random() < 0.5 else contextlib.nullcontext():
                (loss := forward()).backward()
            run.see(loss)
        if shared.random() < 0.2:
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
        if shared.random() < 0.5:
            run.see_gradients()
        if run.max_norm and not run.is_elixir:
            nn.utils.clip_grad_norm_(run.model.parameters(), run.max_norm)
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=shared.random() < 0.8)
        edit_optimizer(shared, run.optimizer)
        if shared.random() < 0.3:
            shared.choice(list(run.model.parameters())).data.mul_(0.9)
        if shared.random() < 0.4:
            with torch.no_grad():
                run.see(run.model.eval()(models.features().to(gpu_device())))
            run.model.train()
    run.see_weights()


def _plan(seed, mode, model, inp, **options):
    draw = random.Random(seed)
    if mode:
        choices = [option for zero in range(4) for option in candidates(True, world(), zero)]
        return placed(by_turns(*draw.sample(choices, 4)), mode, draw.randrange(3))(model, inp, **options)
    options |= {"solver": "greedy", "zero": draw.choice([None, None, 1, 2, 3])}
    budget = int(least_bytes(model, inp, world(), **options) * draw.choice([1, 1.1, 1.3, 2]))
    return search(model, inp, world(), device_memory=budget, **options)


def _compare(seed):
    draw = random.Random(seed)
    model_seed, loop_seed, plan_seed = (draw.random() for _ in range(3))
    options = {"optimizer": draw.choice([adamw, sgd]), "max_norm": draw.choice([None, 0.3])}
    mode, sample = _MODES[seed % len(_MODES)], models.features(rows=_ROWS)
    build = partial(_Model, model_seed, mode in (None, "keep"))  # Its own checkpoints leave a plan nothing to move.
    (model,) = compare(build, partial(_loop, loop_seed), sample, [partial(_plan, plan_seed, mode)], **options)
    offloads = any("offload" in block.mode for block in model.plan.blocks)
    assert (model.memory_stats()["offloaded_activation_bytes"] > 0) == offloads


@pytest.mark.parametrize("seed", _SEEDS[0::3])
@on_ranks(1)
def test_on_one_rank(seed):
    _compare(seed)


@pytest.mark.parametrize("seed", _SEEDS[1::3])
@on_ranks(2)
def test_on_two_ranks(seed):
    _compare(seed)


@pytest.mark.parametrize("seed", _SEEDS[2::3])
@on_ranks(3)
def test_on_three_ranks(seed):
    _compare(seed)
