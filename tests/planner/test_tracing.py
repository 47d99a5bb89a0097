"""The tracer leaves no mark, sees what really happens, and says what it had to assume."""

import copy
import functools
import gc
import queue
import random
from collections import UserDict, namedtuple
from collections.abc import MutableMapping
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import models
from elixir_planner import ElixirError, search
from elixir_planner.plan.placement import Placement
from elixir_planner.tracing.tracer import trace_step
from elixir_planner.utils.pytree import map_tensors
from elixir_runtime import ElixirModule, check
from parity import placed
from peak_memory import cpu_peak


def plan_of(model, inp, **options):
    return search(model, inp, 2, **{"hardware": "cpu", "solver": "greedy", **options})


def trace_of(model, inp, step_fn=None, precision=None, gpu=False):
    return trace_step(model, inp, step_fn, precision, gpu)


class Custom(nn.Module):
    """Three layers, and a forward given as a function of (self, x)."""

    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
        self.run = forward

    def forward(self, x):
        return self.run(self, x).square().mean()


class Stateful(models.Stack):
    def __init__(self):
        super().__init__(depth=2, dropout=0.5)
        self.norm, self.calls, self.history, self.tables = nn.BatchNorm1d(32), 0, [], {"mean": torch.zeros(32)}

    def forward(self, x):
        self.calls += 1
        self.history.append(x.mul_(random.random() + np.random.rand()))
        self.tables["mean"] += x.mean(0)
        self.cached = self.norm(x)
        return super().forward(self.cached)


def generator_states():
    cuda = [state.tolist() for state in torch.cuda.get_rng_state_all()] if torch.cuda.is_available() else []
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), cuda


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_as_found(fails):
    model, inp = Stateful(), models.features()
    outside = nn.Linear(1, 1)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters)
    parameters[0].grad = grad = torch.ones(32)
    before, states = copy.deepcopy(model.state_dict()), generator_states()

    def step(model, inp):
        loss = outside(model(inp)[None]).sum() + parameters[0].sum()
        loss.backward()
        optimizer.step()
        assert not fails

    if fails:
        with pytest.raises(ElixirError, match="AssertionError"):
            plan_of(model, inp, step_fn=step)
    else:
        plan_of(model, inp, step_fn=step)
    assert generator_states() == states and gc.isenabled()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert parameters[0].grad is grad and grad.eq(1).all()
    assert all(parameter.grad is None for parameter in (*parameters[1:], *outside.parameters()))
    assert (model.calls, model.history, hasattr(model, "cached"), optimizer.state) == (0, [], False, {})
    assert not model.tables["mean"].any() and torch.equal(inp, models.features())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    model(inp).backward()


def test_same_inputs_give_the_same_plan_whatever_the_seed():
    plans = []
    for seed in range(2):
        torch.manual_seed(seed)
        random.seed(seed)
        plans.append(plan_of(Stateful(), models.features()))
    assert plans[0] == plans[1]


def test_a_second_trace_equals_the_first():
    model, inp = nn.LSTM(24, 40), torch.randn(5, 3, 24)
    assert trace_of(model, inp).storages == trace_of(model, inp).storages


@pytest.mark.parametrize("limit", [None, 4])
@pytest.mark.parametrize("size", [32, 2**24 + 1])
def test_a_cache_outside_the_model_changes_no_trace_and_keeps_no_fake(size, limit):
    table = functools.lru_cache(limit)(lambda size: torch.ones(size, dtype=torch.uint8) + 1)
    model = Custom(lambda self, x: self.c(self.b(self.a(x))) * table(size)[:32])
    first, second = (trace_of(model, models.features()) for _ in range(2))
    assert first.ops == second.ops and type(table(size)) is torch.Tensor


def test_an_ordinary_step_is_traced_once():
    calls = queue.SimpleQueue()  # What the step appended to a list would be undone.
    trace_of(models.llama(), models.tokens(), lambda model, inp: calls.put(1) or model(**inp))
    assert calls.qsize() == 1


@pytest.mark.parametrize("build, inp", [(Stateful, models.features()), (models.llama, models.tokens())])
def test_meta_and_real_models_give_the_same_plan(build, inp):
    options = {"hardware": "h100", "precision": "bf16"}
    with torch.device("meta"):
        meta = build()
        inside = plan_of(meta, inp, **options)
    assert plan_of(meta, inp, **options) == plan_of(build(), inp, **options) == inside


def test_a_tied_weight_is_one_weight_with_two_uses_and_one_gradient():
    trace = trace_of(models.gpt2(n_layer=2), models.tokens())
    names = [weight.name for weight in trace.weights]
    assert "lm_head.weight" not in names
    tied = names.index("transformer.wte.weight")
    forward = [op for op in trace.ops if trace.passes[op.pass_index][0] == "forward"]
    assert [trace.calls[op.call].name for op in forward if tied in op.uses] == ["transformer.wte", "lm_head"]
    assert sum(tied in op.grads for op in trace.ops) == 1


def test_a_weight_reached_through_a_closure_is_seen():
    model = Custom(lambda self, x: self.b(self.a(x)))
    held = model.c.weight
    trace = trace_of(model, models.features(), lambda model, inp: model(inp) + held.square().sum())
    index = [weight.name for weight in trace.weights].index("c.weight")
    assert any(index in op.uses for op in trace.ops) and any(index in op.grads for op in trace.ops)


class Checkpointed(models.Stack):
    def __init__(self, reentrant):
        super().__init__(depth=6)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x).square().mean()


def allocator_peak(model, inp):
    """The most that the CPU allocator holds during a step, counting its input and not the gradients."""
    model(inp).backward()

    def step():
        batch = inp.clone()
        model(batch).backward()

    return cpu_peak(step)


def test_the_models_own_checkpointing_is_traced_as_it_runs(on_the_cpu):
    inp, peaks = models.features(rows=4096), {}
    for reentrant in (None, False, True):
        model = Checkpointed(reentrant)
        plan = placed(Placement(0))(model, inp, hardware="cpu")
        assert [each.phase for each in plan.passes] == ["forward", "backward"]
        calls = [call for call in trace_of(model, inp).calls if call.name == "blocks.3"]
        assert [call.in_backward for call in calls] == [False] + [True] * (reentrant is not None)
        peaks[reentrant] = max(plan.predicted.activation_bytes)
        measured = allocator_peak(model, inp)
        assert peaks[reentrant] == pytest.approx(measured, rel=0.02)
    assert max(peaks[False], peaks[True]) < 0.7 * peaks[None]


@pytest.mark.parametrize("mode", ["keep", "recompute", "offload", "recompute+offload"])
def test_the_activation_peak_is_that_of_a_real_run(mode, on_the_cpu):
    model, inp = models.Stack(depth=8), models.features(rows=4096)
    plan = placed(Placement(0), mode)(model, inp, hardware="cpu")
    assert sum(block.mode == mode for block in plan.blocks) >= 6
    wrapped = ElixirModule(model, plan, prefetch=False)
    measured = allocator_peak(wrapped, inp)
    wrapped.close()
    assert max(plan.predicted.activation_bytes) == pytest.approx(measured, rel=0.02)


def test_every_form_of_step_gives_the_same_trace():
    forms = [
        None,
        lambda model, inp: model(inp),
        lambda model, inp: {"loss": model(inp)},
        lambda model, inp: (model(inp), model.head.weight),
        lambda model, inp: model(inp).backward(),
        lambda model, inp: model.backward(model(inp)),
        lambda model, inp: (loss := model(inp), loss.backward())[0],
    ]
    traces = [trace_of(models.Stack(depth=2), models.features(), form) for form in forms]
    assert all(trace.ops == traces[0].ops and trace.passes == traces[0].passes for trace in traces)


def test_a_step_may_make_several_passes():
    def step(model, inp):
        for half in inp.chunk(2):
            model(half).backward()

    plan = plan_of(models.Stack(depth=2), models.features(), step_fn=step)
    assert [each.phase for each in plan.passes] == ["forward", "backward"] * 2


@pytest.mark.parametrize(
    "step, message",
    [(lambda model, inp: None, "Return the loss"), (lambda model, inp: model(inp, 1), "failed while being traced")],
)
def test_a_wrong_step_is_explained(step, message):
    with pytest.raises(ElixirError, match=message):
        plan_of(models.Stack(depth=1), models.features(), step_fn=step)


def test_every_form_of_input_gives_the_same_plan():
    x, model = models.features(), models.Stack(depth=2)
    forms = [x, (x,), [x], namedtuple("Batch", "x")(x), {"x": x}, UserDict(x=x), Wrapping(x=x)]
    forms.append(MappingProxyType({"x": x}))
    plans = [plan_of(model, form) for form in [*forms, x.to("meta")]]
    assert all(plan == plans[0] for plan in plans)


class Wrapping(MutableMapping):
    def __init__(self, **entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


def test_moving_a_batch_leaves_the_original_and_what_must_stay():
    batch = Wrapping(x=nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)]))
    moved = map_tensors(batch, lambda tensor: tensor.to("meta"))
    assert moved["x"].data.is_meta and moved["x"].batch_sizes.is_cpu and batch["x"].data.is_cpu


def test_buffers_are_cast_only_where_a_kernel_needs_it():
    def forward(self, x):
        return self.c(self.b(self.norm(self.a(x))) @ self.basis.T) * self.frequencies.cos()

    model = Custom(forward)
    model.norm = nn.BatchNorm1d(32)
    model.register_buffer("basis", torch.eye(32))
    model.register_buffer("frequencies", torch.rand(32))
    assert plan_of(model, models.features()).cast_buffers == ()
    cast = plan_of(model, models.features(), precision="bf16").cast_buffers
    assert set(cast) == {"basis", "norm.running_mean", "norm.running_var"}
    check(model, models.features(), precision="bf16", solver="greedy", steps=2)


def test_a_layer_that_the_model_casts_back_keeps_its_dtype():
    model = Custom(lambda self, x: self.c(self.b.to(torch.float32)(self.a(x).float()).to(x.dtype)))
    plan = check(model, models.features(), precision="bf16", solver="greedy", steps=2).plan
    dtypes = {member.name: chunk.dtype for chunk in plan.chunks for member in chunk.members}
    assert [dtypes[f"{layer}.weight"] for layer in "abc"] == ["bfloat16", "float32", "bfloat16"]
    with pytest.raises(ElixirError, match="casts b.weight from torch.bfloat16 to torch.float32"):
        plan_of(model.bfloat16(), models.features().bfloat16())


def until_it_settles(self, x):
    while (x := self.a(x).tanh() * 0.1).abs().max() > 1e-3:
        pass
    return self.c(self.b(x))


def routed_by_rounding(self, x):
    route = self.a(x)[:, 0].sigmoid().round()
    return sum(expert(x[route == n]).sum() for n, expert in enumerate((self.b, self.c)) if (route == n).any())


def matched_by_numpy(self, x):
    x = self.c(self.b(self.a(x)))
    return x[torch.as_tensor(np.argsort(x.detach().cpu().numpy()[:, 0]))]


def layer_drop(skips):
    def forward(self, x):
        for layer in (self.a, self.b):
            x = x if skips(torch.rand([])) else layer(x)
        return self.c(x)

    return forward


@pytest.mark.parametrize(
    "forward, assumed",
    [
        (lambda self, x: self.c(self.b(y) if (y := self.a(x)).sum() > 0 else y), "values that the weights give"),
        (lambda self, x: self.c(self.b((y := self.a(x))[y[:, 0] > 0.5])), "values that the weights give"),
        (lambda self, x: self.c(self.a(x) if x.sum() > 0 else self.b(x)), "the input's values"),
        (lambda self, x: self.c(self.a(x)), "did not use b.weight and 1 more"),
        (routed_by_rounding, "values that the weights give"),
        (until_it_settles, "values that the weights give"),
        (matched_by_numpy, "numpy"),
    ],
)
def test_control_flow_on_values_gets_a_plan_that_says_so(forward, assumed):
    assert assumed in str(plan_of(Custom(forward), models.features()))


@pytest.mark.parametrize("skips", [lambda draw: draw < 0.9, lambda draw: draw > 0.1])
def test_layer_drop_is_traced_with_every_layer(skips):
    (note,) = trace_of(Custom(layer_drop(skips)), models.features()).notes
    assert "random numbers" in note


def test_a_model_without_branches_has_no_notes():
    assert trace_of(models.Stack(dropout=0.1), models.features()).notes == []
