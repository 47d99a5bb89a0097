"""Models that hold or use their weights in unusual ways."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import models
from parity import compare, mixed, placed, plain_loop, roomiest, tightest
from ranks import on_ranks

PLANS = (tightest, roomiest, mixed)


class _Recurrent(nn.Module):
    def __init__(self, kind, flatten):
        super().__init__()
        self.flatten, self.rnn, self.head = flatten, kind(8, 16, 2, bidirectional=True), nn.Linear(32, 4)

    def forward(self, x):
        if self.flatten:
            self.rnn.flatten_parameters()
        return self.head(self.rnn(x.view(8, 4, 8))[0]).square().mean()


@pytest.mark.parametrize(("kind", "flatten"), [(nn.LSTM, False), (nn.LSTM, True), (nn.GRU, True)])
@on_ranks(2)
def test_recurrent_layers(kind, flatten):
    compare(partial(_Recurrent, kind, flatten), plans=PLANS)


def _normalised():
    model = models.Stack()
    parametrizations.weight_norm(model.blocks[0].up)
    parametrizations.spectral_norm(model.blocks[1].up)
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model.blocks[2].up)
    nn.utils.spectral_norm(model.blocks[3].up)
    return model


@on_ranks(2)
def test_weight_norm_and_spectral_norm():
    compare(_normalised, plans=(*PLANS, placed(mode="recompute")))


class _Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv2d(4, 4, size, padding="same") for size in (3, 1, 3, 3)))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.layers(x.view(4, 4, 4, 4).contiguous(memory_format=torch.channels_last)).square().mean()


@on_ranks(2)
def test_channels_last_keeps_its_layout():
    def loop(run):
        plain_loop()(run)
        run(models.features()).backward()
        weight = run.inner.layers[0].weight
        for tensor in (weight, weight.grad, weight.detach().clone(), run.seen[-1]["layers.0.weight"]):
            assert tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()

    compare(_Convolutions, loop, plans=PLANS)
