"""A quick part of benchmarks/zoo.py: one model of most families."""

import sys
from pathlib import Path

import pytest

from parity import thorough
from ranks import run_ranks

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import zoo


def _trains(name):
    stats = zoo.train(name).memory_stats
    assert stats["uploaded_weight_bytes"] > 0 and stats["offloaded_gradient_bytes"] > 0


@pytest.mark.parametrize("name", ["DenseNet", "ViT", "RetinaNet", thorough("OPT"), "Switch", "wav2vec 2.0", "LSTM"])
def test_it_matches_ddp_under_its_tightest_plan(name):
    run_ranks(2, _trains, name)


@pytest.mark.parametrize("name", ["Mask R-CNN", "Mixtral", "BEiT"])
def test_it_is_planned_for_a_gpu_from_meta_weights(name):
    assert zoo.plans_agree(name)
