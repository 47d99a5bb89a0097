"""Several models under one budget."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import models
from elixir_planner import ElixirError, InfeasibleError, search, search_together
from elixir_planner.together import held_bytes
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, seed_all
from parity import adamw, least_bytes, world
from ranks import on_ranks


class Coder(nn.Module):
    """Like a VAE, it is used through methods other than `forward`."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (nn.Sequential(*(models.Residual() for _ in range(6))) for _ in range(2))


def build():
    seed_all(0)
    return nn.Sequential(*(models.Residual() for _ in range(4))), Coder().requires_grad_(False)


def step_with(coder):
    def step(model, x):
        x = x.view(2, -1, 32)
        with torch.no_grad():
            latents = coder.encoder(x)
        return (coder.decoder(model(latents)) - x).square().mean()  # The gradient passes through the decoder.

    return step


def plans_for(model, coder, nproc=1, **options):
    options = {"step_fn": step_with(coder), "solver": "greedy", **options}
    return search_together(model, models.features(), nproc, frozen=[coder], **options)


def least_together(*arguments, **options):
    with pytest.raises(InfeasibleError, match="The frozen ones take") as refusal:
        plans_for(*arguments, device_memory=1, **options)
    return refusal.value.min_device_bytes


def needed_bytes(own, *frozen):
    return own.predicted.device_bytes + own.predicted.reserve_bytes + sum(map(held_bytes, frozen))


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@on_ranks(2)
def test_the_tightest_plans_give_ddps_weights():
    model, coder = build()
    stock, stock_coder = (copy.deepcopy(each).to(gpu_device()) for each in (model, coder))
    plans = plans_for(model, coder, world(), device_memory=(least := least_together(model, coder, world())))
    assert needed_bytes(*plans) <= least and held_bytes(plans[1]) < weight_bytes(coder) / 4
    model, coder = ElixirModule(model, plans[0]), ElixirModule(coder, plans[1])
    runs = [
        (DistributedDataParallel(stock), stock_coder, adamw(stock.parameters())),
        (model, coder, ElixirOptimizer(model, adamw(model.parameters()))),
    ]
    for each, its_coder, optimizer in runs:
        for step in range(3):
            step_with(its_coder)(each, models.features(step).to(gpu_device())).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(dict(model.state_dict()), stock.state_dict(), check_device=False)
    stats = coder.memory_stats()
    assert stats["uploaded_weight_bytes"] > 0 and stats["misses"] == 0
    assert stats["held_device_bytes"] <= held_bytes(plans[1])


def test_the_budgets_are_shared():
    model, coder = build()
    least = least_together(model, coder)
    with pytest.raises(InfeasibleError):
        plans_for(model, coder, device_memory=least - 1)
    roomy = plans_for(model, coder)
    assert not any(chunk.placement.offloads for plan in roomy for chunk in plan.chunks)
    assert roomy[0].update_room_bytes < weight_bytes(coder) / 2  # Its weights are not among them.
    own, frozen = plans_for(model, coder, device_memory=(budget := needed_bytes(*roomy) - weight_bytes(coder) // 2))
    assert needed_bytes(own, frozen) <= budget and own.predicted.host_bytes == 0 < frozen.predicted.host_bytes
    host_bytes = weight_bytes(coder) // 2
    plans = plans_for(model, coder, device_memory=budget + host_bytes // 2, host_memory=host_bytes)
    assert sum(plan.predicted.host_bytes for plan in plans) <= host_bytes


def test_a_phase_gets_room_and_leaves_the_schedule_alone():
    model, large = models.Stack(), models.features(rows=4096)
    options = {"solver": "greedy", "hardware": "cpu", "phases": [lambda model: model(large)]}
    with pytest.raises(InfeasibleError) as refusal:
        search_together(model, models.features(), device_memory=1, **options)
    assert refusal.value.min_device_bytes > 4 * large.nbytes > least_bytes(model, models.features(), 1, hardware="cpu")
    (plan,) = search_together(model, models.features(), **options)
    assert len(plan.passes) == len(search(model, models.features(), solver="greedy").passes)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_refusals():
    model, coder = build()
    refusals = {
        "requires a gradient": {"frozen": [Coder()]},
        "belongs to another model too": {"frozen": [coder, coder]},
        "never calls the frozen Coder": {"frozen": [coder]},
        "cannot be planned with tensor=": {"frozen": [coder], "microbatches": 2},
    }
    for message, options in refusals.items():
        with pytest.raises(ElixirError, match=message):
            search_together(model, models.features(), **options)


def test_the_search_leaves_no_mark_on_the_step_or_a_phase():
    (model, coder), log = build(), []
    coder.encoder.register_forward_hook(lambda *_: log.append("encoded"))
    step = step_with(coder)
    phases = [lambda model: log.append(model(models.features()))]
    plans_for(model, coder, step_fn=lambda *arguments: log.append("step") or step(*arguments), phases=phases)
    assert log == [] and len(coder.encoder._forward_hooks) == 1 and not coder.encoder._forward_pre_hooks
    torch.testing.assert_close(coder.state_dict(), build()[1].state_dict(), rtol=0, atol=0)
