"""Operators and models that check their values accept the ones that a trace makes up."""

from functools import partial

import pytest
import torch
from torch import distributions, nn
from torch.ao import quantization

import models
from elixir_planner import ElixirError, search
from parity import Averaged, compare, placed, plain_loop, roomiest, tightest
from ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*(reduce_range|torch.ao)")


class _Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.weigh = nn.EmbeddingBag(32, 32, mode="sum", sparse=True), nn.Linear(32, 4)
        self.rest = models.Stack(2)

    def forward(self, x):
        return self.rest(self.bags(x.topk(4).indices, per_sample_weights=self.weigh(x)))


@on_ranks(2)
def test_sparse_bags_with_weights_for_each_sample():
    compare(_Bags, plans=(tightest, roomiest), reference=Averaged)


def _quantised(make_quantiser):
    model = models.Stack(3)
    for block in model.blocks:
        block.up = nn.Sequential(block.up, make_quantiser())
    return model


@on_ranks(2)
def test_fake_quantisation_trains():
    batch = partial(models.features, rows=256)
    build, plans = partial(_quantised, quantization.FakeQuantize), (tightest, placed(mode="recompute"))
    compare(build, plain_loop(batch), batch(), plans, optimizer=partial(torch.optim.SGD, lr=1e-2))


class _Checking(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(32, 32), function

    def forward(self, x):
        return self.function(self.layer(x)).mean()


def _asserts(h):
    assert torch.isfinite(h).all(), f"{h} is not finite"
    torch._check(torch.allclose(h.softmax(-1).sum(-1), torch.ones(len(h))))
    if (h.exp() < 0.5 * h.exp()).any():
        raise ValueError("impossible")
    return h


def _policy(h):
    policy = distributions.Categorical(logits=h, validate_args=True)
    return policy.log_prob(policy.sample())


_CHECKS = {
    "per channel": quantization.default_per_channel_weight_fake_quant(),
    "histogram": quantization.default_histogram_fake_quant(),
    "normal": lambda h: distributions.Normal(h, h.exp(), validate_args=True).rsample(),
    "categorical": _policy,
    "asserts": _asserts,
    "durations": lambda h: h.repeat_interleave(h[:, 0].abs().long() + 1, 0).max(),
    "lengths": lambda h: nn.utils.rnn.pack_padded_sequence(h, (h[0].sigmoid() * 7).long() + 1, False, False).data,
}


@pytest.mark.parametrize("name", _CHECKS)
def test_a_model_that_checks_its_values_gets_a_plan(name):
    model = _Checking(_CHECKS[name])
    assert "values that the weights give" in str(search(model, models.features(), hardware="cpu", solver="greedy"))
    assert model(models.features()).isfinite()


def test_an_error_that_no_value_avoids_is_reported():
    def fails(h):
        while h.sum() > 2:
            pass
        raise ValueError("always")

    with pytest.raises(ElixirError, match="ValueError: always"):
        search(_Checking(fails), models.features(), hardware="cpu")
