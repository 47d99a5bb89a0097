"""Which modules of a traced step are its blocks."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torchvision.models import resnet50
from transformers import AlbertConfig, AlbertForMaskedLM, CLIPConfig, CLIPModel

import models
from elixir_planner.tracing.blocks import find_blocks
from elixir_planner.tracing.tracer import trace_step

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


def blocks_of(model, inp, step_fn=None):
    return set(find_blocks(trace_step(model, inp, step_fn, None, False))) - {None}


def _with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))


def test_a_decoder_layer_is_one_block():
    layer = nn.TransformerDecoderLayer(32, 4, 64, batch_first=True)
    inp = torch.randn(2, 8, 32), torch.randn(2, 8, 32)
    assert blocks_of(nn.TransformerDecoder(layer, 3), inp) == {"layers.0", "layers.1", "layers.2"}


def _against_the_base(model, inp):
    loss = model(**inp).loss
    with torch.no_grad(), model.disable_adapter():
        reference = model(**inp).loss
    (loss - reference).backward()


def _three_times(model, inp):
    sum(model(**inp).loss for _ in range(3)).backward()


@pytest.mark.parametrize("step_fn", [_against_the_base, _three_times])
def test_a_model_that_the_step_calls_again_has_the_same_blocks(step_fn):
    model = _with_lora(models.llama())
    once = blocks_of(model, models.tokens())
    assert "base_model.model.model.layers.3" in once and blocks_of(model, models.tokens(), step_fn) == once


class _Towers(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, **inp):
        return self.first(**inp).loss + self.second(**inp).loss


@pytest.mark.parametrize("depths", [(8, 8), (3, 6)])
def test_each_of_two_towers_has_its_layers_as_blocks(depths):
    model = _Towers(*(models.llama(num_hidden_layers=depth) for depth in depths))
    assert {"first.model.layers.0", "second.model.layers.0"} <= blocks_of(model, models.tokens())


def test_a_backbone_of_unlike_stages_that_sees_two_views_is_not_one_block():
    def step_fn(model, images):
        (model(images) - model(images + 1)).square().mean().backward()

    model, images = nn.Sequential(resnet50()), torch.randn(2, 3, 32, 32)
    assert "0.layer3.1" in blocks_of(model, images, step_fn)


def test_both_of_clips_encoders_have_their_layers_as_blocks():
    sizes = _SIZES | {"num_hidden_layers": 4}
    config = CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32, "patch_size": 8})
    inp = {"input_ids": torch.ones(2, 8).long(), "pixel_values": torch.randn(2, 3, 32, 32), "return_loss": True}
    assert {"text_model.encoder.layers.3", "vision_model.encoder.layers.3"} <= blocks_of(CLIPModel(config), inp)


@pytest.mark.parametrize(("depth", "adapted"), [(3, False), (6, True), (12, True)])
def test_a_shared_layer_is_one_block(depth, adapted):
    model = AlbertForMaskedLM(AlbertConfig(vocab_size=96, num_hidden_layers=depth, **_SIZES))
    blocks = blocks_of(_with_lora(model) if adapted else model, models.tokens())
    assert any(name.endswith("albert_layer_groups.0") for name in blocks)


class _WithExperts(models.Residual):
    def __init__(self, count):
        super().__init__()
        self.experts = nn.Sequential(*(models.Residual() for _ in range(count)))

    def forward(self, x):
        return self.experts(super().forward(x))


def test_layers_with_unlike_numbers_of_experts_stay_whole():
    model = models.Stack(0)
    model.blocks = nn.ModuleList(_WithExperts(count) for count in range(10, 22))
    assert blocks_of(model, models.features()) == {*(f"blocks.{index}" for index in range(12)), "head"}
