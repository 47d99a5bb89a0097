"""ElixirTrainer against the stock Trainer."""

import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer

import models
from elixir_planner import ElixirError, InfeasibleError
from elixir_runtime import ElixirTrainer, gpu_device, seed_all
from elixir_runtime.integrations.samples import field_sizes, longest_rows
from fine_tuning import pretrained_folder
from parity import placed
from ranks import run_ranks


def arguments(folder, kind=transformers.TrainingArguments, **options):
    # Some gradients are zero but for rounding, and Adam's default epsilon would blow that noise up.
    training = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
    quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": gpu_device().type == "cpu"}
    return kind(str(folder), **{**training, "weight_decay": 0.1, **quiet, **options})


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def rows(count=24):
    generator = torch.Generator().manual_seed(count)
    return [{"input_ids": torch.randint(1, 96, (5 + 7 * n % 13,), generator=generator)} for n in range(count)]


def llama(lora=False, dropout=0.1):
    seed_all(0)
    model = models.llama(attention_dropout=dropout, num_hidden_layers=2)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4)) if lora else model


def make(kind, folder, model=None, keywords=None, **options):
    """An ElixirTrainer gets a plan with everything offloaded, unless `keywords` say otherwise."""
    model, args = llama() if model is None else model, arguments(folder, **options)
    if issubclass(kind, ElixirTrainer) and keywords is None:
        precision = None if args.mixed_precision == "no" else args.mixed_precision
        keywords = {"plan": placed()(model, pad(longest_rows(rows(), 2)), precision=precision)}
    return kind(model, args, pad, rows(), rows()[:7], **keywords or {})


def curve(trainer):
    keys = ("step", "loss", "grad_norm", "learning_rate", "eval_loss")
    return [{key: entry[key] for key in keys if key in entry} for entry in trainer.state.log_history]


def weights(trainer):
    return dict((trainer.elixir if isinstance(trainer, ElixirTrainer) else trainer.model).state_dict())


def assert_same(ours, theirs):
    """Python's floats would be held to float64's tolerance, but these come from float32."""
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5, check_device=False)


def trained(*args, resume=None, **options):
    trainer = make(*args, **options)
    trainer.train(resume)
    return trainer


def fine_tunes(source, folder, lora):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.eos_token
    data = [tokenizer(text, truncation=True, max_length=12 + n % 13) for n, text in enumerate(topics.values())]
    probe = tokenizer("The for statement iterates over", return_tensors="pt").to(gpu_device())

    def start(kind, **keywords):
        seed_all(0)
        model = AutoModelForCausalLM.from_pretrained(source)
        if lora:
            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
        args = arguments(folder, learning_rate=1e-2 if lora else 1e-3, max_steps=5)
        return kind(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), data, **keywords)

    exact_norms = []

    class Measuring(Trainer):
        def _clip_grad_norm(self, model):
            squares = (p.grad.double().square().sum().item() for p in model.parameters() if p.requires_grad)
            exact_norms.append(sum(squares) ** 0.5)
            return super()._clip_grad_norm(model)

    stock = start(Measuring)
    before = stock.model.eval()(**probe).logits.detach()
    stock.train()
    expected = curve(stock)
    del stock
    with pytest.raises(InfeasibleError) as refusal:
        start(ElixirTrainer, device_memory=1, solver="greedy").train()
    ours = start(ElixirTrainer, device_memory=refusal.value.min_device_bytes, solver="greedy")
    ours.train()
    assert ours.elixir.plan.input_shapes[0] == (2, 24)
    assert any(chunk.placement.offloads for chunk in ours.elixir.plan.chunks)
    seen = curve(ours)
    # On a CPU, torch's fp32 norm of so large an embedding is itself off by 4e-5. Ours must be no worse.
    for mine, theirs, exact in zip(seen[:-1], expected[:-1], exact_norms, strict=True):
        assert abs(mine.pop("grad_norm") / exact - 1) <= abs(theirs.pop("grad_norm") / exact - 1) + 1e-5
    assert_same(seen, expected)

    ours.save_model()
    loaded = AutoModelForCausalLM.from_pretrained(source if lora else folder)
    loaded = (PeftModel.from_pretrained(loaded, folder) if lora else loaded).to(gpu_device()).eval()
    with torch.no_grad():
        logits = ours.model.eval()(**probe).logits
        torch.testing.assert_close(loaded(**probe).logits, logits)
        assert (logits - before).abs().max() > 0.1
    assert torch.equal(*(model.generate(**probe, max_new_tokens=3) for model in (ours.model, loaded)))


@pytest.mark.thorough
@pytest.mark.parametrize("lora", [False, True])
def test_distilgpt2_follows_the_stock_trainer_and_exports(tmp_path, lora):
    run_ranks(2, fine_tunes, pretrained_folder(), tmp_path, lora, timeout=280)


def options_match(folder):
    for options in [
        {"gradient_accumulation_steps": 4, "max_steps": 3, "eval_strategy": "steps", "eval_steps": 2},
        {"gradient_checkpointing": True, "max_grad_norm": 0.0, "label_smoothing_factor": 0.1, "optim": "sgd"},
    ]:
        stock = trained(Trainer, folder, **options)
        keywords = {"zero": 3, "solver": "greedy", "train_step": False}  # In groups, dropout draws other masks.
        ours = make(ElixirTrainer, folder, keywords=keywords, **options)
        with torch.random.fork_rng():
            ours.evaluate()
        assert ours.model.is_gradient_checkpointing == ("gradient_checkpointing" in options)
        ours.train()
        assert_same((curve(ours), weights(ours)), (curve(stock), weights(stock)))
        assert_same(ours.predict(rows(5)).predictions, stock.predict(rows(5)).predictions)


def test_accumulation_checkpointing_smoothing_and_prediction(tmp_path):
    run_ranks(2, options_match, tmp_path)


def resumes(folder, lora):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5}
    stock = trained(Trainer, folder / "stock", llama(lora), **saving)
    trained(ElixirTrainer, folder / "ours", llama(lora), **saving)
    dist.barrier()
    if models.rank() == 0:  # As a kill in the middle of the second save leaves it.
        shutil.rmtree(folder / "ours/checkpoint-5")
        (folder / "ours/checkpoint-4/trainer_state.json").unlink()
    dist.barrier()
    for start in (True, str(folder / "stock/checkpoint-2")):
        ours = trained(ElixirTrainer, folder / "ours", llama(lora), {"solver": "greedy"}, resume=start, **saving)
        assert_same((curve(ours), weights(ours)), (curve(stock), weights(stock)))

    # The worst model counts as the best, so that it is not the last.
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    for only_model in (False, True):
        options = {**saving, **best, "save_only_model": only_model, "save_total_limit": 1}
        ours = trained(ElixirTrainer, folder / f"best-{only_model}", llama(lora), **options)
        losses = [entry["eval_loss"] for entry in curve(ours) if "eval_loss" in entry]
        assert ours.evaluate()["eval_loss"] == max(losses) != losses[-1], losses


@pytest.mark.thorough
@pytest.mark.parametrize("lora", [False, True])
def test_resume_and_best_model(tmp_path, lora):
    run_ranks(2, resumes, tmp_path, lora)


class Weighted(ElixirTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs, num_items_in_batch=num_items_in_batch)
        assert output.logits.dtype == torch.float32
        assert not num_items_in_batch.is_floating_point()
        return (output.loss, output) if return_outputs else output.loss


def mixed_precision(folder):
    llama().save_pretrained(folder / "source")
    expected = curve(trained(Trainer, folder))
    with torch.device("meta"):
        model = llama()
    assert_same(
        curve(trained(ElixirTrainer, folder, model, {"weights": folder / "source", "solver": "greedy"})), expected
    )
    # On a GPU, attention has other kernels for 16 bits, which draw other masks.
    expected = curve(trained(Trainer, folder, llama(dropout=0.0)))
    for flag, kind, dtype in [("bf16", ElixirTrainer, torch.bfloat16), ("fp16", Weighted, torch.float16)]:
        with torch.device("meta"):
            model = llama(dropout=0.0)
        ours = make(kind, folder, model, {"weights": folder / "source", "solver": "greedy"}, **{flag: True})
        ours.train()
        assert ours.model.dtype == dtype
        assert ours.optimizer.grad_norm.device == ours.model.device
        torch.testing.assert_close(curve(ours), expected, rtol=2**-6, atol=0)  # Two of bf16's last places.
        assert ours.predict(rows(5)).predictions.dtype == "float32"

    ours.elixir._runtime.loss_scale.scale = 2.0**24
    before = weights(ours)
    ours.args.max_steps = 1
    ours.train()
    assert ours.optimizer.step_was_skipped and ours.lr_scheduler.last_epoch == 0
    assert_same(weights(ours), before)


def resumes_exactly(folder):
    options = {"save_strategy": "steps", "save_steps": 2, "fp16": True}
    for lora in (False, True):
        whole = trained(ElixirTrainer, folder / f"{lora}", llama(lora), **options)
        rest = trained(ElixirTrainer, folder / "rest", llama(lora), resume=f"{folder}/{lora}/checkpoint-2", **options)
        torch.testing.assert_close(weights(rest), weights(whole), rtol=0, atol=0)
        assert rest.elixir._runtime.loss_scale == whole.elixir._runtime.loss_scale


def test_resume_keeps_masters_and_the_loss_scale(tmp_path):
    run_ranks(1, resumes_exactly, tmp_path)


def test_meta_model_in_mixed_precision(tmp_path):
    run_ranks(1, mixed_precision, tmp_path)


def reads_nothing(folder):
    seen, reads, in_steps = [], [], []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "__bool__", "__float__", "tolist"):
                reads.append(sys._getframe(1).f_code.co_filename)
            return func(*args, **kwargs or {})

    class BeforeLogging(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            in_steps[:] = reads

    for kind in (Trainer, ElixirTrainer):

        class Spoiled(kind):
            def compute_loss(self, *args, **kwargs):
                return super().compute_loss(*args, **kwargs) + (torch.nan if self.state.global_step == 2 else 0)

        trainer = make(Spoiled, folder, logging_steps=4)
        trainer.add_callback(BeforeLogging())
        reads.clear()
        with Watch():
            trainer.train()
        assert trainer.args.logging_nan_inf_filter
        seen.append((curve(trainer), sum("trainer" in Path(file).name for file in in_steps)))
    assert_same(seen[1][0], seen[0][0])
    assert seen[1][1] == 0 < seen[0][1]


def test_steps_read_nothing_back_and_still_filter_nan_losses(tmp_path):
    run_ranks(1, reads_nothing, tmp_path)


class ElixirSeq2SeqTrainer(ElixirTrainer, transformers.Seq2SeqTrainer):
    pass


def generates(folder):
    seen = []
    for kind, keywords in [(transformers.Seq2SeqTrainer, {}), (ElixirSeq2SeqTrainer, {"zero": 3, "solver": "greedy"})]:
        seed_all(0)
        config = transformers.T5Config(vocab_size=96, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
        config.decoder_start_token_id = 0
        args = arguments(folder, transformers.Seq2SeqTrainingArguments, predict_with_generate=True, max_steps=2)
        trainer = kind(transformers.T5ForConditionalGeneration(config), args, pad, rows(), **keywords)
        trainer.train()
        seen.append((curve(trainer), trainer.predict(rows(5), max_new_tokens=4).predictions))
    assert_same(*seen)


def test_seq2seq_predicts_with_generate(tmp_path):
    run_ranks(2, generates, tmp_path)


def other_starts(folder):
    ours = ElixirTrainer(llama(), arguments(folder), pad, eval_dataset=rows()[:7])
    assert_same(ours.evaluate()["eval_loss"], make(Trainer, folder).evaluate()["eval_loss"])

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from rows()

    stock, ours = (
        kind(None, arguments(folder), pad, Stream(), model_init=lambda: llama()) for kind in (Trainer, ElixirTrainer)
    )
    stock.train()
    for _ in range(2):
        ours.train()
        assert_same(curve(ours), curve(stock))
    assert ours.elixir.plan.input_shapes[0] == (2, 17)


def test_without_training_data_and_from_a_stream_with_model_init(tmp_path):
    run_ranks(1, other_starts, tmp_path)


def follows_ddp_on_a_mesh(folder):
    def build():
        seed_all(0)
        return models.llama(num_hidden_layers=2)

    options = {"max_steps": 2, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    stock = trained(Trainer, folder, build(), per_device_eval_batch_size=2, **options)
    for mesh in ({"tensor": 2}, {"pipeline": 2, "microbatches": 2}):
        keywords = {**mesh, "solver": "greedy"}
        ours = trained(ElixirTrainer, folder, build(), keywords, per_device_eval_batch_size=2, **options)
        assert ours.elixir.data_world_size == 1
        assert_same((curve(ours), weights(ours)), (curve(stock), weights(stock)))
        if "tensor" in mesh:
            assert_same(ours.predict(rows()[:5]).predictions, stock.predict(rows()[:5]).predictions)
    with pytest.raises(ElixirError, match="a pipeline evaluates to its loss only"):
        ours.predict(rows()[:5])


def test_a_mesh_follows_ddp(tmp_path):
    run_ranks(2, follows_ddp_on_a_mesh, tmp_path)


class _WithOwnBackward(ElixirTrainer):
    def compute_loss(self, *args, **kwargs):
        self.accelerator.backward(super().compute_loss(*args, **kwargs))
        return super().compute_loss(*args, **kwargs)


def refuses_own_backward(folder):
    keywords = {"tensor": 2, "solver": "greedy", "step_fn": lambda model, batch: model(**batch).loss}
    with pytest.raises(ElixirError, match="which a mesh cannot run"):
        make(_WithOwnBackward, folder, models.llama(num_hidden_layers=2), keywords).train()


@pytest.mark.thorough
def test_a_mesh_refuses_a_loss_with_a_backward_pass_of_its_own(tmp_path):
    run_ranks(2, refuses_own_backward, tmp_path)


def refusals(folder):
    for name in (
        "deepspeed",
        "fsdp",
        "auto_find_batch_size",
        "torch_compile_mode",
        "bf16_full_eval",
        "save_on_each_node",
    ):
        setattr(args := arguments(folder), name, True)
        with pytest.raises(ElixirError, match=f"cannot be used with {name}"):
            ElixirTrainer(llama(), args)
    plan = placed()(llama(), models.tokens())
    for keywords, message in [
        ({"device_memry": 1}, "no option device_memry"),
        ({"pipeline": 2}, "does not divide nproc=1"),
        ({"plan": plan, "zero": 3}, "zero= would have no effect"),
        ({"plan": plan}, 'precision="bf16"'),
    ]:
        with pytest.raises(ElixirError, match=message):
            trained(ElixirTrainer, folder, keywords=keywords, bf16=True)


def test_refusals(tmp_path):
    run_ranks(1, refusals, tmp_path)


def test_the_longest_row_of_each_field_is_planned_for():
    data = [{"source": [0] * 6, "target": [0] * 6, "unused": "x" * n} for n in range(50)]
    data += [{"source": [0] * 9, "target": [0]}, {"source": [0], "target": [0] * 8}]
    found = longest_rows(data, 3, lambda row: field_sizes(row, {"source", "target"}))
    assert [(len(row["source"]), len(row["target"])) for row in found] == [(9, 1), (1, 8), (6, 6)]


def test_the_extras_are_imported_late_and_named_when_missing():
    code = (
        "import sys, pytest, elixir_runtime\n"
        "assert not {'transformers', 'lightning'} & sys.modules.keys()\n"
        "sys.modules.update(transformers=None, lightning=None)\n"
        "for name, extra in [('ElixirTrainer', 'transformers'), ('ElixirStrategy', 'lightning')]:\n"
        "    pytest.raises(ImportError, getattr, elixir_runtime, name).match(rf'elixir-planner\\[{extra}\\]')\n"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}


def takes_the_stock_loss_scale(folder):
    trained(Trainer, folder, **SAVING)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)  # The Trainer has one only on a GPU.
    torch.save(scaler.state_dict(), folder / "checkpoint-1" / "scaler.pt")
    ours = trained(ElixirTrainer, folder, resume=True, fp16=True, max_steps=2)
    assert ours.elixir._runtime.loss_scale.scale == scaler.get_scale()


@pytest.mark.thorough
def test_a_stock_checkpoint_gives_its_loss_scale(tmp_path):
    run_ranks(1, takes_the_stock_loss_scale, tmp_path)


def loads_the_later_run(folder, kind, options):
    trained(ElixirTrainer, folder, **SAVING)
    later = trained(kind, folder, learning_rate=0.1, **SAVING, **options)
    resumed = trained(ElixirTrainer, folder, resume=True, max_steps=1, learning_rate=0.0)
    assert_same(weights(resumed), weights(later))


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "options"), [(ElixirTrainer, {"save_only_model": True}), (Trainer, {})])
def test_of_two_runs_in_one_folder_the_later_is_loaded(tmp_path, kind, options):
    run_ranks(1, loads_the_later_run, tmp_path, kind, options)
