"""An update that writes Adam's moments during the next backward pass gives the same bits as one that does not."""

import time
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import models
from elixir_runtime.optim.kernels import adam
from elixir_runtime.optim.kernels.args import Operands
from parity import OFFLOADED, ROUTES, adamw, compare, placed, sgd, thorough, wrap
from ranks import on_ranks
from train_steps import in_groups, steps_of

DEFERRED = replace(OFFLOADED, defers_moments=True)


def _late_moments():
    """Whoever does not wait for the moments gets there first."""
    run_part = adam.run_part

    def late(*args):
        time.sleep(0.01 if args[-1] == adam.Part.MOMENTS else 0)
        run_part(*args)

    return mock.patch.object(adam, "run_part", late)


def _deferred(model):
    return model.memory_stats()["deferred_updates"]


def _train(placement, between, **options):
    model, optimizer = wrap(models.Stack, placed(placement), max_norm=0.1, **options)
    seen = []
    for step in range(3):
        model(models.features(step)).backward()
        optimizer.step()
        seen.append(between(model, optimizer))
    return (seen, model.state_dict(), optimizer.state_dict()["state"]), _deferred(model) / len(model.plan.chunks)


def _clear(model, optimizer):
    optimizer.zero_grad()


def _zero_in_place(model, optimizer):
    optimizer.zero_grad(set_to_none=False)


def _keep_gradients(model, optimizer):
    pass


def _read_state(model, optimizer):
    optimizer.zero_grad()
    return [optimizer.state[parameter]["exp_avg"].clone() for parameter in model.parameters()]


def _edit_state(model, optimizer):
    optimizer.zero_grad()
    for parameter in model.parameters():
        optimizer.state[parameter]["exp_avg"].zero_()


@pytest.mark.parametrize("between", [_clear, _zero_in_place, _keep_gradients, _read_state, _edit_state])
@on_ranks(1)
def test_whatever_the_loop_does_after_a_step_it_sees_the_same_bits(between):
    expected, count = _train(OFFLOADED, between, precision="bf16")
    with _late_moments():
        found, deferred_count = _train(DEFERRED, between, precision="bf16")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert (count, deferred_count) == (0, 3)


@pytest.mark.parametrize("options", [{}, thorough({"precision": "bf16", "gradient_dtype": "fp32"})])
@on_ranks(2)
def test_other_dtypes_give_the_same_bits_too(options):
    expected, _ = _train(ROUTES["host update"], _clear, **options)
    with _late_moments():
        found, count = _train(replace(ROUTES["host update"], defers_moments=True), _clear, **options)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert count == 3


@pytest.mark.parametrize("optimizer", [sgd, partial(torch.optim.Adam, lr=1e-2, eps=1e-3, weight_decay=0.1)])
@on_ranks(1)
def test_an_optimizer_whose_state_needs_the_old_weights_takes_its_whole_step(optimizer):
    (model,) = compare(models.Stack, plans=[placed(DEFERRED)], optimizer=optimizer, max_norm=0.1)
    assert _deferred(model) == 0


@pytest.mark.parametrize(("max_norm", "deferring_steps"), [(0.1, 3), (None, 1)])
@on_ranks(1)
def test_train_step_defers_only_in_steps_without_early_updates(max_norm, deferring_steps):
    with _late_moments():
        (model,) = compare(models.Stack, steps_of(), plans=[in_groups(DEFERRED)], optimizer=adamw, max_norm=max_norm)
    assert _deferred(model) == deferring_steps * len(model.plan.chunks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("parts", [[adam.Part.ALL], [adam.Part.WEIGHTS, adam.Part.MOMENTS]])
def test_a_long_stretch_gets_the_bits_of_short_ones(dtype, parts):
    """The kernel prefetches only in a stretch of over 1,000 elements, and shares one of over 65,536 among threads."""
    if adam.find_kernel(torch.device("cpu"), dtype) is None:
        pytest.skip("the kernel needs a C compiler")
    numel, hyper = 2 * 65_536 + 1_301, adam.hyperparameters(torch.optim.AdamW([torch.ones(1)]).defaults, 3)

    def updated(stretch, parts):
        torch.manual_seed(0)
        weights, grad, mean, square = (torch.randn(numel, device="cpu") for _ in range(4))
        remainder = torch.randint(-999, 999, (numel,), dtype=torch.int16) if dtype == torch.bfloat16 else None
        operands = Operands(weights.to(dtype), remainder, grad.to(dtype), (mean, square.square()), ())
        for part in parts:
            for tile in operands.tiles(stretch):
                adam.run_part(tile, hyper, torch.tensor(0.7), 2, part)
        return operands.written

    torch.testing.assert_close(updated(numel, parts), updated(1_000, [adam.Part.ALL]), rtol=0, atol=0)
