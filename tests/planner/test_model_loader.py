"""The MODEL argument, in each of its forms."""

import json
import sys

import pytest
import torch

from elixir_planner import ElixirError
from elixir_planner.cli.model_loader import load_model
from elixir_planner.modeling.step import call_model, loss_of

MINE = """
import torch
from torch import nn

def fixed():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].weight = model[1].weight = nn.Parameter(torch.eye(4))
    return model, torch.arange(12.0).view(3, 4)

def sized(batch=1, seq=2):
    return nn.Linear(4, 4), torch.ones(batch, seq, 4)

def reads_its_weights():
    model = nn.Linear(4, 4)
    return model, torch.ones(2, 4) * model.bias[0].item()

def lacks_a_batch():
    return nn.Linear(4, 4)
"""
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def folder(folder_with_mine):
    return folder_with_mine(MINE)


@pytest.mark.parametrize("source", ["mine.py", "mine"])
def test_a_function_gets_the_sizes_or_has_its_batch_resized(source):
    assert load_model(f"{source}:sized", 5, 7, meta=False)[1].shape == (5, 7, 4)
    assert load_model(f"{source}:sized", None, None, meta=False)[1].shape == (1, 2, 4)
    assert load_model(f"{source}:fixed", 5, None, meta=False)[1][:, 0].tolist() == [0, 4, 8, 0, 4]


def test_meta_weights_keep_their_ties_and_leave_the_batch_real():
    model, inp = load_model("mine.py:fixed", None, None, meta=True)
    assert model[0].weight is model[1].weight and model[0].weight.is_meta and not inp.is_meta
    assert not load_model("mine.py:reads_its_weights", None, None, meta=True)[0].weight.is_meta


def test_torchvision_models_come_with_their_own_input_size():
    model, inp = load_model("torchvision:RegNet_Y_400MF", 3, None, meta=True)
    assert inp.shape == (3, 3, 224, 224) and all(parameter.is_meta for parameter in model.parameters())
    model, (images, targets) = load_model("torchvision:ssdlite320_mobilenet_v3_large", 3, None, meta=True)
    assert len(images) == len(targets) == 3 and model.training


@pytest.mark.parametrize(
    "model_type, named, head",
    [
        ("llama", None, "LlamaForCausalLM"),
        ("bert", "BertModel", "BertForMaskedLM"),
        ("bert", "BertForSequenceClassification", None),
        ("bert", "BertForTokenClassification", None),
        ("bert", "BertForQuestionAnswering", None),
        ("vit", None, "ViTForImageClassification"),
    ],
)
def test_a_config_gives_the_right_head_and_labels(folder, model_type, named, head):
    config = {"model_type": model_type, "architectures": named and [named], "vocab_size": 50, **LAYERS}
    (folder / "config.json").write_text(json.dumps(config))
    model, inp = load_model(f"hf:{folder}", 3, None if model_type == "vit" else 8, meta=False)
    assert type(model).__name__ == (head or named)
    assert call_model(model, inp).loss.isfinite() and all(len(tensor) == 3 for tensor in inp.values())


def test_code_that_comes_with_a_config_is_not_run(folder):
    (folder / "custom.py").write_text("open('ran', 'w').close()")
    (folder / "config.json").write_text(json.dumps({"model_type": "odd", "auto_map": {"AutoConfig": "custom.Config"}}))
    with pytest.raises(ElixirError, match="never run"):
        load_model(f"hf:{folder}", None, None, meta=True)
    assert not (folder / "ran").exists()


def test_the_demo_has_a_tied_head_and_a_loss():
    model, inp = load_model("elixir_planner.demo:gpt", 2, 8, meta=False)
    assert model.head.weight is model.tokens.weight and inp["labels"].shape == (2, 8)
    torch.testing.assert_close(loss_of(call_model(model, inp)), torch.tensor(512.0).log(), atol=0.5, rtol=0)


@pytest.mark.parametrize(
    "spec, seq, message",
    [
        ("resnet50", None, "write torchvision:NAME"),
        ("torchvision:resnet5", None, "Did you mean resnet50"),
        ("torchvision:resnet18", 8, "takes images"),
        ("hf:./nowhere", None, "no folder"),
        ("hf:.", None, "no config.json"),
        ("yours.py:model", None, "no file yours.py"),
        ("yours:model", None, "cannot import yours"),
        ("mine.py:size", None, "Did you mean sized"),
        ("mine.py:fixed", 8, "no seq keyword"),
        ("mine.py:lacks_a_batch", None, r"must return \(model, inp\)"),
    ],
)
def test_a_wrong_name_is_explained(spec, seq, message):
    with pytest.raises(ElixirError, match=message):
        load_model(spec, None, seq, meta=True)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ElixirError, match=r"elixir-planner\[transformers\]"):
        load_model("hf:llama", None, None, meta=True)
