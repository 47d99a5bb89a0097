"""Weights and buffers between steps: reading, editing, copying and initialising them, and several models at once."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import models
from elixir_planner import ElixirError
from elixir_runtime import ElixirModule, gpu_device, seed_all
from parity import PLANS, adamw, compare, mixed, placed, plain_loop, roomiest, tightest, world, wrap
from ranks import on_ranks


def _between_steps(action, plans=(*PLANS, roomiest)):
    def loop(run):
        for step in range(2):
            run(models.features(step)).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
            action(run)
        run.see(run(models.features()))
        run.see_weights()

    return compare(models.Stack, loop, plans=plans)


@on_ranks(2)
def test_weights_can_be_read():
    def read(run):
        weight = run.inner.blocks[1].up.weight
        run.see([weight, weight[2, 3].item(), weight.T[1].tolist(), weight.detach().cpu().numpy().copy()])
        run.see([nn.utils.parameters_to_vector(run.model.parameters()), dict(run.inner.state_dict())])
        run.see(torch.from_dlpack(weight.detach()))
        assert repr(weight) == repr(nn.Parameter(weight.detach().clone()))
        assert f"{weight[0, 0]:.4f}" == f"{weight[0, 0].item():.4f}"

    _between_steps(read)


@on_ranks(2)
def test_edits_last():
    def edit(run):
        blocks = run.inner.blocks
        with torch.no_grad():
            blocks[0].up.weight.mul_(0.5)
            blocks[1].up.weight[3:40:2, 1] = 0.25
            blocks[1].down.weight.T[2].copy_(blocks[3].norm.weight)
            torch.add(blocks[0].up.bias, 0.1, out=blocks[2].up.bias)
        blocks[2].down.weight.data.clamp_(-0.05, 0.05)
        blocks[2].norm.weight.data -= 0.1
        blocks[3].up.weight.data = blocks[3].up.weight.data * 0.9
        dist.all_reduce(blocks[0].down.weight.data)
        nn.init.constant_(run.inner.head.bias, 0.1)
        run.see(run(models.features()))
        run.see_weights()
        run.inner.blocks[0].load_state_dict(blocks[1].state_dict())

    _between_steps(edit)


@on_ranks(2)
def test_copies_and_pickles_are_ordinary_models():
    def duplicate(run):
        for original in (run.inner, run.inner.state_dict()):
            torch.save(original, file := io.BytesIO())
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=original is not run.inner)
            run.see(loaded(models.features().to(gpu_device())) if original is run.inner else dict(loaded))
        twin = copy.deepcopy(run.model if run.is_elixir else run.inner)
        assert all(type(parameter) is nn.Parameter for parameter in twin.parameters())
        run.see(twin(models.features().to(gpu_device())))
        twin.head.weight.data.zero_()

    model, *_ = _between_steps(duplicate)
    with pytest.raises(ElixirError, match="state_dict"):
        torch.save(model, io.BytesIO())


@on_ranks(2)
def test_an_average_of_the_weights_can_be_kept_and_swapped_in():
    def average(run):
        utilities = torch.optim.swa_utils
        if not hasattr(run, "ema"):
            run.ema = utilities.AveragedModel(run.inner, multi_avg_fn=utilities.get_ema_multi_avg_fn(0.5))
        run.ema.update_parameters(run.inner)
        backups = [parameter.data for parameter in run.inner.parameters()]
        for parameter, mean in zip(run.inner.parameters(), run.ema.parameters(), strict=True):
            parameter.data = mean.data
        with torch.no_grad():
            run.see(run(models.features()))
        run.see_weights()
        for parameter, backup in zip(run.inner.parameters(), backups, strict=True):
            parameter.data = backup

    _between_steps(average)


@on_ranks(2)
def test_edits_and_swaps_keep_the_masters_that_they_do_not_change():
    model, _ = wrap(models.Stack, mixed, precision="bf16")
    expected = model.state_dict()
    for name, parameter in model.named_parameters():
        backup, parameter.data = parameter.data, torch.ones_like(parameter)
        assert (model.state_dict()[name] == 1).all() if name.endswith("up.bias") else True
        parameter.data = backup
        parameter.data[0] = expected[name][0] = 0
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@on_ranks(1)
def test_changes_that_the_plan_cannot_follow_are_refused():
    model, optimizer = wrap(models.Stack, placed())
    weight = model.head.weight
    with pytest.raises(ElixirError, match="fixed by the plan"):
        weight.data = torch.zeros(3, 3)
    with pytest.raises(ElixirError, match="precision="):
        model.half()
    with pytest.raises(ElixirError, match=r"clone\(\)"):
        weight.untyped_storage()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(weight)
    loss = model(models.features())
    with torch.no_grad():
        weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    model.module.head = nn.Linear(32, 2).to(gpu_device())
    model(models.features()).backward()
    with pytest.raises(ElixirError, match="head.weight was added or replaced"):
        optimizer.step()


class _Buffered(models.Stack):
    def __init__(self):
        super().__init__()
        self.blocks[1].norm = nn.BatchNorm1d(32)
        self.register_buffer("frequencies", 1 / 10000 ** (torch.arange(32) / 32))
        self.register_buffer("order", torch.arange(32).flip(0))

    def forward(self, x):
        return super().forward(x[:, self.order] * (1000 * self.frequencies).cos().to(x.dtype))


@on_ranks(2)
def test_buffers_follow_rank_zero_and_keep_their_dtypes():
    def loop(run):
        plain_loop()(run)
        with torch.no_grad():
            run.see(run.model.eval()(models.features().to(gpu_device())))

    compare(_Buffered, loop, plans=(tightest, placed(mode="recompute")))
    model, optimizer = wrap(_Buffered, mixed, precision="bf16")
    for step in range(2):
        model(models.features(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.inference_mode():
        loss = model.eval()(torch.linspace(-1, 1, 256).view(8, 32))
    seen = [None] * world()
    dist.all_gather_object(seen, (loss.item(), model.blocks[1].norm.running_mean.tolist()))
    assert seen[0] == seen[1]
    for name in ("frequencies", "order"):
        torch.testing.assert_close(getattr(model, name).cpu(), getattr(_Buffered(), name), rtol=0, atol=0)


@on_ranks(2)
def test_a_meta_model_is_initialised_by_its_own_code_alike_on_all_ranks():
    def build():
        with torch.device("meta"):
            model = models.Stack()
            model.blocks[1].norm = nn.BatchNorm1d(32)
        return model

    states = []
    for make_plan in (tightest, mixed):
        model, optimizer = wrap(build, make_plan)
        assert model.memory_stats()["misses"] == 0
        states.append(model.state_dict())
        seen = [None] * world()
        dist.all_gather_object(seen, [parameter.detach().sum().item() for parameter in model.parameters()])
        assert seen[0] == seen[1]
        model(models.features()).backward()
        optimizer.step()
    torch.testing.assert_close(*states, rtol=0, atol=0)
    weight = states[0]["blocks.0.up.weight"]
    assert weight.abs().max() <= 32**-0.5 and abs(weight.std() - 96**-0.5) < 0.01
    assert not torch.equal(weight, states[0]["blocks.1.up.weight"])
    assert (states[0]["blocks.1.norm.running_var"] == 1).all()

    def without_initialiser():
        model = build()
        model.gain = nn.Parameter(torch.ones(3, device="meta"))
        return model

    with pytest.raises(ElixirError, match="gain is on the meta device"):
        wrap(without_initialiser, mixed)


@on_ranks(2)
def test_a_student_learns_from_a_frozen_teacher():
    def loop(run):
        seed_all(3)
        teacher = models.Stack(3).requires_grad_(False)
        teacher = ElixirModule(teacher, placed()(teacher, models.features())) if run.is_elixir else teacher
        for step in range(2):
            batch = models.features(step).to(gpu_device())
            loss = run(batch)
            ((loss - teacher.to(gpu_device())(batch)).square() + teacher(batch * loss)).backward()
            run.step()

    compare(models.Stack, loop, plans=PLANS)


@on_ranks(2)
def test_closed_models_give_their_memory_back():
    def allocated():
        return torch.cuda.memory_allocated() if gpu_device().type == "cuda" else 0

    closed, held = [], []
    for _ in range(5):
        model, optimizer = wrap(models.Stack, mixed, optimizer=adamw)
        model(models.features()).backward()
        optimizer.step()
        tensors = [
            tensor
            for flat_param in model._engine.flat_params
            for tensor in (flat_param.weights, flat_param.grad, *flat_param.state)
        ]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        del tensors
        model.close()
        closed.append((model, optimizer))  # The memory must return although these are still held.
        gc.collect()
        assert not any(storage() is not None for storage in storages)
        held.append(allocated())
    assert held[-1] - held[0] <= 4 * 2048  # Each optimizer keeps a few scalars.
    for use in (lambda: model(models.features()), optimizer.step, lambda: model.head.weight.sum()):
        with pytest.raises(ElixirError, match="closed"):
            use()
