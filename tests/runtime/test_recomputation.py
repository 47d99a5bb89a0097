"""A block with state is recomputed as it first ran, or is kept, or raises. Its gradients are never silently wrong."""

import contextvars
import os
import threading
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import mesh_parity
import models
import stateful_blocks
from elixir_planner import ElixirError
from elixir_runtime import gpu_device
from parity import ROUTES, Averaged, compare, placed, plain_loop, thorough, tightest, wrap
from ranks import on_ranks
from stateful_blocks import wave

_batch = partial(models.features, rows=2048, width=16)
_RECOMPUTING = placed(ROUTES["resident"], "recompute")


class _Block(nn.Module):
    def __init__(self, scaler):
        super().__init__()
        self.up, self.scaler, self.down = nn.Linear(16, 64), scaler, nn.Linear(64, 16)

    def forward(self, x, *context):
        return x + self.down(self.scaler(torch.tanh(self.up(x)), *context))


class _Model(nn.Module):
    def __init__(self, make_scaler):
        super().__init__()
        self.blocks = nn.ModuleList(_Block(make_scaler()) for _ in range(4))

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = block(x, *self.prepare(index) or ())
        return x.square().mean()

    def prepare(self, index):
        """Runs before each block, and may return further arguments for it."""


class _Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, *context):
        return self.function(x, *context)


def _recomputed(plan):
    return [block.name for block in plan.blocks if "recompute" in block.mode]


def _compare(build, plans=(tightest,), steps=3, **options):
    return compare(build, plain_loop(_batch, steps), _batch(), plans, **options)[0].plan


def _every_kind():
    return nn.Sequential(*(kind() for kind in stateful_blocks.REPLAYED))


@pytest.mark.parametrize(
    "scaler",
    [stateful_blocks.TorchGenerator, stateful_blocks.TensorAttribute, _every_kind]
    + [thorough(kind) for kind in stateful_blocks.REPLAYED[1:] if kind is not stateful_blocks.TensorAttribute],
)
@on_ranks(2)
def test_a_blocks_own_state_is_replayed(scaler):
    assert _recomputed(_compare(partial(_Model, scaler)))


@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"pipeline": 2, "microbatches": 2}])
@on_ranks(2)
def test_state_is_replayed_on_a_mesh(mesh):
    def scaler():
        return nn.Sequential(stateful_blocks.TensorAttribute(), stateful_blocks.NestedObjects())

    task = mesh_parity.Task(
        partial(_Model, scaler), lambda seed: torch.randn(2048, 16, generator=torch.Generator().manual_seed(seed))
    )
    model = mesh_parity.compare(task, device_memory="least", **mesh)
    assert any(map(_recomputed, model.plan.local_plans))


@on_ranks(2)
def test_a_pipeline_still_finds_a_result_that_a_hook_keeps_in_the_models_own_object():
    task = mesh_parity.Task(partial(_Model, nn.Identity), lambda seed: torch.ones(8, 16))
    model, _ = mesh_parity.wrap(task, task.plan(pipeline=2, microbatches=2))
    inner = model.module
    inner.tracker = SimpleNamespace(losses=[])
    inner.blocks[0].up.register_forward_hook(lambda *call: inner.tracker.losses.append(call[2].mean()))
    with pytest.raises(ElixirError, match="hook on blocks.0.up keeps a result"):
        model.forward_backward(task.draw(0))


_FACTOR = 1.0
_VARIABLE = contextvars.ContextVar("factor", default=1.0)


class _Contextual(_Model):
    """Between the blocks, it changes what they read: in every kind of place at once."""

    factor = 1.0

    def __init__(self):
        context = SimpleNamespace(factor=1.0, tensor=torch.ones(()), local=threading.local(), parent=[self])

        def scale(x, given):
            held = context.factor * context.tensor.item() * context.local.factor * context.parent[0].own
            noise = torch.rand((), generator=given.generator).item()
            return x * wave(held + _FACTOR + _Contextual.factor + _VARIABLE.get() + given.factor + noise)

        super().__init__(lambda: _Apply(scale))
        self.context, self.given = context, SimpleNamespace(generator=torch.Generator().manual_seed(0))

    def prepare(self, index):
        global _FACTOR
        _FACTOR = _Contextual.factor = self.own = self.given.factor = wave(index)
        self.context.factor = self.context.local.factor = wave(index)
        self.context.tensor.fill_(wave(index))
        _VARIABLE.set(wave(index))
        return [self.given]


@on_ranks(2)
def test_a_context_that_the_parent_changes_between_blocks_is_replayed():
    assert _recomputed(_compare(_Contextual))


class _Late(_Model):
    """Its blocks get a context only from the sixth step on, which neither the trace nor a check sees."""

    def __init__(self):
        super().__init__(nn.Identity)
        self.calls, self.context = 0, SimpleNamespace()

    def prepare(self, index):
        self.calls += 1
        if self.calls > 20:
            context = self.context
            context.factor = wave(index)
            self.blocks[index].scaler.forward = lambda x: x * torch.full_like(x, context.factor)


@on_ranks(1)
def test_state_that_appears_late_is_replayed():
    assert _recomputed(_compare(_Late, [_RECOMPUTING], steps=7))


class _SharedSideLosses(_Model):
    def __init__(self):
        tracker = SimpleNamespace(losses=[])
        super().__init__(lambda: _Apply(lambda x: tracker.losses.append(x.square().mean()) or x))
        self.tracker = tracker

    def forward(self, x):
        loss = super().forward(x) + sum(self.tracker.losses)
        self.tracker.losses.clear()
        return loss


@on_ranks(1)
def test_side_losses_in_a_shared_list_are_collected_once():
    assert _recomputed(_compare(_SharedSideLosses, [_RECOMPUTING]))


class _LargeTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.zeros(2**17)

    def forward(self, x):
        return x * wave(self.table.add_(1)[0])


class _EditedArgument(_Model):
    def __init__(self):
        super().__init__(lambda: _Apply(lambda x, given: x * wave(given.count)))
        self.given = SimpleNamespace(count=torch.zeros(()))

    def prepare(self, index):
        self.given.count += 1
        return [self.given]


@pytest.mark.parametrize(
    "build, reason",
    [
        (partial(_Model, stateful_blocks.Iterator), "it holds a count object"),
        (partial(_Model, _LargeTable), "it edits a tensor of shape (131072,) in place"),
        (_EditedArgument, "it reads a tensor of shape (), which is edited before its backward pass"),
    ],
)
@on_ranks(2)
def test_a_block_that_cannot_be_replayed_is_kept_and_the_plan_says_why(build, reason):
    plan = _compare(build)
    assert "blocks.0" not in _recomputed(plan)
    assert any(note.startswith(f"blocks.0 is never recomputed: {reason}") for note in plan.notes)


def _edited_to_recompute(model, inp, **options):
    plan = placed(ROUTES["resident"])(model, inp, **options)
    return replace(plan, blocks=tuple(replace(block, mode="recompute") for block in plan.blocks))


@pytest.mark.parametrize("scaler", [stateful_blocks.Iterator, _LargeTable])
@on_ranks(2)
def test_a_plan_that_recomputes_such_a_block_raises(scaler):
    def build():
        return _Model(lambda: nn.Sequential(scaler(), nn.Tanh()))

    model, _ = wrap(build, _edited_to_recompute, _batch())
    with pytest.raises(ElixirError, match=r"recomputes blocks\.\d, but its second run.*recompute=False"):
        model(_batch()).backward()


def _scale_by_environment(x):
    return (x * float(os.environ.get("TEST_FACTOR", 1))).tanh()


@pytest.mark.parametrize(
    "healthy_steps, rows, training, dtype",
    [
        (1, 64, True, torch.float32),
        (7, 64, True, torch.bfloat16),
        (4, 32, True, torch.float32),
        (4, 64, False, torch.float32),
    ],
)
@on_ranks(1)
def test_hidden_state_is_caught_at_growing_intervals_and_in_a_new_shape_or_mode(healthy_steps, rows, training, dtype):
    sample = _batch(rows=64).to(dtype)
    model, _ = wrap(lambda: _Model(lambda: _Apply(_scale_by_environment)).to(dtype), _RECOMPUTING, sample)
    for _ in range(healthy_steps):
        model(sample).backward()
    loss = model.train(training)(sample[:rows])
    with mock.patch.dict(os.environ, TEST_FACTOR="1.5"), pytest.raises(ElixirError, match="its second run"):
        loss.backward()


@on_ranks(1)
def test_most_steps_are_not_checked():
    from elixir_runtime.activations import fingerprints

    model, _ = wrap(partial(_Model, nn.Identity), _RECOMPUTING, _batch(rows=64))
    checked = []
    for step in range(1, 18):
        with mock.patch.object(fingerprints, "_differ", wraps=fingerprints._differ) as compared:
            model(_batch(rows=64)).backward()
        if compared.called:
            checked.append(step)
    assert checked == [1, 2, 4, 8, 16]


def _fresh_noise(x):
    """It differs from run to run, as the order of a GPU's atomic additions does."""
    generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
    return torch.randn(x.shape, generator=generator).to(x)


class _SavesScratch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(_fresh_noise(x))
        return x * (1 + 2 * torch.finfo(x.dtype).eps * _fresh_noise(x))

    @staticmethod
    def backward(ctx, grad):
        assert ctx.saved_tensors
        return grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(1)
def test_rounding_noise_and_saved_scratch_memory_are_not_refused(dtype):
    sample = _batch().to(dtype)
    model, _ = wrap(lambda: _Model(lambda: _Apply(_SavesScratch.apply)).to(dtype), _edited_to_recompute, sample)
    for _ in range(2):
        model(sample).backward()
    assert len(_recomputed(model.plan)) == 4 and len(model.gradients()) == 16


def _scatter(x):
    groups = torch.arange(len(x), device=x.device) % 64
    return (torch.zeros_like(x[:64]).index_add(0, groups, x)[groups] / 8).tanh()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@on_ranks(1)
def test_atomic_additions_are_not_refused(dtype):
    sample = _batch().to(gpu_device(), dtype)
    model, _ = wrap(lambda: _Model(lambda: _Apply(_scatter)).to(dtype), _RECOMPUTING, sample)
    for _ in range(8):
        model(sample).backward()
    assert _recomputed(model.plan) and len(model.gradients()) == 16


@on_ranks(1)
def test_a_compiled_block_is_replayed_and_checked():
    def build(scaler):
        torch.compiler.reset()
        model = _Model(scaler)
        model.blocks = nn.ModuleList(torch.compile(block, backend="aot_eager") for block in model.blocks[:2])
        return model

    assert _recomputed(_compare(partial(build, stateful_blocks.TensorAttribute), [_RECOMPUTING], reference=Averaged))
    model, _ = wrap(partial(build, _LargeTable), _edited_to_recompute, _batch())
    with pytest.raises(ElixirError, match="its second run"):
        model(_batch()).backward()


class _Nested(_Model):
    """It calls a part of its first block itself too, as a diffusion transformer does its timestep embedding."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.GELU(), nn.Linear(256, 64)))

    def forward(self, x):
        return super().forward(x) + self.blocks[0].scaler(x.repeat(1, 4)).square().mean()


@on_ranks(1)
def test_a_block_inside_another_takes_the_outer_ones_mode():
    plan = placed(ROUTES["resident"], "offload")(_Nested(), _batch())
    assert {"blocks.0", "blocks.0.scaler"} <= {block.name for block in plan.blocks}
    for outer, inner, runs in [("recompute", "recompute", 4), ("recompute", "offload", 3), ("keep", "recompute", 3)]:
        modes = {"blocks.0": outer, "blocks.0.scaler": inner}
        blocks = tuple(replace(block, mode=modes.get(block.name, "keep")) for block in plan.blocks)

        def edited(*_, blocks=blocks, **__):
            return replace(plan, blocks=blocks)

        _compare(_Nested, [edited], steps=1)
        model, calls = wrap(_Nested, edited, _batch())[0], mock.Mock(return_value=None)
        model.module.blocks[0].scaler[0].register_forward_pre_hook(calls)
        model(_batch()).backward()
        assert calls.call_count == runs


@on_ranks(1)
def test_what_another_thread_writes_during_a_second_run_stays():
    for start in stateful_blocks.THREADS:
        log = stateful_blocks.Log()
        model, _ = wrap(partial(_Model, nn.Identity), _RECOMPUTING, _batch(rows=64))
        for block in model.module.blocks:
            block.up.register_forward_hook(lambda *_, log=log: log.ask())
        with log.served(start):
            for _ in range(3):
                model(_batch(rows=64)).backward()
        assert log.asked == 3 * (4 + len(_recomputed(model.plan))) > 12 and log.is_whole()


@on_ranks(1)
def test_a_block_that_reads_what_another_thread_writes_is_checked_at_every_call():
    log = stateful_blocks.Log()
    scaler = partial(_Apply, lambda x: (x * wave(log.count)).tanh())
    model, _ = wrap(partial(_Model, scaler), _RECOMPUTING, _batch(rows=64))
    with log.served(stateful_blocks.by_closure):
        for _ in range(5):
            model(_batch(rows=64)).backward()
        loss = model(_batch(rows=64))
        log.ask()
        with pytest.raises(ElixirError, match="another thread"):
            loss.backward()


class _Monitor:
    def __init__(self):
        self.batches = iter(torch.utils.data.DataLoader(range(9)))
        self.files = [(f"{number}.jpg", number) for number in range(5000)]
        self.images = list(torch.zeros(200, 3, 64, 64))
        self.state = SimpleNamespace(calls=0)

    def scale(self, module, inputs, output):
        self.state.calls += 1
        return output * wave(self.state.calls)


class _Monitored(_Model):
    def __init__(self, has_data=True):
        super().__init__(nn.Identity)
        self.monitor = _Monitor()
        if not has_data:
            del self.monitor.batches, self.monitor.files, self.monitor.images
        proxy = weakref.proxy(self.monitor)
        for block in self.blocks:
            block.up.register_forward_hook(lambda *call: proxy.scale(*call))


@on_ranks(1)
def test_a_proxy_is_followed_and_data_that_a_block_never_reads_costs_nothing():
    plan = _compare(_Monitored)
    assert _recomputed(plan)
    assert plan.predicted.device_bytes == tightest(_Monitored(has_data=False), _batch()).predicted.device_bytes


@on_ranks(1)
def test_activations_that_a_hook_collects_are_not_copied():
    model, _ = wrap(partial(_Model, stateful_blocks.TensorAttribute), _RECOMPUTING, _batch(rows=64))
    collected = []
    for block in model.module.blocks:
        block.up.register_forward_hook(lambda *call: collected.append(call[2].detach()))
    for _ in range(4):
        clone = mock.Mock(wraps=torch.clone)
        with mock.patch.object(torch.Tensor, "clone", lambda tensor, clone=clone: clone(tensor)):
            model(_batch(rows=64)).backward()
        assert {call.args[0].numel() for call in clone.call_args_list} == {1}  # The blocks' own counts.
    assert len(collected) == 16


@on_ranks(1)
def test_a_late_edit_to_a_tensor_that_is_not_copied_brings_the_next_check_forward():
    tables = [torch.ones(2048)]
    scaler = partial(_Apply, lambda x: (x * tables[0][:64].clone().to(x.device)).tanh())
    model, _ = wrap(partial(_Model, scaler), _RECOMPUTING, _batch(rows=64))
    for _ in range(4):
        model(_batch(rows=64)).backward()
    with pytest.raises(ElixirError, match="its second run"):
        for _ in range(2):
            loss = model(_batch(rows=64))
            tables[0] += 1
            loss.backward()
