"""When the search tiles, and what it says about the peak and the throughput."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import models
from elixir_planner import ElixirError, InfeasibleError, Plan, search
from elixir_planner.api import prepare
from elixir_planner.report.explain import explain
from elixir_planner.report.page import render_page
from elixir_planner.solver import config
from parity import least_bytes

CLASSES, WIDTH = 65536, 1024
HARDWARE = {"hardware": "h100", "host_memory": "256GiB", "precision": "bf16"}
OPTIONS = {**HARDWARE, "solver": "greedy"}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 8 * WIDTH), nn.GELU(), nn.Linear(8 * WIDTH, WIDTH))

    def forward(self, x):
        return x + self.mlp(x.cumsum(1))


class Writer(nn.Module):
    """Returns its loss and its logits."""

    def __init__(self, classes=CLASSES):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(classes, WIDTH), nn.Sequential(Layer(), Layer())
        self.words = nn.Linear(WIDTH, classes)

    def forward(self, ids):
        logits = self.words(self.layers(self.embedding(ids)))
        return cross_entropy(logits.float().flatten(0, 1), ids.flatten()), logits


def job(tokens, classes=CLASSES):
    with torch.device("meta"):
        model = Writer(classes)
    return model, torch.zeros(2, tokens // 2, dtype=torch.int64)


@pytest.fixture
def traces(monkeypatch):
    made, trace_step = [], config.trace_step
    monkeypatch.setattr(config, "trace_step", lambda *a, **k: made.append(1) or trace_step(*a, **k))
    return made


def test_a_plan_with_room_and_a_short_sample_cost_no_second_trace(traces):
    assert not search(*job(8192), **OPTIONS).tiled
    least_bytes(*job(1024), 1, **OPTIONS)
    assert len(traces) == 2


def test_the_head_is_tiled_where_that_is_faster_and_the_plan_says_so(tmp_path):
    options = {**OPTIONS, "device_memory": least_bytes(*job(16384), 1, tile=False, **OPTIONS)}
    plan, untiled = search(*job(16384), **options), search(*job(16384), tile=False, **options)
    assert [(each.name, each.kind) for each in plan.tiled] == [("words", "head")] and not untiled.tiled
    assert plan.predicted.step_seconds < 0.98 * untiled.predicted.step_seconds
    assert "In token tiles: words with its loss" in str(plan) and "Token tiles shorten the step" in str(plan)
    assert "words" not in [block.name for block in plan.blocks]
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json").tiled == plan.tiled


def test_the_least_budget_is_true_with_tiles():
    model, inp = job(131072, classes=4096)
    least = least_bytes(model, inp, 1, **OPTIONS)
    plan = search(model, inp, device_memory=least, **OPTIONS)
    assert [each.name for each in plan.tiled] == ["words", "layers.0.mlp", "layers.1.mlp"]
    assert "No plan fits without token tiles." in plan.notes
    with pytest.raises(InfeasibleError):
        search(model, inp, device_memory=least - 1, **OPTIONS)
    assert least_bytes(model, inp, 1, tile=False, **OPTIONS) > 2 * least


def test_the_hosts_work_for_each_tile_is_priced_in_both_passes():
    def extra_launches(tokens):
        trace, by_phase = prepare(*job(tokens, classes=64), 1, tile=True, **HARDWARE)[0].trace, Counter()
        for op in trace.ops:
            by_phase[trace.passes[op.pass_index][0]] += op.extra_launches
        return by_phase

    few, many = extra_launches(64), extra_launches(131072)  # Three tiles, and eight.
    assert many["backward"] / 8 == few["backward"] / 3 > 0
    assert many["forward"] > few["forward"] > few["backward"]


def test_without_recomputation_only_the_head_is_tiled():
    assert [each.kind for each in search(*job(64), tile=True, recompute=False, **OPTIONS).tiled] == ["head"]


def test_a_step_that_reads_its_logits_is_not_tiled():
    def step(model, ids):
        loss, logits = model(ids)
        return loss + logits.float().square().mean()

    options = {**OPTIONS, "step_fn": step}
    plan = search(*job(8192), device_memory=least_bytes(*job(8192), 1, **options), **options)
    assert "head" not in [each.kind for each in plan.tiled]


def test_the_output_of_the_step_before_is_counted_only_if_the_loop_holds_it():
    held = search(*job(8192), tile=True, recompute=False, **OPTIONS)
    dropped = search(*job(8192), tile=True, recompute=False, step_fn=lambda model, ids: model(ids)[0], **OPTIONS)
    sizes = {each.origin: each.size_bytes for each in held.peak_tensors}
    assert sizes["the output of the step before"] == 2 * (CLASSES * WIDTH + CLASSES + 8192 * WIDTH)
    assert "the output of the step before" not in [each.origin for each in dropped.peak_tensors]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"tile": "yes"}, "tile must be"),
        ({"tile": True, "microbatches": 2}, "does not work with"),
        ({"tile": True}, "nothing"),
    ],
)
def test_refusals(options, text):
    with pytest.raises(ElixirError, match=text):
        search(nn.Linear(32, 4), models.features(), **options)


def test_the_refusal_and_the_explanation_name_the_logits():
    model, inp = job(8192)
    with pytest.raises(InfeasibleError, match=r"the top level.*float32 \[8192, 65536\]"):
        search(model, inp, device_memory="2GiB", tile=False, **OPTIONS)
    plan = search(model, inp, **OPTIONS)
    assert 0.9 < sum(each.size_bytes for each in plan.peak_tensors) / max(plan.predicted.activation_bytes) <= 1
    for text in (explain(plan), render_page(plan)):
        assert "words, kept after backward" in text and "bfloat16 [8192, 65536]" in text


@pytest.mark.parametrize("options", [{"nproc": 2, "accumulation": 3}, {"nproc": 6, "microbatches": 2}])
def test_tokens_a_second(options):
    plan = search(*job(512), **options, **OPTIONS)
    assert f"{6 * 512 / plan.predicted.step_seconds:,.0f} tokens a second" in explain(plan)


def test_samples_a_second():
    plan = search(models.Stack(), models.features(), **OPTIONS)
    assert f"{8 / plan.predicted.step_seconds:,.0f} samples a second" in explain(plan)


def test_the_refusal_names_a_key_value_cache():
    with torch.device("meta"):
        model = models.llama(hidden_size=1024, num_hidden_layers=3, num_key_value_heads=4)
    with pytest.raises(InfeasibleError, match="use_cache=False.* 384.00 MiB"):
        search(model, models.tokens(length=16384), device_memory="1GiB", tile=False, **OPTIONS)


QWEN = {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "use_cache": False}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shape", "tokens", "hardware", "host_memory"),
    [(QWEN, 32768, "rtx4090", "128GiB"), (QWEN, 131072, "h100", "256GiB"), (LLAMA, 524288, "h100", "1TiB")],
)
def test_long_context(shape, tokens, hardware, host_memory):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape, max_position_embeddings=tokens))
    inp = models.tokens(rows=1, length=tokens)
    assert search(model, inp, precision="bf16", hardware=hardware, host_memory=host_memory).tiled
