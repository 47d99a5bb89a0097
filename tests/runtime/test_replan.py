"""`replan()` in mid-run, against DDP and against a run that keeps its plan."""

from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel

import models
from elixir_planner import ElixirError, InfeasibleError, quantize, search, search_together
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, seed_all
from elixir_runtime.engine.engine import Engine
from parity import adamw, least_bytes, placed, roomiest, thorough, tightest, world
from ranks import on_ranks


def build(frozen=0):
    seed_all(0)
    model = models.Stack(dropout=0.1)
    model.blocks[:frozen].requires_grad_(False)
    return model


def train(model, optimizer, steps, rows=64):
    for step in steps:
        loss = model(models.features(step, rows).to(gpu_device()))
        getattr(model, "backward", torch.Tensor.backward)(loss)
        optimizer.step()
        optimizer.zero_grad()


def start(plain, make_plan=roomiest, **options):
    model = ElixirModule(plain, make_plan(plain, models.features(rows=64), **options))
    return model, ElixirOptimizer(model, adamw(p for p in plain.parameters() if p.requires_grad), max_norm=0.5)


def outcome(model, optimizer):
    return dict(model.state_dict()), optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]


def unbroken(steps, **options):
    model, optimizer = start(build(), **options)
    train(model, optimizer, range(steps))
    return outcome(model, optimizer)


def offloads(plan):
    return any(chunk.placement.offloads for chunk in plan.chunks)


@pytest.mark.parametrize("precision", ["bf16", thorough(None), thorough("fp16")])
@on_ranks(2)
def test_a_smaller_budget_and_back_gives_the_unbroken_run(tmp_path, precision):
    least = least_bytes(build(), models.features(rows=64), world(), precision=precision)
    expected = unbroken(6, precision=precision)
    model, optimizer = start(build(), precision=precision)
    parameters, roomy = list(model.parameters()), model.plan
    train(model, optimizer, range(2))
    assert offloads(model.replan(device_memory=least, solver="greedy", folder=tmp_path))
    assert any(block.mode != "keep" for block in model.plan.blocks) and model.plan.precision == precision
    train(model, optimizer, range(2, 4))
    assert model.memory_stats()["uploaded_weight_bytes"] > 0
    assert not offloads(model.replan(plan=roomy, folder=tmp_path))
    train(model, optimizer, range(4, 6))
    torch.testing.assert_close(outcome(model, optimizer), expected)
    assert all(mine is theirs for mine, theirs in zip(model.parameters(), parameters, strict=True))
    assert list(tmp_path.iterdir()) == []
    assert {parameter.dtype for parameter in model.unwrap().parameters()} == {torch.float32}


@on_ranks(2)
def test_thawing_in_mid_run_follows_ddp(tmp_path):
    def run(wrap, after_thawing):
        plain = build(frozen=2)
        model, optimizer = wrap(plain)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(model, optimizer, range(2))
        scheduler.step()
        plain.requires_grad_(True)
        model = after_thawing(model)
        optimizer.add_param_group({"params": list(plain.blocks[:2].parameters()), "lr": 3e-3})
        train(model, optimizer, range(2, 5))
        return dict((plain if wrap is stock else model).state_dict())

    def stock(plain):
        optimizer = adamw(p for p in plain.to(gpu_device()).parameters() if p.requires_grad)
        optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) and None)
        return DistributedDataParallel(plain), optimizer

    def replanned(model):
        with pytest.raises(ElixirError, match="was frozen when the plan was made.*Call replan"):
            model(models.features())
        assert all(chunk.trainable for chunk in model.replan(folder=tmp_path, solver="greedy").chunks)
        return model

    expected = run(stock, lambda model: DistributedDataParallel(model.module))
    torch.testing.assert_close(run(lambda plain: start(plain, tightest), replanned), expected, check_device=False)


@on_ranks(2)
def test_the_old_plan_carries_on_after_each_refusal(tmp_path):
    expected, roomy = unbroken(4), roomiest(build(), models.features(rows=64))
    other = roomiest(models.Stack(depth=2), models.features())
    model, optimizer = start(build(), placed(mode="recompute+offload"))
    plan, allocate = model.plan, Engine.allocate
    train(model, optimizer, range(1))
    with pytest.raises(InfeasibleError, match="The old plan carries on") as refusal:
        model.replan(device_memory=1)
    assert refusal.value.min_device_bytes > 1
    moved = model.memory_stats()["offloaded_activation_bytes"]
    train(model, optimizer, range(1, 2))
    assert model.memory_stats()["offloaded_activation_bytes"] == 2 * moved > 0

    def fail_on_one_rank(engine):
        if engine.plan == roomy and models.rank() == 1:
            raise torch.OutOfMemoryError("no room")
        allocate(engine)

    with mock.patch.object(Engine, "allocate", fail_on_one_rank):
        with pytest.raises(ElixirError, match="could not start.*no room.*The old plan carries on"):
            model.replan(plan=roomy, folder=tmp_path)
    train(model, optimizer, range(2, 3))
    (tmp_path / "file").touch()
    refusals = {
        "making a folder": {"plan": roomy, "folder": tmp_path / "file"},
        "for another model": {"plan": other},
        "cannot move from or to": {"microbatches": 2, "solver": "greedy"},
        "keeps the number of ranks": {"nproc": 1},
        "cannot tell which batch": {"step_fn": lambda model, inp: model(inp)},
    }
    for message, options in refusals.items():
        with pytest.raises(ElixirError, match=message):
            model.replan(**options)
    model(models.features(3, 64)).backward()
    with pytest.raises(ElixirError, match="has a gradient, which replan.. would lose"):
        model.replan()
    optimizer.step()
    assert model.plan == plan and [path.name for path in tmp_path.iterdir()] == ["file"]
    torch.testing.assert_close(outcome(model, optimizer), expected)


@on_ranks(2)
def test_it_plans_for_the_largest_batch_of_any_rank(tmp_path):
    model, optimizer = start(build())
    with pytest.warns(UserWarning, match="larger than the plan's"):
        train(model, optimizer, range(1), rows=128 + 128 * models.rank())
    train(model, optimizer, range(1))
    assert model.replan(folder=tmp_path, solver="greedy").input_shapes == ((256, 32),)
    assert model.replan(models.features(rows=8), folder=tmp_path).input_shapes == ((8, 32),)


def test_a_frozen_second_adapter_is_a_reference_and_generation_is_prefetched():
    def reference(model):
        model.set_adapter("ref")  # This makes the adapter require a gradient.
        with torch.no_grad():
            logits = model(**models.tokens()).logits
        model.set_adapter("default")
        return logits

    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    plain = get_peft_model(models.llama(), config).eval()
    plain.add_adapter("ref", config)
    expected = reference(plain), plain.generate(input_ids=models.tokens()["input_ids"], max_new_tokens=3)
    model = ElixirModule(plain, placed()(plain, models.tokens()))
    logits, before = reference(model), model.memory_stats()
    tokens = model.generate(input_ids=models.tokens()["input_ids"].to(gpu_device()), max_new_tokens=3)
    torch.testing.assert_close((logits, tokens), expected, check_device=False)
    after = model.memory_stats()
    assert after["misses"] == 0 and after["prefetches"] > before["prefetches"]


def test_clipping_ahead_of_the_step_is_torchs():
    plain = build().eval().to(gpu_device())
    model, optimizer = start(build().eval(), placed())
    optimizer.max_norm, stock = None, adamw(plain.parameters())
    for step, passes in enumerate([1, 2, 1]):
        for number in range(passes):
            batch = models.features(10 * step + number).to(gpu_device())
            plain(batch).backward()
            model(batch).backward()
            expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
            assert expected > 0.05
            torch.testing.assert_close(optimizer.clip_grad_norm_(0.05), expected)
        gradients = {name: parameter.grad for name, parameter in plain.named_parameters()}
        torch.testing.assert_close(model.gradients(), gradients, check_device=False)
        for each in (stock, optimizer):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(dict(model.state_dict()), plain.state_dict(), check_device=False)


def eight_bits(parameters):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters, lr=1e-2, eps=1e-3, min_8bit_size=1024)


def muon_with_adamw(parameters):
    matrices, others = ([p for p in parameters if (p.dim() == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices), adamw(others)]


@pytest.mark.thorough
@pytest.mark.parametrize("make_optimizer", [eight_bits, muon_with_adamw])
def test_other_kinds_of_state_and_token_tiles_carry_on(tmp_path, monkeypatch, make_optimizer):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # bitsandbytes would look for kernels.

    def run(replans):
        seed_all(0)
        plain = models.llama(vocab_size=4096, num_hidden_layers=2)
        inner = make_optimizer(list(plain.parameters()))
        model = ElixirModule(plain, tightest(plain, models.tokens(length=2048), optimizer=inner))
        optimizer, plan = ElixirOptimizer(model, inner), model.plan
        for step in range(4):
            model(**models.tokens(step, length=2048)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if replans and step == 1:
                assert model.replan(solver="greedy", folder=tmp_path).tiled == plan.tiled != ()
        return dict(model.state_dict())

    torch.testing.assert_close(run(True), run(False))


@pytest.mark.thorough
def test_a_quantised_base_carries_on(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # bitsandbytes would look for kernels.

    def run(replans):
        seed_all(0)
        plain = get_peft_model(
            quantize(models.llama(num_hidden_layers=2)).to(gpu_device()), LoraConfig(target_modules="all-linear")
        )
        model = ElixirModule(plain, roomiest(plain, models.tokens()))
        optimizer = ElixirOptimizer(model, adamw(p for p in plain.parameters() if p.requires_grad))
        for step in range(4):
            model(**models.tokens(step)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if replans and step == 1:
                with pytest.raises(InfeasibleError) as refusal:
                    model.replan(device_memory=1, solver="greedy")
                assert offloads(
                    model.replan(device_memory=refusal.value.min_device_bytes, solver="greedy", folder=tmp_path)
                )
        return dict(model.unwrap().state_dict())

    torch.testing.assert_close(run(True), run(False))


def test_every_refusal_says_how_much_host_memory_would_do():
    def net():
        return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))

    x, teacher = torch.ones(4, 256), torch.nn.Linear(256, 256).requires_grad_(False)
    options = {"device_memory": "4MiB", "solver": "greedy", "hardware": "cpu"}

    def together(**host):
        return search_together(net(), x, frozen=[teacher], step_fn=lambda m, x: m(teacher(x)).sum(), **options, **host)

    def alone(**host):
        return search(net(), x, **options, **host)

    def again(**host):
        return ElixirModule(inner := net(), roomiest(inner, x)).replan(x, **options, **host)

    for find in (alone, together, again) if gpu_device().type == "cpu" else (alone, together):  # A GPU has a reserve.
        with pytest.raises(InfeasibleError) as refusal:
            find(host_memory=0)
        assert refusal.value.min_host_bytes > 0
        find(host_memory=refusal.value.min_host_bytes)
