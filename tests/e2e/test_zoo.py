"""A quick part of benchmarks/zoo.py: one model of most families."""

import sys
from pathlib import Path

import pytest
import torch

from elixir_runtime import seed_all
from models import rank
from parity import ROUTES, Averaged, by_turns, compare, thorough
from ranks import run_ranks
from train_steps import in_groups, steps_of, without_noise

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import zoo
from zoo_models import LANGUAGE_MODELS, ZOO


def _trains(name):
    stats = zoo.train(name).memory_stats
    assert stats["uploaded_weight_bytes"] > 0 and stats["offloaded_gradient_bytes"] > 0


@pytest.mark.parametrize(
    "name", ["DenseNet", "RetinaNet", "LSTM", *map(thorough, ["ViT", "OPT", "Switch", "wav2vec 2.0"])]
)
def test_it_matches_ddp_under_its_tightest_plan(name):
    run_ranks(2, _trains, name)


@pytest.mark.parametrize("name", [thorough("Mask R-CNN"), "Mixtral", thorough("BEiT")])
def test_it_is_planned_for_a_gpu_from_meta_weights(name):
    assert zoo.plans_agree(name)


def _takes_steps(name, max_norm):
    seed_all(rank())
    batches = [ZOO[name].build()[1] for _ in range(12)]
    plans = [in_groups(by_turns(*ROUTES.values()), "recompute")]
    loop, options = steps_of(batches.__getitem__, count=4), {"max_norm": max_norm, "reference": Averaged}
    # RWKV normalises tiny embeddings, which magnifies fp32's rounding to the size of the tolerance on some CPUs.
    dtype = torch.float64 if name == "RWKV" else torch.float32
    (model,) = compare(lambda: without_noise(ZOO[name].build()[0]).to(dtype), loop, batches[0], plans, **options)
    assert model.memory_stats()["groups"] >= 3


_STEPS = [(name, *rest) for name in LANGUAGE_MODELS for rest in ((1, None), (2, 0.05), (3, None))]


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "nproc", "max_norm"), _STEPS)
def test_train_step_gives_the_loops_weights(name, nproc, max_norm):
    run_ranks(nproc, _takes_steps, name, max_norm)
