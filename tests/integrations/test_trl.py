"""The TRL trainers against TRL's own, on a tiny model that is given by name."""

import functools
import warnings
from functools import partial

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    MixtralConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
)

import elixir_runtime
import models
from elixir_planner import ElixirError, InfeasibleError
from elixir_planner.together import held_bytes
from elixir_runtime import seed_all
from fine_tuning import with_least_memory
from parity import placed, thorough
from ranks import run_ranks
from test_trainer import arguments, assert_same

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(94))]


@pytest.fixture
def source(tmp_path):
    tokenizer = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")
    seed_all(0)
    model = models.llama(num_hidden_layers=3, pad_token_id=0, bos_token_id=None, eos_token_id=1, num_labels=1)
    for name, each in {"policy": model, "reward": AutoModelForSequenceClassification.from_config(model.config)}.items():
        each.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    return tmp_path / "policy"


def text(seed, length):
    numbers = torch.randint(2, len(WORDS), (length,), generator=torch.Generator().manual_seed(seed))
    return "".join(f" {WORDS[number]}" for number in numbers)


def data(method, count=24):
    from datasets import Dataset

    fields = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[method]
    sized = [{key: text(9 * n + k, 3 + (5 + k) * n % 11) for k, key in enumerate(fields)} for n in range(count)]
    return Dataset.from_list(sized)


def on_disk(dataset, folder):
    """TRL's ranks pass precomputed columns to one another through the dataset's folder."""
    if dist.get_rank() == 0 and not folder.exists():
        dataset.save_to_disk(folder)
    dist.barrier()
    return dataset.load_from_disk(folder)


def few_letters(completions, **_):
    return [-float(len(completion)) for completion in completions]


def make(method, is_ours, source, folder, options=None, model=None, lora=False, **keywords):
    import trl.trainer.utils

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = len(WORDS)  # The head's buffer would dwarf the model.
    usual = {"bf16": False, "gradient_checkpointing": False, "save_strategy": "steps", "save_steps": 2}
    if method == "GRPO":
        usual |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1, "per_device_eval_batch_size": 2}
        keywords.setdefault("reward_funcs", [few_letters, str(source.with_name("reward"))])
    args = arguments(folder, getattr(trl, f"{method}Config"), **usual | {"pad_to_multiple_of": None} | (options or {}))
    kind = getattr(elixir_runtime, f"Elixir{method}Trainer") if is_ours else getattr(trl, f"{method}Trainer")
    keywords |= {"peft_config": LoraConfig(task_type="CAUSAL_LM", r=4)} if lora else {}
    model = str(source) if model is None else model()
    sets = {"train_dataset": data(method), "eval_dataset": data(method, 4)}
    if dist.is_initialized() and getattr(args, "precompute_ref_log_probs", False):
        sets = {name: on_disk(each, folder / name) for name, each in sets.items()}
    return kind(model=model, args=args, **sets, **keywords)


def outcome(trainer):
    timed = ("time", "second", "flos")
    log = [
        {k: v for k, v in entry.items() if not any(word in k for word in timed)} for entry in trainer.state.log_history
    ]
    state = dict(getattr(trainer, "elixir", trainer.model).state_dict())
    is_packed = getattr(trainer.model, "is_loaded_in_4bit", False)  # The base's keys then differ while it is wrapped.
    return log, {key: value for key, value in state.items() if "lora_" in key or not is_packed}


def trained(*args, resume=None, **keywords):
    trainer = make(*args, **keywords)
    trainer.train(resume)
    return trainer


def follows_trl(method, source, folder, keywords):
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # bitsandbytes would look for kernels on the hub.
    warnings.filterwarnings("error", "an input of shapes")
    stock = trained(method, False, source, folder / "stock", **keywords)
    ours, least = with_least_memory(partial(trained, method, True, source, folder / "ours", **keywords))
    assert_same(outcome(ours), outcome(stock))
    listed = [block.name for block in ours.elixir.plan.blocks]
    assert not any(name.endswith("model") for name in listed), listed  # The whole network is not one block.
    # Transformers 5.17 checkpoints around a layer's call, which leaves the layer no activations for the plan to list.
    if not keywords.get("options", {}).get("gradient_checkpointing"):
        assert any(name.endswith("layers.1") for name in listed), listed
    frozen = [
        each
        for each in (getattr(ours, "ref_model", None), *getattr(ours, "reward_funcs", ()))
        if isinstance(each, torch.nn.Module)
    ]
    for elixir in (ours.elixir, *map(ours.elixir_of, frozen)):
        stats = elixir.memory_stats()
        assert stats["uploaded_weight_bytes"] > 0 and stats["misses"] == 0, stats
    dist.barrier()
    resume = {"resume": str(folder / "ours" / "checkpoint-2"), "device_memory": 2 * least, "solver": "greedy"}
    resumed = trained(method, True, source, folder / "resumed", **resume, **keywords)
    assert_same(outcome(resumed)[1], outcome(stock)[1])
    if not keywords.get("lora") and "model" not in keywords:
        ours.save_model(str(folder / "export"))
        assert_same(AutoModelForCausalLM.from_pretrained(folder / "export").state_dict(), outcome(stock)[1])


def with_trained_adapter(source):
    seed_all(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(source), config)


def mixture(source):
    seed_all(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=len(WORDS), num_hidden_layers=2, num_local_experts=3, **sizes)
    config.name_or_path = source  # TRL finds the tokenizer there.
    return AutoModelForCausalLM.from_config(config)


NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
SKIPPED = ["lm_head", "model.layers.1.mlp"]
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
CASES = {
    "SFT, packing and LoRA": ("SFT", {"options": {"packing": True, "max_length": 24}, "lora": True}),
    "GRPO": ("GRPO", {"options": {"gradient_accumulation_steps": 2}}),
}
MORE_CASES = {
    "SFT": ("SFT", {"options": {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, **EVALUATED}}),
    "SFT and QLoRA": ("SFT", {"lora": True, "quantization_config": NF4}),
    "DPO": ("DPO", {"options": EVALUATED}),
    "DPO and QLoRA": ("DPO", {"lora": True, "quantization_config": NF4}),
    "SFT of a mixture of experts": ("SFT", {"options": {"gradient_accumulation_steps": 2}, "model": mixture}),
    "DPO and LoRA": ("DPO", {"lora": True}),
    "DPO and a second adapter": ("DPO", {"model": with_trained_adapter}),
    "DPO, precomputed": ("DPO", {"options": {"precompute_ref_log_probs": True}}),
    "GRPO and LoRA": ("GRPO", {"options": {"gradient_checkpointing": True, **EVALUATED}, "lora": True}),
}


@pytest.mark.parametrize("case", [*CASES, *map(thorough, MORE_CASES)])
def test_the_tightest_plan_follows_trl_and_resumes(source, tmp_path, case):
    method, keywords = (CASES | MORE_CASES)[case]
    if "model" in keywords:
        keywords = {**keywords, "model": functools.partial(keywords["model"], source)}
    run_ranks(2, follows_trl, method, source, tmp_path, keywords, timeout=280)


def least_for(*args, **keywords):
    with pytest.raises(InfeasibleError) as refusal:
        _ = make(*args, device_memory=1, solver="greedy", **keywords).elixir
    return refusal.value.min_device_bytes


def test_a_reference_model_adds_little_to_the_least_budget(source, tmp_path):
    without = least_for("DPO", True, source, tmp_path, {"precompute_ref_log_probs": True})  # The policy does that.
    assert without < least_for("DPO", True, source, tmp_path) <= 1.25 * without


def test_models_by_name_are_streamed_in(source, tmp_path):
    trainer = make("DPO", True, source, tmp_path, {"bf16": True, "max_steps": 1}, solver="greedy")
    assert all(parameter.is_meta for model in (trainer.model, trainer.ref_model) for parameter in model.parameters())
    trainer.train()
    stored = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(dict(trainer.elixir_of(trainer.ref_model).state_dict()), stored, rtol=0, atol=0)
    assert trainer.state.log_history[0]["rewards/margins"] == 0  # The two start as one.


@pytest.mark.parametrize("stored", [False, thorough(True)])
def test_a_base_to_quantise_is_streamed_in_too(source, tmp_path, monkeypatch, stored):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=SKIPPED)
    keywords = {"options": {"max_steps": 1, "model_init_kwargs": {"dtype": "float32"}}, "lora": True}
    if stored:
        AutoModelForCausalLM.from_pretrained(source, quantization_config=config).save_pretrained(source)
    else:
        keywords["quantization_config"] = config
    ours = make("SFT", True, source, tmp_path, solver="greedy", **keywords)
    assert all(parameter.is_meta != parameter.requires_grad for parameter in ours.model.parameters())
    ours.train()
    assert_same(outcome(ours), outcome(stock := trained("SFT", False, source, tmp_path, **keywords)))
    # Merging quantises again, which makes much of an adapter's last bit. So both merge the same adapters.
    adapters = {name: value for name, value in ours.elixir.state_dict().items() if "lora_" in name}
    assert adapters and not stock.model.load_state_dict(adapters, strict=False).unexpected_keys
    for name, trainer in {"ours": ours, "stock": stock}.items():
        trainer.model.merge_and_unload().save_pretrained(tmp_path / name, save_original_format=False)
    merged = [load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock")]
    torch.testing.assert_close(*merged, rtol=0, atol=0)


@pytest.mark.parametrize("copied", ["lm_head", thorough("embed_tokens")])
def test_a_trained_copy_of_a_tied_weight_is_streamed_in(source, tmp_path, copied):
    models.llama(num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(source)

    def run(is_ours, **keywords):
        config = LoraConfig(task_type="CAUSAL_LM", modules_to_save=[copied])
        return outcome(trained("SFT", is_ours, source, tmp_path, {"max_steps": 1}, peft_config=config, **keywords))

    assert_same(run(True, solver="greedy"), run(False))


def test_the_fused_head_is_planned_as_the_device_runs_it(source, tmp_path, monkeypatch):
    from elixir_runtime.integrations.trl import fused_head

    def plan(uses_triton):
        monkeypatch.setattr(fused_head, "runs_with_triton", lambda: uses_triton)
        options = {"per_device_train_batch_size": 24, "bf16": True}
        return make("SFT", True, source, tmp_path, options, solver="greedy", model=wide).elixir.plan

    def wide():
        return models.llama(num_hidden_layers=1, hidden_size=16, intermediate_size=16, name_or_path=str(source))

    on_gpu, on_cpu = plan(True), plan(False)
    assert "_forward_kernel" in str(on_gpu) and "_forward_kernel" not in str(on_cpu)
    assert max(on_gpu.predicted.activation_bytes) < max(on_cpu.predicted.activation_bytes)
    assert not fused_head.chunked_logprob._use_triton(torch.device("cpu"))


def test_of_the_longest_pairs_one_with_padding_is_planned_for(source, tmp_path):
    trainer = make("DPO", True, source, tmp_path, {"max_length": 12, "per_device_train_batch_size": 1})
    pairs = [{"prompt_ids": [2], "chosen_ids": [3] * 30, "rejected_ids": [4] * length} for length in (5, 40, 30)]
    trainer.train_dataset = trainer.train_dataset.from_list(pairs)
    mask = trainer._longest_batch(None)["attention_mask"]
    assert mask.shape == (2, 12) and not mask.all()


@pytest.mark.thorough
def test_a_callback_replans_beside_the_reference_model(source, tmp_path):
    least = least_for("DPO", True, source, tmp_path)

    class Shrink(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                ours.elixir.replan(device_memory=4 * least, folder=tmp_path)

    ours = make("DPO", True, source, tmp_path, solver="greedy", callbacks=[Shrink()])
    roomy = ours.elixir.plan
    ours.train()
    reference = ours.elixir_of(ours.ref_model).plan
    assert ours.elixir.plan.device_budget_bytes + held_bytes(reference) == 4 * least < roomy.device_budget_bytes
    assert_same(outcome(ours), outcome(trained("DPO", False, source, tmp_path)))


@pytest.mark.thorough
def test_generation_has_room_for_its_cache(source, tmp_path):
    def least(steps):
        options = {"steps_per_generation": steps, "max_completion_length": 64, "beta": 0.0}
        return least_for("GRPO", True, source, tmp_path, options, reward_funcs=[few_letters], hardware="cpu")

    config = AutoModelForCausalLM.from_pretrained(source).config
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    assert least(64) > 2 * 64 * 64 * token_bytes > least(1)


@pytest.mark.parametrize(
    ("method", "option"),
    [("SFT", "activation_offloading"), ("GRPO", "use_vllm"), ("GRPO", "use_transformers_continuous_batching")],
)
def test_refusals(source, tmp_path, method, option):
    with pytest.raises(ElixirError, match=f"Elixir{method}Trainer cannot be used with {option}"):
        make(method, True, source, tmp_path, {option: True})


def follows_trl_in_groups(method, source, folder):
    options = {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 1, "max_steps": 3}
    keywords = {"zero": 3, "hardware": "rtx4090", "solver": "greedy"}
    ours = trained(method, True, source, folder / "ours", options, **keywords)
    assert_same(outcome(ours), outcome(trained(method, False, source, folder / "stock", options)))
    assert ours.elixir.memory_stats()["groups"] >= 2


@pytest.mark.parametrize("method", ["SFT", thorough("DPO")])
def test_micro_batches_pass_through_each_block_together(source, tmp_path, method):
    run_ranks(2, follows_trl_in_groups, method, source, tmp_path, timeout=280)


@pytest.mark.thorough
def test_an_adapter_that_rearranges_the_layers_gets_their_weights(source, tmp_path):
    def run(is_ours, **keywords):
        config = LoraConfig(task_type="CAUSAL_LM", layer_replication=[(2, 3), (0, 2)])
        return outcome(trained("SFT", is_ours, source, tmp_path, {"max_steps": 1}, peft_config=config, **keywords))

    assert_same(run(True, solver="greedy"), run(False))


@pytest.mark.parametrize("method", ["SFT", thorough("DPO")])
def test_a_group_that_is_undone_counts_once_in_the_metrics(source, tmp_path, method):
    def run(is_ours, **keywords):
        model = models.llama(num_hidden_layers=1, name_or_path=str(source))

        def note(module, _):
            if len(module.marks) == 1:  # Once, in the step after the callback's mark, and so inside a group.
                module.marks.append("seen")

        class Marking(TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                model.model.marks.append("stepped")

        model.model.marks = []
        model.model.register_forward_pre_hook(note)
        options = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 1, "max_steps": 2}
        if is_ours:
            keywords["plan"] = placed(group_size=3)(model, models.tokens(rows=2, length=32))
        return trained(method, is_ours, source, tmp_path, options, lambda: model, callbacks=[Marking()], **keywords)

    seed_all(0)
    stock = run(False)
    seed_all(0)
    assert_same(outcome(ours := run(True)), outcome(stock))
    assert ours.elixir.memory_stats()["groups"]
