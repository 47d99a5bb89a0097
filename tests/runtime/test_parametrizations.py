"""Models that wrap, mask or swap their weights inside forward."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import models
from elixir_planner import ElixirError, search
from parity import ROUTES, Averaged, compare, placed, plain_loop, thorough, tightest
from ranks import on_ranks

_batch = partial(models.features, rows=512)


def _experts_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, num_local_experts=4)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    return get_peft_model(MixtralForCausalLM(config), lora)


@on_ranks(2)
def test_lora_on_packed_experts():
    plans = (tightest, placed(mode="recompute"))
    *_, model = compare(_experts_with_lora, plain_loop(models.tokens, steps=2), models.tokens(), plans)
    assert any(block.mode == "recompute" and ".layers." in block.name for block in model.plan.blocks)


class _Halving(nn.Module):
    def forward(self, weight):
        return weight / 2


class _Invertible(_Halving):
    def right_inverse(self, weight):
        return weight * 2


def _parametrized(layer, x):
    parametrize.register_parametrization(layer, "weight", _Halving())
    try:
        return layer(x)
    finally:
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)


def _rewritten(layer, x):
    """Registering doubles the stored weight, and removing halves it."""
    parametrize.register_parametrization(layer, "weight", _Invertible())
    output = layer(x)
    parametrize.remove_parametrizations(layer, "weight")
    return output


def _pruned_for_good(layer, x):
    prune.l1_unstructured(layer, "weight", 0.25)
    prune.remove(layer, "weight")
    return layer(x)


def _swapped(layer, x):
    return torch.func.functional_call(layer, {"weight": layer.weight.tanh()}, x)


class _Wrapping(models.Residual):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return x + self.down(self.call(self.up, self.norm(x)).tanh())


def _stack(call, trainable=True):
    model = models.Stack()
    model.blocks = nn.ModuleList(_Wrapping(call) for _ in range(3))
    for block in model.blocks:
        block.up.weight.requires_grad_(trainable)
    return model


@pytest.mark.parametrize(
    "call, trainable",
    [(_parametrized, False), thorough(_rewritten, False), (_swapped, True), thorough(_pruned_for_good, True)],
)
@on_ranks(2)
def test_a_block_that_wraps_its_weight_in_forward(call, trainable):
    compare(partial(_stack, call, trainable), plain_loop(_batch), _batch(), (placed(ROUTES["resident"]), tightest))


@on_ranks(1)
def test_parametrizing_a_trainable_weight_in_forward_works_on_one_rank_and_is_refused_on_more():
    build = partial(_stack, _parametrized)
    compare(build, plain_loop(_batch), _batch(), (placed(ROUTES["resident"]), tightest), reference=Averaged)
    with pytest.raises(ElixirError, match=r"set_\(\) on the trainable blocks.0.up.weight.*before search"):
        search(build(), _batch(), 2, hardware="cpu")


class _SwappingBlocks(models.Stack):
    def forward(self, x):
        for block in self.blocks:
            x = torch.func.functional_call(block, {name: 2 * p for name, p in block.named_parameters()}, x)
        return self.head(x).square().mean()


def _pruned():
    model = models.Stack()
    for block in model.blocks:
        prune.l1_unstructured(block.up, "weight", 0.5)
    return model


@pytest.mark.parametrize("build", [_SwappingBlocks, thorough(_pruned)])
@on_ranks(2)
def test_recomputing_a_block_whose_weights_are_swapped_or_pruned(build):
    (model,) = compare(build, plain_loop(_batch), _batch(), [placed(mode="recompute")])
    assert any(block.mode == "recompute" for block in model.plan.blocks)
