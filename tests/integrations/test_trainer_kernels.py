"""The Trainer's `torch_compile` and `use_liger_kernel`."""

import importlib.util

import pytest
import torch
from transformers import Trainer

import models
from elixir_planner import ElixirError
from elixir_runtime import ElixirTrainer, seed_all
from ranks import run_ranks
from test_trainer import assert_same, curve, make, trained, weights


def _llama():
    seed_all(0)
    return models.llama(num_hidden_layers=2)


def _compiled(folder):
    stock = trained(Trainer, folder, _llama(), max_steps=2)
    graphs = torch._dynamo.utils.counters["aot_autograd"]["total"]
    ours = make(ElixirTrainer, folder, _llama(), {}, max_steps=2, torch_compile=True, tf32=False)
    torch.backends.cuda.matmul.allow_tf32 = False  # With compiling, Accelerate turns it on whatever `tf32` says.
    ours.train()
    assert ours.elixir.plan.compile and "model.layers.1" in ours.elixir.plan.compiled_blocks
    assert torch._dynamo.utils.counters["aot_autograd"]["total"] > graphs
    assert_same((curve(ours), weights(ours)), (curve(stock), weights(stock)))
    assert_same(ours.evaluate()["eval_loss"], stock.evaluate()["eval_loss"])


@pytest.mark.thorough
def test_torch_compile_follows_the_stock_trainer(tmp_path):
    run_ranks(1, _compiled, tmp_path, timeout=400)


def _refusals(folder):
    with pytest.raises(ElixirError, match="set to compile, but the plan is not"):
        make(ElixirTrainer, folder, torch_compile=True).train()
    with pytest.raises(ElixirError, match="torch_compile_backend: the plan is priced for Inductor"):
        make(ElixirTrainer, folder, torch_compile_backend="cudagraphs")


def test_compiling_in_another_way_than_planned_is_refused(tmp_path):
    run_ranks(1, _refusals, tmp_path)


def _with_liger(folder):
    ours = make(ElixirTrainer, folder, _llama(), {}, use_liger_kernel=True)
    ours.evaluate()  # The plan is made here, before the Trainer itself would apply Liger.
    ours.train()
    stock = trained(Trainer, folder, _llama(), use_liger_kernel=True)
    assert "model.layers.0" in ours.elixir.plan.plain_weight_blocks and ours.args.use_liger_kernel
    assert_same(weights(ours), weights(stock))


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("liger_kernel") is None, reason="needs liger-kernel")
def test_use_liger_kernel_follows_the_stock_trainer(tmp_path):
    run_ranks(1, _with_liger, tmp_path, timeout=280)
