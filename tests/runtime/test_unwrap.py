"""The way back from a wrapped model to a plain one."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM

import mesh_models
import models
import resumable
from elixir_planner import ElixirError
from elixir_planner.utils import system
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, seed_all
from elixir_runtime.api import unwrap
from elixir_runtime.memory.flat_param import FlatParam
from elixir_runtime.verify.check import find_plan
from parity import adamw, mixed, placed, roomiest, thorough, wrap
from ranks import on_ranks
from resumable import assert_same


def outline(model):
    """All that wrapping could leave behind."""
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_load_state_dict_post_hooks")
    modules = [(id(m), sorted(vars(m)), [len(getattr(m, name)) for name in hooks]) for m in model.modules()]
    named = model.named_parameters(remove_duplicate=False)
    parameters = [(n, id(p), type(p), vars(p).copy(), p.dtype, p.device, p.stride(), p.requires_grad) for n, p in named]
    return modules, parameters, [(name, b.dtype, b.device) for name, b in model.named_buffers()]


def train(model, optimizer, batch):
    model.forward_backward(batch)
    optimizer.step()
    optimizer.zero_grad()


def as_dtypes_of(state, model):
    return {key: state[key].to(own.dtype) for key, own in model.state_dict().items()}


class Varied(resumable.Mixed):
    def __init__(self):
        super().__init__()
        self.norm, self.lstm = nn.BatchNorm2d(3), nn.LSTM(3, 3)
        self.row = self.first.weight[1]
        self.gain.source = "the user's"

    def forward(self, x):
        return super().forward(self.norm(x))


@pytest.mark.parametrize(
    "plan, precision, dtype",
    [
        ("offloaded", "bf16", torch.float32),
        ("mixed", None, torch.float32),
        thorough("roomiest", None, torch.bfloat16),
        thorough("mixed", "fp16", torch.float32),
    ],
)
@on_ranks(2)
def test_the_model_comes_back_as_it_was_with_its_trained_weights(plan, precision, dtype):
    seed_all(0)
    inner, batch = Varied(), resumable.batch(0).to(dtype)
    inner.to(dtype).row = inner.first.weight[1]
    calls = []
    inner.first.bias.register_hook(calls.append)
    make_plan = {"offloaded": placed(), "mixed": mixed, "roomiest": roomiest}[plan]
    plan, before = make_plan(inner, batch, precision=precision), outline(inner)
    for _ in range(2):
        start = copy.deepcopy(inner.state_dict())
        model = ElixirModule(inner, plan)
        optimizer = ElixirOptimizer(model, adamw(inner.parameters()))
        model._runtime.loss_scale.scale = 4.0
        train(model, optimizer, batch)
        trained, stats = model.state_dict(), model.memory_stats()
        assert model.unwrap() is inner is model.unwrap()
        assert outline(inner) == before and model._engine.closed
        assert_same(dict(inner.state_dict()), as_dtypes_of(trained, inner))
        assert not torch.equal(inner.first.weight, start["first.weight"])
        assert inner.row._base is inner.first.weight and torch.equal(inner.row, inner.first.weight[1])
        assert model.memory_stats().keys() == stats.keys()
    for use in (optimizer.step, optimizer.state_dict, model.state_dict, lambda: model(batch)):
        with pytest.raises(ElixirError, match="unwrapped"):
            use()
    calls.clear()
    inner(batch).backward()
    assert len(calls) == 1 and type(inner.first.weight.grad) is torch.Tensor


@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"pipeline": 2, "microbatches": 2}])
@on_ranks(2)
def test_a_meta_model_on_a_mesh(mesh, tmp_path):
    with torch.device("meta"):
        inner = mesh_models.llama()
    batch = mesh_models.tokens(0)
    plan = find_plan(inner, batch, nproc=2, solver="greedy", precision="bf16", **mesh)
    before = outline(inner)
    model = ElixirModule(inner, plan)
    train(model, ElixirOptimizer(model, adamw(inner.parameters())), batch)
    trained = dict(model.state_dict())
    inner.save_pretrained(tmp_path)
    model.unwrap()
    assert_same(dict(inner.state_dict()), trained)
    assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()), trained)
    assert inner.lm_head.weight is inner.model.embed_tokens.weight
    assert [p[:4] for p in outline(inner)[1]] == [p[:4] for p in before[1]]
    inner(**batch).loss.backward()
    assert all(p.grad.is_cpu for p in inner.parameters())
    again = ElixirModule(inner, plan)
    assert_same(dict(again.state_dict()), trained)
    again.close()


@on_ranks(2)
def test_one_rank_unwraps_alone_and_the_other_later():
    model, optimizer = wrap(models.Stack, mixed)
    train(model, optimizer, models.features())
    trained = dict(model.state_dict())
    for rank in range(2):
        if rank == models.rank():
            with mock.patch.object(unwrap, "_PATIENCE_SECONDS", 0.1):
                model.unwrap().head.weight.data.zero_()
        dist.barrier()
    assert not model._engine.closed
    model.close()
    assert_same(dict(model.module.state_dict()), {**trained, "head.weight": torch.zeros(4, 32)})


@on_ranks(2)
def test_host_memory_is_freed_on_the_way():
    model, optimizer = wrap(models.Stack, placed(), precision="bf16")
    train(model, optimizer, models.features())
    flat_params = model._engine.flat_params
    states = [
        weakref.ref(tensor.untyped_storage())
        for flat_param in flat_params
        for tensor in (flat_param.grad, *flat_param.state)
    ]
    weights = [
        weakref.ref(tensor.untyped_storage())
        for flat_param in flat_params
        for tensor in (flat_param.weights, flat_param.remainder)
    ]
    held, read = [], unwrap.read_weights

    def counting(*args):
        gc.collect()
        held.append([sum(storage() is not None for storage in kind) for kind in (states, weights)])
        return read(*args)

    with mock.patch.object(unwrap, "read_weights", counting):
        model.unwrap()
    assert len(flat_params) > 2 and held == [[0, 2 * left] for left in range(len(flat_params), 0, -1)]


@on_ranks(2)
def test_refusals_and_interruptions_lose_no_weight():
    model, optimizer = wrap(models.Stack, placed())
    with mock.patch.object(system, "host_memory", lambda: (-(2**30) if models.rank() else 2**30, 2**30)):
        with pytest.raises(ElixirError, match="still wrapped"):
            model.unwrap()
    hook = model.head.register_forward_hook(lambda *_: model.unwrap())
    with pytest.raises(ElixirError, match="inside its forward"):
        model(models.features())
    hook.remove()
    train(model, optimizer, models.features())
    hook = model.head.register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        model(models.features())
    hook.remove()
    trained, read, calls = dict(model.state_dict()), unwrap.read_weights, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return read(*args)

    with mock.patch.object(unwrap, "read_weights", interrupted), pytest.raises(KeyboardInterrupt):
        model.unwrap()
    assert_same({name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters()}, trained)
    assert_same(dict(model.unwrap().state_dict()), trained)

    inner, allocate = model.module, FlatParam.allocate_gradient
    no_room = mock.Mock(side_effect=torch.OutOfMemoryError("no room"))
    with mock.patch.object(FlatParam, "allocate_gradient", no_room if models.rank() else allocate):
        with pytest.raises(torch.OutOfMemoryError if models.rank() else ElixirError, match="no room"):
            ElixirModule(inner, model.plan)
    inner.extra = nn.Parameter(torch.empty(3, device="meta"))
    with pytest.raises(ElixirError, match="no reset_parameters"):
        ElixirModule(inner, placed()(inner, models.features()))
    assert inner.extra.is_meta
    del inner.extra
    assert_same(dict(inner.state_dict()), trained)


@on_ranks(1)
def test_what_the_plan_refuses_works_after_unwrapping():
    model, optimizer = wrap(models.Stack, roomiest)
    trained = dict(model.state_dict())
    trained["head.weight"] = torch.ones(5, 32)
    model.head.weight.data = torch.ones(5, 32, device=gpu_device())
    with pytest.raises(ElixirError, match="fixed by the plan"):
        optimizer.step()
    assert_same(dict(model.unwrap().state_dict()), trained)


class _Tally(torch.nn.Module):
    """Like a metric of torchmetrics, it moves a tensor that is neither a parameter nor a buffer."""

    def __init__(self):
        super().__init__()
        self.total, self.moves = torch.zeros(()), 0

    def _apply(self, fn):
        self.total, self.moves = fn(self.total), self.moves + 1
        return self


@on_ranks(1)
def test_a_module_that_moves_its_own_tensors_goes_to_the_device_and_back():
    inner = models.Stack(1)
    inner.tally = _Tally()
    model = ElixirModule(inner, placed()(inner, models.features()))
    assert (inner.tally.moves, inner.tally.total.device) == (1, gpu_device())
    model.unwrap()
    assert inner.tally.moves == 2 and inner.tally.total.is_cpu
