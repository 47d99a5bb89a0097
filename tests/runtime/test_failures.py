"""Exceptions, lost ranks and wrong plans: training goes on, or every rank says why not."""

import json
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import models
from elixir_planner import ElixirError, Plan, search
from elixir_runtime import ElixirModule, ElixirOptimizer
from elixir_runtime.memory.allocator import Allocator
from parity import PLANS, Averaged, compare, mixed, placed, roomiest, wrap
from ranks import on_ranks, run_ranks


def _fail(*_):
    raise ValueError("on purpose")


@pytest.mark.parametrize("where", ["forward", "backward", "one rank's backward"])
@on_ranks(2)
def test_a_step_can_be_retried_after_an_exception(where):
    def loop(run):
        for step in range(3):
            block, fails = run.inner.blocks[step], where != "one rank's backward" or models.rank() == step % 2
            if fails:
                hook = block.register_forward_hook if where == "forward" else block.up.weight.register_hook
                with hook(_fail), pytest.raises(ValueError, match="on purpose"):
                    run(models.features(9)).backward()
            elif run.is_elixir:
                with pytest.raises(ElixirError, match=f"backward failed on rank {step % 2}.*zero_grad"):
                    run(models.features(9)).backward()
            (run.model if step else run.optimizer).zero_grad()
            run(models.features(step)).backward()
            run.step()

    compare(models.Stack, loop, plans=(*PLANS, roomiest), reference=Averaged)


def _lose_a_rank(dies):
    model, optimizer = wrap(models.Stack, mixed, wrapping={"timeout": 8})
    model(models.features()).backward()
    model.synchronize()
    dist.barrier()
    if models.rank() == 1:
        return os._exit(1) if dies else None
    started = time.monotonic()
    with pytest.raises(ElixirError, match="lost the other ranks while in optimizer.step.*died.*within 8 s"):
        optimizer.step()
    return time.monotonic() - started


@pytest.mark.parametrize("dies", [True, False])
def test_a_dead_or_absent_rank_is_reported_within_the_timeout(dies):
    assert run_ranks(2, _lose_a_rank, dies, may_die=[1] * dies)[0] < 12


@on_ranks(2)
def test_ranks_that_make_different_calls_all_say_so():
    model, optimizer = wrap(models.Stack, placed())
    with pytest.raises(ElixirError, match=r"rank 0 is in optimizer.step\(\) while rank 1 is editing head.bias"):
        optimizer.step() if models.rank() == 0 else model.head.bias.data.zero_()
    model(models.features()).backward()
    if models.rank() == 0:
        optimizer.zero_grad()
    with pytest.raises(ElixirError, match="only some ranks cleared"):
        model(models.features()).backward()


@on_ranks(2)
def test_a_plan_for_something_else_is_refused_before_anything_is_allocated():
    plan = search(models.Stack(2), models.features(), 2, solver="greedy", optimizer="sgd")
    alone = search(models.Stack(2), models.features(), 1, solver="greedy")
    wrong = [
        (models.Stack(3), plan, "another model: it does not have blocks.2"),
        (models.Stack(1), plan, "another model: the model has no blocks.1"),
        (models.Stack(2, 16), plan, r"blocks.0.norm.weight has shape \(16,\), and \(32,\) in the plan"),
        (models.Stack(2).double(), plan, "is float64, and float32 in the plan"),
        (models.Stack(2 + models.rank()), plan, "on rank 1, the plan is for another model"),
        (models.Stack(2), alone, "nproc=1, but the world size is 2"),
    ]
    with mock.patch.object(Allocator, "zeros", _fail):
        for model, given, message in wrong:
            with pytest.raises(ElixirError, match=message):
                ElixirModule(model, given)
            assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
    model = ElixirModule(models.Stack(2), plan)
    with (
        mock.patch.object(Allocator, "zeros", _fail),
        pytest.raises(ElixirError, match="plan is for SGD.*AdamW keeps 2"),
    ):
        ElixirOptimizer(model, torch.optim.AdamW(model.parameters()))
    dist.barrier()


def test_a_cut_off_or_edited_plan_file_is_refused(tmp_path):
    text, path = placed()(models.Stack(2), models.features()).to_json(), tmp_path / "plan.json"
    edited = json.loads(text)
    edited["weight_cache_bytes"] //= 2
    for content, message in ((text[: len(text) // 2], "plan.json"), (json.dumps(edited), "inconsistent")):
        path.write_text(content)
        with pytest.raises(ElixirError, match=message):
            Plan.load(path)
