"""A chunk is fetched while the block before it computes, also if that block's own weights never move."""

import gc
import re
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import BartConfig, BartForConditionalGeneration

import models
from elixir_planner.api import prepare
from elixir_planner.plan.placement import Placement
from elixir_planner.solver.chunking import cut_chunks
from elixir_planner.solver.space import Assignment, SearchSpace
from elixir_runtime import ElixirModule, gpu_device
from parity import OFFLOADED, Averaged, compare, placed, plain_loop, wrap
from ranks import on_ranks

DEPTH = 14  # With fewer, a block would be cut into several chunks.


def _alternating(chunk):
    """The blocks with even numbers are persistent."""
    is_even = any(re.match(r"blocks\.\d*[02468]\.", member.name) for member in chunk.members)
    return Placement(0) if is_even else OFFLOADED


class Checkpointed(models.Stack):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x).square().mean()


def _partly_frozen():
    model = models.Stack(DEPTH)
    model.blocks[2::2].requires_grad_(False)
    return model


def _fetches_before_blocks(model):
    """Runs a step. For each persistent block's forward and backward, how many fetches had been issued within it."""
    seen, weights = {}, model._engine.weights
    weights.fetch = fetch = mock.Mock(wraps=weights.fetch)

    def count():
        return sum(call.args[0].placement.offloads for call in fetch.call_args_list)

    class Note(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, number):
            ctx.number = number
            seen.setdefault(("forward", number), count())
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            seen.setdefault(("backward", ctx.number), count())
            return grad, None

    for number, block in list(enumerate(model.module.blocks))[::2]:
        block.down.register_forward_hook(lambda _, __, out, number=number: Note.apply(out, number))
    model(models.features().to(gpu_device())).backward()
    return seen


def _scheduled(plan, phase, number):
    """How many fetches of chunks that move the schedule has before the block's segment."""
    name, count = f"blocks.{number}.up.weight", 0
    (chunk,) = [at for at, each in enumerate(plan.chunks) if name in [member.name for member in each.members]]
    for each in plan.passes:
        for action in each.actions:
            count += action.kind == "fetch" and plan.chunks[action.index].placement.offloads
            if action.kind == "compute" and each.phase == phase and chunk in each.stages[action.index].uses:
                return count


@pytest.mark.parametrize("build", [partial(models.Stack, DEPTH), _partly_frozen, partial(Checkpointed, DEPTH)])
@on_ranks(1, 2)
def test_a_persistent_block_starts_after_the_fetches_that_the_schedule_has_before_it(build):
    model, _ = wrap(build, placed(_alternating))
    seen = _fetches_before_blocks(model)
    assert len(seen) == DEPTH
    assert not [key for key, count in seen.items() if count < _scheduled(model.plan, *key)]
    assert model.memory_stats()["misses"] == model.memory_stats()["late_reductions"] == 0


@on_ranks(1, 2)
def test_ranks_that_take_blocks_in_other_orders_get_the_right_gradients():
    def batch(step):
        return {"x": models.features(step), "path": [[4, 2, 0, 1], [0, 0, 5, 4, 3], [2]][(step + models.rank()) % 3]}

    plans, sample = [placed(_alternating)], models.features()
    compare(partial(models.Routed, 6), plain_loop(batch), sample, plans, reference=Averaged)


def _bart():
    sizes = {"d_model": 16, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_position_embeddings": 32}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    return BartForConditionalGeneration(BartConfig(vocab_size=128, use_cache=False, **sizes, **heads)).train()


def test_a_block_whose_backward_touches_no_chunk_does_not_move_the_pass_on():
    """The decoder's embedding is tied, so its gradient arrives only with the encoder's, at the very end."""
    model, batch = _bart(), {key: value.to(gpu_device()) for key, value in models.tokens().items()}
    workload, budget = prepare(model, models.tokens(), 1, tile=True)
    chunks = cut_chunks(workload, workload.weight_bytes // 3)
    space = SearchSpace(workload, chunks, 1, lambda chunk: [OFFLOADED if chunk is chunks[-1] else Placement(0)])
    model = ElixirModule(model, space.plan(Assignment((0,) * len(chunks), dict.fromkeys(space.modes, "keep")), budget))
    model(**batch).loss.backward()
    assert model.memory_stats()["misses"] == model.memory_stats()["late_reductions"] == 0


def test_a_loss_that_is_still_held_does_not_keep_the_engine_alive():
    model, optimizer = wrap(partial(models.Stack, DEPTH), placed(_alternating))
    engine, loss = weakref.ref(model._engine), model(models.features().to(gpu_device()))
    loss.backward()
    del model, optimizer
    gc.collect()
    assert engine() is None and loss.grad_fn is not None


class Staged(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(*models.Stack(DEPTH).blocks), models.Stack(2)
        self.encoder.compile(backend="aot_eager", fullgraph=True)

    def forward(self, x):
        return self.decoder(self.encoder(x))


@on_ranks(1)
def test_persistent_blocks_can_lie_inside_one_graph():
    def placement(chunk):
        return Placement(0) if any(member.name.startswith("encoder") for member in chunk.members) else OFFLOADED

    (model,) = compare(Staged, plans=[placed(placement)])
    assert any(segment.first_block.startswith("encoder.") for segment in model.plan.passes[0].stages)
