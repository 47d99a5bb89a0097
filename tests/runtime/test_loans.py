"""Blocks that get plain weights: kernels with raw pointers work, and no use of a weight is ever silently wrong."""

import ctypes
import logging
import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import models
from elixir_planner import ElixirError
from elixir_runtime import ElixirOptimizer, gpu_device
from elixir_runtime.engine.lazy_tensor import LazyTensor
from parity import OFFLOADED, ROUTES, Averaged, by_turns, compare, placed, plain_loop, sgd, tightest, wrap
from ranks import on_ranks
from train_steps import own_loss, ragged_features, steps_of


def lending(placement=OFFLOADED, mode="keep", depth=1, group_size=1):
    """Like `placed`, with plain weights for every block, as if each had kernels of its own."""

    def make(model, inp, **options):
        names = tuple(f"blocks.{index}" for index in range(len(model.blocks)))
        return replace(placed(placement, mode, depth, group_size)(model, inp, **options), plain_weight_blocks=names)

    return make


def _stack_of(kind):
    def build():
        model = models.Routed(0)
        model.blocks = nn.ModuleList(kind() for _ in range(4))
        return model

    return build


def _with_compiled_blocks(model, backend="eager"):
    for block in model.blocks:
        block.compile(backend=backend)
    return model


def _wide(step=0):
    return models.features(step, rows=64)


def _through_pointer(weight):
    """A copy of the weight, read as a C extension would: from its storage."""
    if type(weight).__name__ == "FakeTensor" or weight.is_cuda:
        return weight.detach().clone()
    copy = torch.empty(weight.shape)
    ctypes.memmove(copy.data_ptr(), weight.untyped_storage().data_ptr() + 4 * weight.storage_offset(), weight.nbytes)
    return copy


class _RawProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ _through_pointer(weight).T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ _through_pointer(weight), grad.T @ x


class _RawBlock(models.Residual):
    def forward(self, x):
        assert isinstance(self.up.weight, nn.Parameter) and not isinstance(self.up.weight, LazyTensor)
        return x + self.down(torch.tanh(_RawProduct.apply(self.norm(x), self.up.weight)))


@on_ranks(2)
def test_raw_pointers_in_both_passes_and_every_mode():
    turns = by_turns(*ROUTES.values())
    plans = [lending(turns, mode) for mode in ("keep", "offload", "recompute+offload")] + [lending(depth=0)]
    for model in compare(_stack_of(_RawBlock), plain_loop(_wide), _wide(), plans):
        stats = model.memory_stats()
        assert stats["loans"] > 0 and stats["misses"] == stats["pool_overflows"] == 0
        assert "blocks.0.up.bias" not in model.gradients()


class _Borrowing(models.Residual):
    """Once it has `others`, it reads their weights in mid-call, which the trace never saw."""

    others = ()

    def forward(self, x):
        view = self.down.weight.T
        hidden = torch.tanh(self.up(self.norm(x)))
        for other in self.others:
            hidden = hidden + other.up(x)
        return x + hidden @ view


@on_ranks(1, 2)
def test_a_fetch_outside_the_schedule_overwrites_no_loan():
    def loop(run):
        blocks = run.inner.blocks
        if models.rank() == 0:
            vars(blocks[0])["others"] = tuple(blocks[1:])
        plain_loop()(run)

    (model,) = compare(_stack_of(_Borrowing), loop, plans=[lending(depth=0)])
    assert model.memory_stats()["pool_overflows"] > 0 or models.rank() > 0


class _Keeping(models.Residual):
    kept = None

    def forward(self, x):
        if self.kept is None:
            self.kept = self.up.weight.detach()[:32]
        return super().forward(x) + x @ self.kept


@on_ranks(2)
def test_a_view_that_a_block_keeps_follows_the_updates():
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    logging.getLogger("elixir_runtime").addHandler(handler)
    try:
        (model,) = compare(_stack_of(_Keeping), plans=[lending(mode="recompute", depth=0)])
    finally:
        logging.getLogger("elixir_runtime").removeHandler(handler)
    assert [record.getMessage().partition(", or")[0] for record in records] == ["blocks.0 keeps blocks.0.up.weight"]
    assert model.memory_stats()["pool_overflows"] > 0


_EDITS = {
    "in place": lambda weight: weight.detach().mul_(0.5),
    "through data": lambda weight: weight.data.clamp_(-0.01, 0.01),
    "by assignment": lambda weight: setattr(weight, "data", weight.data * 0.5),
}


class _Editing(models.Residual):
    edit = None

    def forward(self, x):
        if self.edit:
            _EDITS[self.edit](self.up.weight)
        return super().forward(x)


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@on_ranks(1)
def test_an_edit_that_the_trace_did_not_see_is_refused(backend):
    def build():
        torch.compiler.reset()
        model = _stack_of(_Editing)()
        if backend:
            model.blocks[1].compile(backend=backend)
        return model

    for edit in _EDITS:
        model, _ = wrap(build, lending())
        model.blocks[1].edit = edit
        with pytest.raises(ElixirError, match="blocks.1 edited blocks.1.up.weight in place"):
            model(models.features())
        assert isinstance(model.blocks[1].up.weight, LazyTensor)


def _only_the_last_block_offloaded(chunk):
    is_last = any(member.name.startswith("blocks.3.") for member in chunk.members)
    return OFFLOADED if is_last else ROUTES["resident"]


@pytest.mark.parametrize("edit", [None, *_EDITS])
@on_ranks(2)
def test_a_persistent_weight_takes_no_loan_and_keeps_its_edits(edit):
    def loop(run):
        run.inner.blocks[0].edit = edit
        plain_loop()(run)

    (model,) = compare(_stack_of(_Editing), loop, plans=[lending(_only_the_last_block_offloaded)])
    assert {type(weight) for weight in model.blocks[0].parameters()} == {nn.Parameter}
    lazy = [weight for weight in model.blocks.parameters() if isinstance(weight, LazyTensor)]
    before = model.memory_stats()["loans"]
    with torch.no_grad():
        model(models.features().to(gpu_device()))
    assert model.memory_stats()["loans"] - before == len(lazy) > 0


class _Swapping(models.Residual):
    """Once it is told to, it also computes with another weight, and then puts its own back."""

    swaps = False

    def forward(self, x):
        if not self.swaps:
            return super().forward(x)
        backup = self.up.weight.data
        self.up.weight.data = backup * 0.5
        with torch.no_grad():
            other = super().forward(x)
        self.up.weight.data = backup
        return super().forward(x) + 0.1 * other


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@on_ranks(1)
def test_a_block_may_swap_a_weight_and_put_it_back(backend):
    def build():
        torch.compiler.reset()
        model = _stack_of(_Swapping)()
        return _with_compiled_blocks(model, backend) if backend else model

    def loop(run):
        run.inner.blocks[0].swaps = run.inner.blocks[3].swaps = True  # One is persistent, and one is lent.
        plain_loop()(run)

    (model,) = compare(build, loop, plans=[lending(_only_the_last_block_offloaded)])
    assert model.memory_stats()["loans"] > 0


@on_ranks(1)
def test_autograd_overlooks_an_edit_through_a_persistent_weights_data():
    def loop(run):
        run.inner.blocks[0].edit = "through data"
        (run(models.features(0)) + run(models.features(1))).backward()
        run.step()

    compare(_stack_of(_Editing), loop, plans=[lending(_only_the_last_block_offloaded)], reference=Averaged)


@on_ranks(1)
def test_a_block_may_not_change_a_persistent_weights_dtype():
    model, _ = wrap(models.Stack, lending(_only_the_last_block_offloaded))
    up = model.blocks[0].up
    up.register_forward_pre_hook(lambda *_: setattr(up.weight, "data", up.weight.data.double()))
    with pytest.raises(ElixirError, match="fixed by the plan"):
        model(models.features().to(gpu_device()))
    assert type(up.weight) is nn.Parameter


@pytest.mark.parametrize("edit", list(_EDITS))
@on_ranks(1)
def test_a_compiled_block_that_edits_its_weights_keeps_them_lazy(edit):
    def build():
        model = _with_compiled_blocks(_stack_of(_Editing)())
        model.blocks[1].edit = edit
        return model

    (model,) = compare(build, plain_loop(steps=2), plans=[placed()])
    assert model.plan.plain_weight_blocks == ("blocks.0", "blocks.2", "blocks.3")


class _TwoAdapters(models.Residual):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(32, 32).requires_grad_(False)
        self.trained, self.frozen = nn.Linear(32, 32), nn.Linear(32, 32).requires_grad_(False)

    def forward(self, x):
        return super().forward(x) + (self.trained if torch.is_grad_enabled() else self.frozen)(x)


def _against_the_frozen_adapter(model, x):
    with torch.no_grad():
        reference = model(x)
    (model(x) - reference).square().backward()


@pytest.mark.parametrize("mode", ["keep", "recompute"])
@on_ranks(2)
def test_the_schedule_has_the_weights_that_a_call_borrows_and_does_not_use(mode):
    def build():
        return _with_compiled_blocks(_stack_of(_TwoAdapters)())

    def loop(run):
        for step in range(2):
            _against_the_frozen_adapter(run, _wide(step))
            run.step()

    plans = [placed(mode=mode)]
    (model,) = compare(build, loop, _wide(), plans, step_fn=_against_the_frozen_adapter, reference=Averaged)
    stats = model.memory_stats()
    assert stats["loans"] > 0 and stats["misses"] == stats["pool_overflows"] == stats["late_reductions"] == 0


class _Checkpointed(models.Stack):
    def __init__(self, is_trainable):
        super().__init__(12)
        for block in self.blocks:
            block.unused = nn.Linear(128, 128).requires_grad_(is_trainable)
        _with_compiled_blocks(self)

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x).square().mean()


@pytest.mark.parametrize("is_trainable", [False, True])
@on_ranks(1)
def test_the_models_own_checkpoint_borrows_unused_weights_within_the_schedule(is_trainable):
    (model,) = compare(lambda: _Checkpointed(is_trainable), plain_loop(steps=2), plans=[tightest])
    stats = model.memory_stats()
    assert stats["loans"] > 0 and stats["misses"] == stats["pool_overflows"] == 0
    assert stats["held_device_bytes"] < sum(chunk.size_bytes for chunk in model.plan.chunks) / 2


@on_ranks(2)
def test_gradients_of_gradients_and_two_passes_in_flight():
    def loop(run):
        first, second = run(models.features(0)), run(models.features(1))
        grads = torch.autograd.grad(first, list(run.inner.blocks.parameters()), create_graph=True)
        (second + sum(grad.square().sum() for grad in grads)).backward()
        run.step()

    for model in compare(models.Stack, loop, plans=[lending(), lending(mode="recompute")], reference=Averaged):
        assert model.memory_stats()["loans"] > 0


@on_ranks(1)
def test_each_gradient_is_taken_as_soon_as_it_is_made():
    model, _ = wrap(models.Stack, lending())
    block, order = model.blocks[1], []
    block.down.weight.register_post_accumulate_grad_hook(lambda _: order.append("down's gradient"))
    block.up.register_full_backward_pre_hook(lambda *_: order.append("up's backward"))
    model(models.features().to(gpu_device())).backward()
    assert order == ["down's gradient", "up's backward"] and model.memory_stats()["loans"] > 0


def _loans_in_a_group(model, optimizer, size):
    before = model.memory_stats()
    model.train_step([_wide(number) for number in range(size)], optimizer, own_loss)
    after = model.memory_stats()
    assert after["groups"] == before["groups"] + 1 and after["misses"] == after["pool_overflows"] == 0
    return after["loans"] - before["loans"]


@on_ranks(2)
def test_a_group_shares_its_loans_and_the_pool_recalls_them():
    plans = [lending(by_turns(*ROUTES.values()), "recompute+offload", group_size=4), lending(depth=0, group_size=4)]
    for model in compare(_stack_of(_RawBlock), steps_of(_wide, count=4, steps=2), _wide(), plans):
        optimizer = ElixirOptimizer(model, sgd(model.parameters()))
        assert _loans_in_a_group(model, optimizer, 4) == _loans_in_a_group(model, optimizer, 2) > 0


@on_ranks(1)
def test_the_gradients_of_a_shared_loan_are_summed_in_fp32():
    def gradients_and_loans(size):
        options = {"precision": "bf16", "gradient_dtype": "fp32", "optimizer": sgd, "max_norm": math.inf}
        model, optimizer = wrap(models.Stack, lending(mode="recompute", group_size=size), **options)
        seen = []
        optimizer.optimizer.register_step_pre_hook(lambda *_: seen.append(model.gradients()))
        model.train_step([ragged_features(number) for number in range(8)], optimizer)
        return seen, model.memory_stats()["loans"]

    (grouped, few), (alone, many) = gradients_and_loans(8), gradients_and_loans(1)
    torch.testing.assert_close(grouped, alone, rtol=1e-5, atol=1e-8)
    assert few == many / 4  # Those of the probe and of one group.


class _Repeating(models.Routed):
    def forward(self, x):
        return super().forward(x, path=(0, 1, 0, 2, 3))


def _tied():
    model = models.Stack()
    model.blocks[0].down.bias = model.blocks[0].norm.bias
    return model


@pytest.mark.parametrize(("build", "calls"), [(_Repeating, 2), (_tied, 1)])
@on_ranks(1)
def test_a_weight_with_gradients_from_two_places_is_lent_for_each_call(build, calls):
    (model,) = compare(build, steps_of(_wide, count=4, steps=1), _wide(), [lending(group_size=4)])
    optimizer = ElixirOptimizer(model, sgd(model.parameters()))
    extra = _loans_in_a_group(model, optimizer, 4) - _loans_in_a_group(model, optimizer, 3)
    assert extra == calls * len(list(model.blocks[0].parameters()))


class _Scaled(models.Residual):
    def forward(self, x):
        return super().forward(x) * self.up.weight.factor


class _Adjusting(models.Stack):
    """Calls one block again and again, and changes its weight in between."""

    def __init__(self):
        super().__init__()
        self.blocks[0] = _Scaled()

    def forward(self, x):
        weight = self.blocks[0].up.weight
        for weight.factor, is_trained in ((0.5, True), (2.0, True), (1.5, False)):
            weight.requires_grad_(is_trained)
            x = self.blocks[0](x)
        weight.requires_grad_(True)
        weight.factor = 1.0
        return super().forward(x)


@on_ranks(1)
def test_a_renewed_loan_follows_its_parameter():
    def loop(run):
        loss = run(models.features())
        if run.is_elixir:
            assert run.model.memory_stats()["loans"] == 6 * 6  # Six weights in seven calls, of which the second renews.
        loss.backward()
        run.step()

    compare(_Adjusting, loop, plans=[lending()])
