"""LoRA on a quantised base, against the libraries' own layers under DDP."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import models
from elixir_planner import ElixirError, quantize, search
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, load_checkpoint, save_checkpoint, seed_all
from elixir_runtime.engine import lazy_tensor
from parity import Averaged, adamw, compare, placed, roomiest, sgd, thorough, tightest, world, wrap
from peak_memory import within
from ranks import on_ranks, run_ranks
from resumable import assert_same

bnb, peft, transformers = map(pytest.importorskip, ("bitsandbytes", "peft", "transformers"))


def _llama():
    return models.llama(hidden_size=64, num_hidden_layers=2, attention_bias=True)


def _with_lora(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)).train()


def _qlora(method):
    """Every rank has the same base, since DDP does not copy what is kept beside a weight."""
    seed_all(0)
    base = _llama()
    if method.startswith("torchao"):
        ao = pytest.importorskip("torchao.quantization")
        for layer in (layer for layer in base.model.layers.modules() if isinstance(layer, nn.Linear)):
            if method == "torchao nf4":
                layer.weight = nn.Parameter(ao.to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
            else:
                ao.quantize_(layer, ao.Int8WeightOnlyConfig())
        return _with_own_adapters(base)
    return _with_lora(quantize(base, method).to(gpu_device()))


class _Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def _with_own_adapters(base):
    base.requires_grad_(False)
    for name, layer in list(base.model.layers.named_modules()):
        if isinstance(layer, nn.Linear):
            base.model.layers.set_submodule(name, _Adapted(layer))
    return base


class _AveragedOnly(Averaged):
    def __init__(self, module):
        nn.Module.__init__(self)
        self.module = module


def _loop(run, steps):
    for step in range(steps):
        loss = run(models.tokens(step))
        loss.backward()
        run.see(loss)
        run.see_gradients()
        run.optimizer.step()
        run.optimizer.zero_grad()


def _moved_to_the_device(model):
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear8bitLt):  # Moving the model would leave its scales behind.
            layer.weight = layer.weight.to(gpu_device())
    return model.to(gpu_device())


def _recomputed(model, inp, **options):
    return placed(mode="recompute")(model, inp, **options)


@pytest.mark.parametrize(
    ("method", "make_plan"),
    [
        ("nf4", tightest),
        thorough("int8", _recomputed),
        thorough("torchao int8", _recomputed),
        thorough("torchao nf4", tightest),
        thorough("nf4", roomiest),
    ],
)
@on_ranks(1, 2, 3)
def test_it_equals_the_librarys_own_layers(method, make_plan):
    # Three ranks round their sum in an order of their own. bitsandbytes' int8 layers round their input on a GPU, which
    # makes much of an adapter's last bit, so there only the first step starts from equal weights.
    loop = partial(_loop, steps=1 if method == "int8" and world() == 3 and gpu_device().type == "cuda" else 3)
    (model,) = compare(partial(_qlora, method), loop, models.tokens(), [make_plan], sgd, reference=_AveragedOnly)
    packed = [chunk for chunk in model.plan.chunks if chunk.dtype == "uint8"]
    assert sum(len(chunk.members) for chunk in packed) == 14
    assert make_plan is roomiest or model.memory_stats()["uploaded_weight_bytes"] > 0

    seed_all(0)
    fresh, unwrapped = _qlora(method), _moved_to_the_device(model.unwrap())
    fresh.load_state_dict({name: p for name, p in unwrapped.named_parameters() if p.requires_grad}, strict=False)
    batch = {key: value.to(gpu_device()) for key, value in models.tokens().items()}
    assert_same(unwrapped(**batch).loss, fresh.to(gpu_device())(**batch).loss)


@pytest.mark.parametrize("method", ["nf4", "int8", "torchao int8"])
@on_ranks(1)
def test_a_streamed_weights_parts_are_viewed_without_interception(method):
    model, _ = wrap(partial(_qlora, method), placed(), models.tokens(), sgd)
    with mock.patch.object(lazy_tensor, "_view", wraps=lazy_tensor._view) as view:
        model(**models.tokens()).loss.backward()
    viewed = {call.args[1][0].source.dtype for call in view.call_args_list if "detach" not in str(call.args[0])}
    assert viewed == {torch.float32} and any(chunk.dtype == "uint8" for chunk in model.plan.chunks)


def _prepared(method):
    """The recipe of QLoRA: a 16-bit model whose other weights become fp32, with checkpointed layers."""
    seed_all(0)
    base = quantize(_llama().bfloat16(), method).to(gpu_device())
    base.config.use_cache = False
    return _with_lora(peft.prepare_model_for_kbit_training(base))


@pytest.mark.thorough
@pytest.mark.parametrize(("method", "autocasts"), [("nf4", True), ("int8", True), ("nf4", False)])
@on_ranks(1)
def test_it_computes_in_the_librarys_dtypes(method, autocasts):
    def loop(run):
        with torch.autocast(gpu_device().type, torch.bfloat16, enabled=autocasts):
            loss = run(models.tokens(rows=4, length=512))  # For fewer tokens, a GPU takes another kernel.
        loss.backward()
        run.see(loss)
        run.see_gradients()

    compare(partial(_prepared, method), loop, models.tokens(), [placed()], sgd, reference=_AveragedOnly)


def test_the_plan_counts_what_int8_kernels_take_for_each_token():
    def peak_bytes(method):
        with torch.device("meta"):
            net = nn.Sequential(quantize(nn.Sequential(nn.Linear(64, 1024)), method), nn.AdaptiveAvgPool1d(1))
            net.append(nn.Linear(1, 1))
        return max(roomiest(net, torch.ones(4096, 64), hardware="cpu").predicted.activation_bytes)

    assert peak_bytes("int8") - peak_bytes("nf4") > 4096 * 1024 * torch.int32.itemsize


class _Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.base = nn.Linear(32, 2048), nn.Sequential(nn.Linear(2048, 8192), nn.Linear(8192, 2048))

    def forward(self, x):
        return self.base(self.first(x)).float().square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["nf4", "int8"])
@on_ranks(1)
def test_streamed_layers_fit_their_plan_and_equal_the_librarys_on_a_gpu(method):
    """With so many tokens, what the kernels take decides the peak. The weights are quantised on the GPU."""
    with torch.device("meta"):
        net = _Wide().bfloat16()
        quantize(net.base.requires_grad_(False), method)
    batch = models.features(rows=16384).bfloat16()
    with within(plan := placed()(net, batch)):
        model = ElixirModule(net, plan)
        (loss := model(batch)).backward()
    gradients = model.gradients()
    assert model.memory_stats()["uploaded_weight_bytes"] > 0
    plain = _moved_to_the_device(model.unwrap())
    (expected := plain(batch.to(gpu_device()))).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients["first.weight"].bfloat16(), plain.first.weight.grad.cpu())


def _config(method):
    if method == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)


@pytest.mark.parametrize("method", ["nf4", thorough("int8")])
def test_weights_are_quantised_as_they_load_or_load_as_they_were_saved(method, tmp_path):
    _llama().save_pretrained(tmp_path / "plain")
    options = {"quantization_config": _config(method), "device_map": gpu_device().type}
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "plain", **options)
    theirs.save_pretrained(tmp_path / "quantised")
    for folder in ("plain", "quantised"):
        with torch.device("meta"):
            inner = _with_lora(quantize(_llama(), method))
        model = ElixirModule(inner, _recomputed(inner, models.tokens()), weights=tmp_path / folder)
        ours = {key.replace(".base_layer", ""): v for key, v in model.unwrap().base_model.model.state_dict().items()}
        torch.testing.assert_close(
            {key: ours[key] for key in theirs.state_dict()},
            dict(theirs.state_dict()),
            rtol=0,
            atol=0,
            check_device=False,
        )
    for build, message in [
        (_llama, "need quantised layers"),
        (lambda: quantize(_llama(), "nf4" if method == "int8" else "int8"), "another way"),
    ]:
        with torch.device("meta"):
            inner = build()
        with pytest.raises(ElixirError, match=message):
            ElixirModule(inner, roomiest(inner, models.tokens()), weights=tmp_path / "quantised")


@pytest.mark.thorough
def test_torchaos_weights_are_quantised_as_they_load_or_load_as_they_were_saved(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    config, batch = ao.Int8WeightOnlyConfig(set_inductor_config=False), models.tokens()
    _llama().save_pretrained(tmp_path / "plain")
    options = {"quantization_config": transformers.TorchAoConfig(config), "device_map": gpu_device().type}
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "plain", **options)
    theirs.save_pretrained(tmp_path / "quantised")
    expected = theirs(**{key: value.to(gpu_device()) for key, value in batch.items()}).loss
    for folder in ("plain", "quantised"):
        with torch.device("meta"):
            inner = peft.get_peft_model(quantize(_llama(), config), peft.LoraConfig(target_modules="all-linear"))
        model = ElixirModule(inner, _recomputed(inner, batch), weights=tmp_path / folder)
        assert_same(model(**batch).loss.detach(), expected.detach())  # The adapters start at zero.
    with torch.device("meta"):
        other, direct = quantize(_llama(), ao.Int8WeightOnlyConfig(granularity=ao.PerTensor())), _llama()
        ao.quantize_(direct.model, config)
    for inner, folder, message in [(other, "quantised", "another way"), (direct, "plain", "keeps no record")]:
        with pytest.raises(ElixirError, match=message):
            ElixirModule(inner, roomiest(inner, batch), weights=tmp_path / folder)


def _resume(folder, is_first):
    with torch.device("meta"):
        inner = _with_lora(quantize(_llama()))
    seed_all(is_first)
    model = ElixirModule(inner, _recomputed(inner, models.tokens()))
    optimizer = ElixirOptimizer(model, adamw(model.parameters()))
    batch = dict.fromkeys(("input_ids", "labels"), torch.arange(16).view(2, 8))
    for step in range(2):
        if step == 1:
            (save_checkpoint if is_first else load_checkpoint)(folder, model, optimizer)
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model(**batch).loss.item()


@pytest.mark.thorough
def test_it_resumes_on_another_world_size(tmp_path):
    assert run_ranks(2, _resume, tmp_path, True)[0] == pytest.approx(_resume(tmp_path, False), rel=1e-6)


def test_the_trainer_takes_a_model_that_transformers_has_quantised(tmp_path):
    from elixir_runtime import ElixirTrainer

    _llama().save_pretrained(tmp_path / "plain")
    options = {"quantization_config": _config("nf4"), "device_map": gpu_device().type}
    rows = [{key: value[0] for key, value in models.tokens(step).items()} for step in range(8)]
    adapters = []
    for kind in (transformers.Trainer, partial(ElixirTrainer, solver="greedy")):
        seed_all(0)
        model = _with_lora(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "plain", **options))
        arguments = transformers.TrainingArguments(
            tmp_path / "run", max_steps=2, optim="sgd", learning_rate=0.5, report_to=[], save_strategy="no"
        )
        trainer = kind(model, arguments, train_dataset=rows)
        trainer.train()
        trainer.save_model(tmp_path / "adapter")
        adapters.append(peft.load_peft_weights(str(tmp_path / "adapter"), device="cpu"))
    torch.testing.assert_close(*adapters)


def test_what_cannot_be_done_is_refused():
    model = _qlora("nf4")
    with pytest.raises(ElixirError, match="quantised model cannot have a mesh"):
        search(model, models.tokens(), 2, tensor=2)
    with pytest.raises(ElixirError, match="no adapters yet"):
        quantize(model)


class _FourBit(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.base = nn.Linear(32, 64), bnb.nn.Linear4bit(64, 64, quant_type=kind).requires_grad_(False)

    def forward(self, x):
        return self.base(self.first(x)).square().mean()


def test_a_checkpoint_of_another_quantisation_is_refused(tmp_path):
    """NF4 and FP4 have the same number of bytes."""
    saver, same, other = (wrap(partial(_FourBit, kind), placed())[0] for kind in ("nf4", "nf4", "fp4"))
    save_checkpoint(tmp_path, saver)
    load_checkpoint(tmp_path, same)
    with pytest.raises(ElixirError, match="for another model: base.weight is .*fp4.*nf4"):
        load_checkpoint(tmp_path, other)


class _TorchaoBase(_FourBit):
    def __init__(self, kind):
        nn.Module.__init__(self)
        ao = pytest.importorskip("torchao.quantization")
        self.first, self.base = nn.Linear(32, 64), nn.Linear(64, 64).requires_grad_(False)
        configs = {
            "e4m3": partial(ao.Float8WeightOnlyConfig, weight_dtype=torch.float8_e4m3fn),
            "e5m2": partial(ao.Float8WeightOnlyConfig, weight_dtype=torch.float8_e5m2),
            "int8": ao.Int8WeightOnlyConfig,
        }
        ao.quantize_(self.base, configs[kind](set_inductor_config=False))


@pytest.mark.parametrize(("kind", "other_kind"), [("e4m3", "e5m2"), ("int8", "e4m3")])
def test_a_checkpoint_restores_torchaos_weights_only_in_their_own_scheme(kind, other_kind, tmp_path):
    """The two kinds of float8 have one class and the same number of bytes."""
    batch = models.features()
    saver, same, other = (
        ElixirModule(net, placed()(net, batch)) for net in map(_TorchaoBase, (kind, kind, other_kind))
    )
    save_checkpoint(tmp_path, saver)
    assert same(batch) != saver(batch)
    load_checkpoint(tmp_path, same)
    assert same(batch) == saver(batch)
    with pytest.raises(ElixirError, match=f"for another model: base.weight is .*{other_kind}.*{kind}"):
        load_checkpoint(tmp_path, other)


def test_the_models_own_save_does_not_write_packed_weights(tmp_path):
    inner = quantize(models.llama(hidden_size=64, num_hidden_layers=1))
    model = ElixirModule(inner, placed()(inner, models.tokens()))
    for options in ({}, {"state_dict": model.state_dict()}):
        with pytest.raises(ElixirError, match=r"quantised weights cannot be exported.*unwrap\(\)"):
            inner.save_pretrained(tmp_path, **options)
    assert not list(tmp_path.iterdir())
