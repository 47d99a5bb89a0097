"""`train_step` gives the weights of the ordinary loop, and moves each chunk once for a group of micro-batches."""

import gc
import math
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import models
from elixir_planner import ElixirError, Hardware, search
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, seed_all
from parity import OFFLOADED, ROUTES, Averaged, by_turns, compare, placed, sgd, thorough, world, wrap
from ranks import on_ranks
from train_steps import in_groups, own_loss, ragged_features, ragged_tokens, steps_of, take_step


def _stats(model, *keys):
    return tuple(model.memory_stats()[key] for key in keys)


@pytest.mark.parametrize("max_norm", [None, thorough(0.05)])
@on_ranks(1, 2, 3)
def test_every_placement_gives_the_loops_weights(max_norm):
    plans = [in_groups(placement) for placement in ROUTES.values()]
    for model in compare(models.Stack, steps_of(), plans=plans, max_norm=max_norm):
        offloads = model.plan.chunks[0].placement.offloads
        # The first step has a probe and two groups. Its last pass only rehearses the early updates.
        early_updates = 2 * len(model.plan.chunks) if offloads and max_norm is None else 0
        assert _stats(model, "groups", "misses", "late_reductions", "early_updates") == (6, 0, 0, early_updates)


@pytest.mark.parametrize("mode", ["recompute", "offload", "recompute+offload"])
@on_ranks(2)
def test_every_mode_of_a_block_gives_the_loops_weights(mode):
    batch, turns = lambda number: models.features(number, rows=64 - number % 3), by_turns(*ROUTES.values())
    (model,) = compare(models.Stack, steps_of(batch), batch(0), plans=[in_groups(turns, mode)])
    groups, misses, moved = _stats(model, "groups", "misses", "offloaded_activation_bytes")
    assert (groups, misses) == (6, 0)
    if "offload" in mode:  # The host has room for each micro-batch of a group.
        assert moved > 0.95 * 15 * sum(block.host_bytes for block in model.plan.blocks) / 3


@on_ranks(1, 2)
def test_weights_and_gradients_move_once_for_each_group():
    def moved(size):
        model, optimizer = wrap(partial(models.Stack, 8), in_groups(size=size), max_norm=1.0)
        counts = []
        for _ in range(3):
            model.train_step([ragged_features(number) for number in range(8)], optimizer)
            counts.append(torch.tensor(_stats(model, "uploaded_weight_bytes", "offloaded_gradient_bytes")))
        return (counts[2] - counts[1]).tolist(), sum(chunk.size_bytes for chunk in model.plan.chunks) // world()

    for size, groups in ((1, 8), (2, 4), (8, 1)):
        (uploaded, downloaded), shard_bytes = moved(size)
        assert downloaded == groups * shard_bytes
        assert groups * shard_bytes < uploaded <= 2 * groups * shard_bytes  # Once in forward and once in backward.


def _checkpointed_llama():
    model = models.llama(use_cache=False)
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return model


_LANGUAGE_MODELS = {
    "llama": models.llama,
    "tied gpt2": partial(models.gpt2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "own checkpoints": _checkpointed_llama,
}


@pytest.mark.parametrize("name", _LANGUAGE_MODELS)
@on_ranks(2)
def test_language_models_with_batches_of_different_lengths(name):
    mode = "keep" if name == "own checkpoints" else "recompute"
    plans = [in_groups(mode=mode)]
    (model,) = compare(_LANGUAGE_MODELS[name], steps_of(ragged_tokens, steps=2), models.tokens(), plans=plans)
    groups, misses, late = _stats(model, "groups", "misses", "late_reductions")
    assert groups >= 3 and (misses, late) == (0, 0)


@on_ranks(2)
def test_micro_batches_and_ranks_that_skip_different_blocks():
    def batch(number):
        skipped = (number + models.rank()) % 5
        return {"x": ragged_features(number), "path": [index for index in range(4) if index != skipped]}

    (model,) = compare(models.Routed, steps_of(batch), plans=[in_groups()], reference=Averaged)
    assert _stats(model, "groups", "misses") == (6, 0)


@on_ranks(2)
def test_a_loss_that_calls_the_model_twice_under_autocast_and_no_grad():
    def loss_fn(model, batch):
        with torch.no_grad():
            target = model(batch.flip(1))
        with torch.autocast(gpu_device().type, torch.bfloat16):
            return (model(batch).float() - 0.5 * target).square()

    def loop(run):
        steps_of(loss_fn=loss_fn, count=4, steps=2)(run)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled(gpu_device().type)

    plans = [in_groups(ROUTES["sharded"], size=4)]
    (model,) = compare(models.Stack, loop, plans=plans, optimizer=sgd, reference=Averaged, step_fn=loss_fn)
    assert _stats(model, "groups", "misses") == (2, 0)


class _Noisy(models.Stack):
    """Its own checkpoints note the generator's state before a block waits for its turn."""

    def __init__(self, checkpoints):
        super().__init__(dropout=0.5)
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(x).square().mean()


@on_ranks(1)
def test_dropout_differs_between_micro_batches_and_steps_and_is_repeated_in_backward():
    def run(checkpoints, mode):
        model, optimizer = wrap(partial(_Noisy, checkpoints), in_groups(mode=mode, size=4), optimizer=sgd)
        seed_all(1)
        losses = [model.train_step([models.features()] * 4, optimizer) for _ in range(3)]
        assert _stats(model, "groups") == (3,)
        return torch.cat(losses), dict(model.state_dict())

    kept = run(False, "keep")
    torch.testing.assert_close(run(True, "keep"), kept)
    torch.testing.assert_close(run(False, "recompute"), kept)
    model, optimizer = wrap(partial(_Noisy, False), in_groups(size=4), optimizer=partial(torch.optim.SGD, lr=0.0))
    losses = torch.cat([model.train_step([models.features()] * 4, optimizer) for _ in range(3)])
    assert len(losses.unique()) == 12


@on_ranks(1)
def test_a_step_without_dropout_leaves_the_generators_alone():
    model, optimizer = wrap(models.Stack, in_groups())
    before = torch.get_rng_state()
    model.train_step([ragged_features(number) for number in range(6)], optimizer)
    assert torch.equal(torch.get_rng_state(), before) and _stats(model, "groups") == (2,)


@on_ranks(2)
def test_fp32_gradients_are_summed_in_fp32_within_a_group():
    def gradients(size):
        options = {"precision": "bf16", "gradient_dtype": "fp32", "optimizer": sgd, "max_norm": math.inf}
        model, optimizer = wrap(models.Stack, in_groups(size=size), **options)
        seen = []
        optimizer.optimizer.register_step_pre_hook(lambda *_: seen.append(model.gradients()))
        model.train_step([ragged_features(number) for number in range(8)], optimizer)
        assert _stats(model, "groups") == (int(size > 1),)
        return seen

    torch.testing.assert_close(gradients(8), gradients(1), rtol=1e-5, atol=1e-8)


@on_ranks(1)
def test_fp16_is_scaled_as_in_the_loop():
    def weights(size):
        model, optimizer = wrap(models.Stack, in_groups(size=size), optimizer=sgd, precision="fp16")
        for _ in range(2):
            model.train_step([ragged_features(number) for number in range(4)], optimizer)
        assert _stats(model, "groups", "early_updates") == (2 * (size > 1), 0)
        return dict(model.state_dict())

    torch.testing.assert_close(weights(4), weights(1), rtol=1e-3, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{"tile": True}, {"tile": True, "compile": True}], ids=str)
@on_ranks(2)
def test_a_searched_plan_groups_and_its_head_keeps_no_gradient(options):
    def searched(model, inp, **given):
        slow_link = replace(Hardware.load("rtx4090"), link_bandwidth=1e6)  # Or so small a model gains too little.
        options = {"accumulation": 4, "train_step": True, "zero": 3, "hardware": slow_link, "solver": "greedy"}
        return search(model, inp, world(), **options, **given)

    loop = steps_of(ragged_tokens, count=4)
    (model,) = compare(partial(models.llama, use_cache=False), loop, models.tokens(), plans=[searched], **options)
    assert model.plan.group_size == 4 and model.plan.tiled[0].recomputes
    assert _stats(model, "groups", "misses") == (3, 0)


@on_ranks(2)
def test_the_ordinary_loop_runs_under_a_plan_for_groups():
    (model,) = compare(models.Stack, plans=[in_groups()])
    assert _stats(model, "groups", "early_updates", "misses") == (0, 0, 0)


@on_ranks(2)
def test_ranks_may_have_different_numbers_of_micro_batches():
    def loop(run):
        for step in range(2):
            take_step(run, [ragged_features(4 * step + number) for number in range(2 + models.rank())])

    compare(models.Stack, loop, plans=[in_groups()], reference=Averaged)


@on_ranks(2)
def test_a_mesh_runs_its_batches_one_after_the_other():
    def pipelined(model, inp, **options):
        return search(model, inp, 2, pipeline=2, microbatches=2, train_step=True, solver="greedy", **options)

    batches = [torch.randn(8, 32, generator=torch.Generator().manual_seed(seed)) for seed in range(3)]
    model, optimizer = wrap(models.Stack, pipelined, models.features(), optimizer=sgd)
    seed_all(0)
    plain = models.Stack()
    expected = torch.stack([plain(batch) for batch in batches])
    expected.mean().backward()
    sgd(plain.parameters()).step()
    torch.testing.assert_close(model.train_step(batches, optimizer).cpu(), expected.detach())
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("failing", [thorough(0), 2, thorough(4)])
@on_ranks(2)
def test_a_step_can_be_tried_again_after_a_failure_on_one_rank(where, failing):
    def fail(*_):
        raise KeyError("bad sample")

    def loss_fn(model, batch):
        x, is_bad = batch
        with torch.autocast(gpu_device().type, enabled=False), torch.enable_grad():
            loss = model(x[:, : 31 if is_bad and where == "forward" else 32])
        if is_bad:
            loss.register_hook(fail)
        return loss

    def loop(run):
        for step in range(2):
            if run.is_elixir:
                bad = [(ragged_features(n), n == failing and models.rank() == 1) for n in range(5)]
                with pytest.raises(KeyError if (where, models.rank()) == ("backward", 1) else RuntimeError):
                    run.model.train_step(bad, run.optimizer, loss_fn)
                assert all(parameter.grad is None for parameter in run.model.parameters())
            take_step(run, [(ragged_features(step + number), False) for number in range(5)], loss_fn)

    (model,) = compare(models.Stack, loop, plans=[in_groups()], max_norm=1.0)
    assert _stats(model, "groups")[0] >= 4


class _OwnStep(models.Stack):
    def train_step(self, batch):
        return "the model's own"


def test_bad_arguments_are_refused_and_the_models_own_method_wins():
    model, optimizer = wrap(models.Stack, placed(OFFLOADED))
    _, foreign = wrap(models.Stack, placed(OFFLOADED))
    batch = models.features()
    for arguments, message in [
        ((batch, optimizer), r"Pass \[batch\]"),
        (({"x": batch}, optimizer), r"Pass \[batch\]"),
        (([], optimizer), "no batches"),
        (([batch], optimizer.optimizer), "needs an ElixirOptimizer"),
        (([batch], foreign), "of this model"),
        (([batch], optimizer, nn.functional), "loss_fn must be a function"),
        (([batch], optimizer, lambda model, batch: own_loss(model, batch).expand(2)), r"shape \(2,\)"),
    ]:
        with pytest.raises(ElixirError, match=message):
            model.train_step(*arguments)
    with torch.no_grad(), pytest.raises(ElixirError, match="no_grad"):
        model.train_step([batch], optimizer)
    with pytest.raises(ElixirError, match="train_step must be True or False"):
        search(models.Stack(), batch, train_step=own_loss)
    own = ElixirModule(inner := _OwnStep(), model.plan)
    assert own.train_step(batch) == "the model's own"
    assert ElixirModule.train_step(own, iter([batch]), ElixirOptimizer(own, sgd(inner.parameters()))).shape == (1,)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_group_runs_without_the_garbage_collector_and_leaves_it_as_it_was(was_enabled, monkeypatch):
    model, optimizer = wrap(models.Stack, in_groups(size=4))
    batches, seen, backward = [ragged_features(number) for number in range(4)], [], ElixirModule.backward
    model.train_step(batches, optimizer)
    monkeypatch.setattr(ElixirModule, "backward", lambda *args: seen.append(gc.isenabled()) or backward(*args))
    (gc.enable if was_enabled else gc.disable)()
    try:
        model.train_step(batches, optimizer)
        assert seen == [False] and gc.isenabled() == was_enabled
    finally:
        gc.enable()


_GARBAGE = weakref.WeakSet()


class _Cycle:
    def __init__(self):
        self.itself = self
        _GARBAGE.add(self)


@pytest.mark.parametrize("mode", ["keep", "recompute"])
def test_a_group_holds_no_more_reference_cycles_than_one_forward_computation_makes(mode):
    """A custom operator makes them, since the step's own code may not change anything that outlasts it."""
    counts = []

    @torch.library.custom_op(f"test_cycles_{mode}::make", mutates_args=())
    def make(x: torch.Tensor) -> torch.Tensor:
        _Cycle()
        counts.append(len(_GARBAGE))
        return x.clone()

    make.register_fake(torch.empty_like)
    make.register_autograd(lambda _, grad: grad)
    model, optimizer = wrap(lambda: _calling(make), in_groups(mode=mode, size=4))
    for _ in range(3):
        counts.clear()
        model.train_step([ragged_features(number) for number in range(8)], optimizer)
    assert model.memory_stats()["groups"] >= 4
    assert max(counts) == 4 * len(model.module.blocks)


def _calling(operator):
    model = models.Stack()
    for block in model.blocks:
        block.norm.register_forward_hook(lambda _, __, output: operator(output))
    return model
