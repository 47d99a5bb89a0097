"""ElixirAccelerator against the stock Accelerator, in loops that differ in that name alone."""

import contextlib
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator, init_empty_weights
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

import models
from elixir_planner import ElixirError, InfeasibleError
from elixir_runtime import ElixirAccelerator, ElixirModule, ElixirOptimizer, gpu_device, seed_all
from fine_tuning import with_least_memory
from parity import adamw, placed, thorough
from ranks import run_ranks
from test_trainer import assert_same, llama, pad, rows


def fresh(kind, **options):
    """Accelerate keeps one state for a process, which fixes its precision."""
    AcceleratorState._reset_state()
    GradientState._reset_state()
    return kind(cpu=gpu_device().type == "cpu", **options)


def language_loop(kind, folder, resume=False, evaluates_first=False, **options):
    accelerator, model = fresh(kind, gradient_accumulation_steps=2, **options), llama()
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(rows(), batch_size=2, collate_fn=pad)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if evaluates_first:
        with torch.no_grad():
            model.eval()(input_ids=torch.ones(1, 3, dtype=torch.long, device=accelerator.device))
    if resume:
        accelerator.load_state(folder)
    log = []
    for epoch in range(int(resume), 2):
        log.clear()
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model.train()(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    log.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            log += [*accelerator.gather(loss.detach()).view(-1).tolist(), scheduler.get_last_lr()[0]]
        if epoch == 0:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return accelerator, (log, dict(accelerator.get_state_dict(model)))


def follows_the_stock_loop(folder):
    _, expected = language_loop(Accelerator, folder / "stock")
    (ours, seen), least = with_least_memory(partial(language_loop, ElixirAccelerator, folder / "ours"))
    assert_same(seen, expected)
    longest = max(len(row["input_ids"]) for row in rows())
    assert ours.elixir.plan.input_shapes[0] == (2, longest) and ours.elixir.plan.accumulation == 2
    stats = ours.elixir.memory_stats()
    assert stats["offloaded_gradient_bytes"] > 0 == stats["misses"]
    assert not (folder / "ours" / "optimizer.bin").exists()
    for saver, options in {"ours": {"zero": 3}, "stock": {"device_memory": least}}.items():
        assert_same(language_loop(ElixirAccelerator, folder / saver, True, solver="greedy", **options)[1], expected)
    model = ours.unwrap_model(ours.elixir.module)
    ours.save_model(model, folder / "export")
    ours.wait_for_everyone()
    assert_same(load_file(folder / "export" / "model.safetensors"), expected[1])


def test_a_loop_follows_the_stock_one_and_resumes(tmp_path):
    run_ranks(2, follows_the_stock_loop, tmp_path)


def evaluates_first(folder):
    _, expected = language_loop(Accelerator, folder)
    ours, seen = language_loop(ElixirAccelerator, folder, evaluates_first=True, zero=3, solver="greedy")
    assert_same(seen, expected)
    assert ours.elixir.plan.input_shapes[0][0] == 2


@pytest.mark.thorough
def test_a_plan_for_an_evaluation_gives_way_to_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run_ranks(2, evaluates_first, tmp_path)


def classifier(seed):
    seed_all(seed)
    return nn.Sequential(nn.BatchNorm1d(32), *(models.Residual(dropout=0.1) for _ in range(3)), nn.Linear(32, 5))


def distillation(kind, **options):
    accelerator, teacher, student = fresh(kind, **options), classifier(1).eval().requires_grad_(False), classifier(0)
    loader = DataLoader(torch.randn(48, 32), batch_size=8)
    teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
    student, optimizer, loader = accelerator.prepare(student, adamw(student.parameters()), loader)
    for x in loader:
        logits = student(x)
        with torch.no_grad():
            target = teacher(x).softmax(-1)
        accelerator.backward(F.cross_entropy(logits, target))
        accelerator.clip_grad_value_(student.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        output = student.eval()(models.features().to(accelerator.device))
    return accelerator, teacher, (output, dict(accelerator.get_state_dict(student)))


def distils():
    expected = distillation(Accelerator)[2]
    (ours, teacher, seen), _ = with_least_memory(partial(distillation, ElixirAccelerator))
    assert_same(seen, expected)
    assert ours.elixir_of(teacher).memory_stats()["uploaded_weight_bytes"] > 0
    ours.free_memory()
    assert_same(teacher.state_dict(), classifier(1).state_dict())


def test_a_teacher_a_loss_in_the_loop_and_buffers():
    run_ranks(2, distils)


@pytest.mark.parametrize("precision", ["bf16", thorough("fp16")])
def test_mixed_precision_follows_a_loop_around_the_wrapper(precision):
    def train(model, optimizer, backward, clip):
        for step in range(3):
            output = model(models.features(step).to(gpu_device()))
            backward(output.float().square().mean())
            clip(0.1)
            optimizer.step()
            optimizer.zero_grad()
        return output

    plan = placed()(classifier(0), models.features(), precision=precision)
    wrapper = ElixirModule(classifier(0), plan)
    optimizer = ElixirOptimizer(wrapper, adamw(wrapper.parameters()), max_norm=0.1)
    train(wrapper, optimizer, wrapper.backward, lambda _: None)
    accelerator, model = fresh(ElixirAccelerator, mixed_precision=precision, plan=plan), classifier(0)
    try:
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        output = train(
            model, optimizer, accelerator.backward, lambda norm: accelerator.clip_grad_norm_(model.parameters(), norm)
        )
        assert output.dtype == torch.float32 and not accelerator.optimizer_step_was_skipped
        torch.testing.assert_close(dict(accelerator.get_state_dict(model)), dict(wrapper.state_dict()))
    finally:
        AcceleratorState._reset_state()


def least_for(model, *loaders, around=contextlib.nullcontext, **options):
    accelerator = fresh(ElixirAccelerator, device_memory=1, solver="greedy", **options)
    model, _, loader, *_ = accelerator.prepare(model, adamw(model.parameters()), *loaders)
    with pytest.raises(InfeasibleError) as refusal, around():
        model(**next(iter(loader)))
    return refusal.value.min_device_bytes


def test_the_plan_has_room_for_the_other_loaders_batches():
    small, large = (DataLoader(rows(), batch_size=size, collate_fn=pad) for size in (2, 512))
    logits_bytes = (512 - 2) * 17 * 96 * 4
    assert least_for(llama(), small, large) > least_for(llama(), small) + logits_bytes


def test_the_plan_is_for_the_autocast_around_the_first_call():
    autocast = partial(torch.autocast, gpu_device().type, torch.bfloat16)
    loader = DataLoader(rows(), batch_size=512, collate_fn=pad)
    assert least_for(llama(), loader, around=autocast) < least_for(llama(), loader)


@pytest.mark.parametrize("generates", [False, True])
def test_the_first_call_may_be_in_inference_mode(tmp_path, monkeypatch, generates):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(kind, **options):
        accelerator, model = fresh(kind, **options), llama()
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        batch = {key: value.to(accelerator.device) for key, value in pad(rows()[:2]).items()}
        with torch.inference_mode():
            first = model.eval().generate(batch["input_ids"], max_new_tokens=3) if generates else model(**batch).loss
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        return first, dict(accelerator.get_state_dict(model))

    assert_same(run(ElixirAccelerator, solver="greedy"), run(Accelerator))


def test_refusals():
    with pytest.raises(ElixirError, match="has no option device_memroy="):
        fresh(ElixirAccelerator, device_memroy=1)
    with pytest.raises(ElixirError, match="cannot be used with tensor=, pipeline= or microbatches="):
        fresh(ElixirAccelerator, microbatches=2)
    accelerator = fresh(ElixirAccelerator, solver="greedy")
    model = accelerator.prepare(models.Stack())
    with pytest.raises(ElixirError, match="trains one model.*requires_grad_"):
        accelerator.prepare(models.Stack())
    with pytest.raises(ElixirError, match="calls blocks.0 and not the model itself.*step_fn="):
        model.blocks[0](models.features())
    with pytest.raises(ElixirError, match="has no batch to plan for yet"):
        _ = accelerator.elixir
    model(models.features())
    with pytest.raises(ElixirError, match="is prepared after the plan was made"):
        accelerator.prepare(models.Stack().requires_grad_(False))


def test_a_stock_accelerator_beside_the_wrapper():
    accelerator, plain = fresh(Accelerator), models.Stack()
    plan = placed()(plain, models.features())
    prepared = accelerator.prepare(adamw(plain.parameters()))
    model = ElixirModule(plain, plan)
    with pytest.raises(ElixirError, match="prepared by Accelerate.*ElixirAccelerator"):
        ElixirOptimizer(model, prepared)
    optimizer, before = accelerator.prepare(ElixirOptimizer(model, adamw(plain.parameters()))), model.state_dict()
    accelerator.backward(model(models.features()))
    optimizer.step()
    assert not torch.equal(model.state_dict()["head.weight"], before["head.weight"])


def small_loop(kind, loader=None, **options):
    """The accelerator, and a function that trains for an epoch and returns the losses."""
    seed_all(0)
    accelerator, model = fresh(kind, **options), nn.Linear(32, 5)
    loader = DataLoader(torch.randn(8, 32), 4) if loader is None else loader
    model, optimizer, loader = accelerator.prepare(model, adamw(model.parameters()), loader)

    def train():
        losses = []
        for x in loader:
            accelerator.backward(loss := model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    return accelerator, train


@pytest.mark.parametrize("later", [Accelerator, ElixirAccelerator])
def test_the_later_checkpoint_in_a_folder_is_loaded(tmp_path, later):
    def save(kind, epochs):
        accelerator, train = small_loop(kind)
        for _ in range(epochs):
            train()
        accelerator.save_state(tmp_path)
        return train()

    def resumed():
        accelerator, train = small_loop(ElixirAccelerator)
        accelerator.load_state(tmp_path)
        return train()

    save(ElixirAccelerator, 1)
    assert_same(save(later, 0), resumed())  # Before the first step, both save plain files.
    assert_same(save(ElixirAccelerator, 2), resumed())


@pytest.mark.thorough
def test_a_model_that_was_built_empty_is_saved_before_the_first_step(tmp_path):
    llama().save_pretrained(tmp_path / "weights")
    with init_empty_weights():
        model = llama()
    accelerator = fresh(ElixirAccelerator, weights=tmp_path / "weights", sample=pad(rows(2)), solver="greedy")
    accelerator.prepare(model)
    accelerator.save_state(tmp_path / "state")
    accelerator.load_state(tmp_path / "state")
    assert_same(dict(accelerator.get_state_dict(model)), llama().state_dict())


def table():
    return torch.randn(24, 32, generator=torch.Generator().manual_seed(1))


class Running(IterableDataset):
    def __init__(self):
        self.rows = (row for row in table())

    def __iter__(self):
        yield from self.rows


class Positioned(IterableDataset):
    def __iter__(self):
        self.left = list(table())
        while self.left:
            yield self.left.pop()


class Noise:
    """Makes its generator on first use, as the collators of Transformers do."""

    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(0)
        return torch.stack(rows) + torch.randn(32, generator=self.generator)


class Augmented:
    def __init__(self):
        self.transforms = [partial(lambda draws, row: row * draws.random(), random.Random(0))]

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transforms[0](table()[index])


def in_drawn_batches():
    sampler = RandomSampler(range(24), generator=torch.Generator().manual_seed(0))
    return DataLoader(table(), batch_sampler=BatchSampler(sampler, 4, False))


STATEFUL = {
    "a running generator": lambda: DataLoader(Running(), 4),
    "a position": lambda: DataLoader(Positioned(), 4),
    "a collator's generator": lambda: DataLoader(table(), 4, collate_fn=Noise()),
    "a transform's generator": lambda: DataLoader(Augmented(), 4),
    "a sampler's generator": in_drawn_batches,
}


@pytest.mark.parametrize("case", STATEFUL)
def test_planning_leaves_the_loops_data_as_it_is(case):
    def two_epochs(kind):
        train = small_loop(kind, STATEFUL[case]())[1]
        return train() + ([] if "running" in case else train())

    assert_same(two_epochs(ElixirAccelerator), two_epochs(Accelerator))


def test_a_save_hook_can_get_the_master_weights(tmp_path):
    (accelerator, train), seen = small_loop(ElixirAccelerator, mixed_precision="bf16"), {}
    try:
        train()
        accelerator.register_save_state_pre_hook(lambda own, *_: seen.update(accelerator.get_state_dict(own[0])))
        accelerator.save_state(tmp_path)
    finally:
        AcceleratorState._reset_state()
    torch.testing.assert_close(seen, dict(accelerator.elixir.state_dict()), rtol=0, atol=0)


def test_16_bit_training_needs_a_prepared_optimizer():
    accelerator = fresh(ElixirAccelerator, mixed_precision="bf16")
    try:
        model = accelerator.prepare(nn.Linear(32, 5))
        loss = model(models.features()).sum()
        with pytest.raises(ElixirError, match="no optimizer of this model has been prepared.*accelerator.prepare"):
            accelerator.backward(loss)
        accelerator.prepare(adamw(model.parameters()))
        accelerator.backward(loss)
    finally:
        AcceleratorState._reset_state()


def test_joining_works_with_even_batches_and_is_otherwise_refused(monkeypatch):
    def losses(kind, block):
        accelerator, train = small_loop(kind)
        with block(accelerator):
            return train()

    @contextlib.contextmanager
    def joined(accelerator):
        with monkeypatch.context() as patch:
            patch.setattr(Accelerator, "multi_device", True)  # Accelerate joins only on several GPUs.
            patch.setattr(torch.distributed, "get_rank", lambda _: 0)
            with pytest.raises(ElixirError, match="cannot join uneven inputs.*even_batches=True"):
                accelerator.join_uneven_inputs(accelerator._models, even_batches=False).__enter__()
            (block := accelerator.join_uneven_inputs(accelerator._models)).__enter__()
        yield
        block.__exit__(None, None, None)

    assert_same(losses(ElixirAccelerator, joined), losses(Accelerator, contextlib.nullcontext))


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_stock_checkpoint_gives_its_loss_scale(tmp_path, has_trained):
    small_loop(Accelerator)[0].save_state(tmp_path)
    torch.save(torch.amp.GradScaler("cpu", init_scale=64.0).state_dict(), tmp_path / "scaler.pt")  # As on a GPU.
    accelerator, train = small_loop(ElixirAccelerator, mixed_precision="fp16", solver="greedy")
    try:
        if has_trained:
            train()
        accelerator.load_state(tmp_path)
        train()
    finally:
        AcceleratorState._reset_state()
    assert accelerator.elixir._runtime.loss_scale.state_dict() == {"scale": 64.0, "good_steps": 2, "skipped_steps": 0}


@pytest.mark.parametrize("is_safetensors", [True, thorough(False)])
def test_a_stock_checkpoint_with_tied_weights_fills_a_wrapped_models_masters(tmp_path, is_safetensors):
    def prepared(accelerator, seed):
        seed_all(seed)
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        model[1].weight = model[0].weight
        return accelerator.prepare(model)

    expected = prepared(stock := fresh(Accelerator), 0).state_dict()
    stock.save_state(tmp_path, safe_serialization=is_safetensors)
    try:
        model = prepared(ours := fresh(ElixirAccelerator, mixed_precision="bf16", solver="greedy"), 1)
        model(models.features())
        ours.load_state(tmp_path)
    finally:
        AcceleratorState._reset_state()
    torch.testing.assert_close(dict(ours.get_state_dict(model)), dict(expected), rtol=0, atol=0, check_device=False)
