"""Optimizers that need whole parameters: Muon beside AdamW, Adafactor, and steps that look across parameters."""

import copy
import random
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.utils._pytree import tree_leaves

import models
from elixir_planner import ElixirError, search
from elixir_planner.modeling.optimizer_probe.describe import describe
from elixir_planner.modeling.optimizer_probe.whole_trial import whole_needs
from elixir_runtime import ElixirModule, ElixirOptimizer, MismatchError, check, load_checkpoint, save_checkpoint
from followers import MAX_NORM, Follower, every_route, train
from parity import ROUTES, adamw, compare, mixed, placed, plain_loop, roomiest, thorough, tightest, wrap
from peak_memory import within
from ranks import on_ranks, run_ranks

_net = partial(models.Stack, 2)


def muon_with_adamw(parameters):
    parameters = list(parameters)
    matrices = [p for p in parameters[:-2] if p.dim() == 2]
    return [optim.Muon(matrices, lr=0.02), adamw([p for p in parameters if all(p is not m for m in matrices)])]


def adafactor(parameters):
    return optim.Adafactor(parameters, weight_decay=0.1)


def _stepper(optimizer):
    return next(maker.whole for maker in optimizer._stepper.rule_makers if maker.whole)


@pytest.mark.parametrize(
    ("make_optimizer", "make_plan", "precision"),
    [
        (muon_with_adamw, tightest, "bf16"),
        thorough(adafactor, tightest, None),
        thorough(muon_with_adamw, every_route, "fp16"),
        thorough(muon_with_adamw, roomiest, None),
        thorough(adafactor, every_route, "bf16"),
    ],
)
@on_ranks(1, 2, 3)
def test_it_equals_the_plain_optimizer_on_fp32_masters(make_optimizer, make_plan, precision):
    """Muon rounds to bf16 inside, so a last bit of the clipping factor would show. It goes unclipped here."""
    max_norm = MAX_NORM if make_optimizer is adafactor else None
    model, optimizer = wrap(_net, make_plan, optimizer=make_optimizer, max_norm=max_norm, precision=precision)
    plain = Follower(model, make_optimizer, max_norm)
    train(model, optimizer, range(4), plain)
    torch.testing.assert_close(dict(model.state_dict()), plain.weights, check_device=False)
    assert _stepper(optimizer).most_open == 1
    stats = model.memory_stats()
    assert stats["host_bytes"] == stats["predicted_host_bytes"]


@pytest.mark.gpu
@pytest.mark.parametrize("make_optimizer", [muon_with_adamw, adafactor])
@on_ranks(1)
def test_a_step_on_large_matrices_fits_its_plan_on_a_gpu(make_optimizer):
    """Each matrix has 128 MiB in fp32, so the step decides the peak."""
    with torch.device("meta"):
        net, sample = models.Stack(1, width=4096), torch.ones(8, 4096, device="cpu")
    plain = make_optimizer(net.parameters())
    with within(plan := placed(ROUTES["streamed"])(net, sample, optimizer=plain, precision="bf16")):
        model = ElixirModule(net, plan)
        optimizer = ElixirOptimizer(model, plain)
        weights, gradients = {name: value.clone() for name, value in model.state_dict().items()}, []
        for step in range(2):
            model(models.features(step, width=4096)).backward()
            gradients.append({name: value.clone() for name, value in model.gradients().items()})
            optimizer.step()
            optimizer.zero_grad()
    follower = Follower(SimpleNamespace(state_dict=lambda: weights), make_optimizer, None)
    for each in gradients:
        follower.step(each)
    torch.testing.assert_close(dict(model.state_dict()), follower.weights, check_device=False)


@on_ranks(2)
def test_a_list_clips_as_one_and_its_members_keep_their_schedulers():
    def both(parameters):
        parameters = list(parameters)
        return [adafactor(parameters[:6]), adamw(parameters[6:])]

    model, optimizer = wrap(_net, every_route, optimizer=both, max_norm=MAX_NORM)
    plain = Follower(model, both)
    schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, *plain.optimizer)]
    schedulers += [
        optim.lr_scheduler.ExponentialLR(each, 0.1) for each in (optimizer.optimizer.members[1], plain.optimizer[1])
    ]
    for step in range(3):
        train(model, optimizer, [step], plain)
        for scheduler in schedulers:
            scheduler.step()
    assert optimizer.grad_norm > MAX_NORM
    torch.testing.assert_close(dict(model.state_dict()), plain.weights, check_device=False)


def _resume(make_optimizer, make_plan, source, target):
    """Two steps, on a batch that every rank has. With a power of two of ranks, their average is exact."""
    model, optimizer = wrap(_net, make_plan, optimizer=make_optimizer, precision="bf16", gradient_dtype="fp32")
    if source:
        load_checkpoint(source, model, optimizer)
    for step in range(2):
        model(torch.randn(8, 32, generator=torch.Generator().manual_seed(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    if target:
        save_checkpoint(target, model, optimizer)
        return _flat(model, optimizer), _flat(*_loaded(make_optimizer, make_plan, target))
    return _flat(model, optimizer)


def _loaded(make_optimizer, make_plan, source):
    model, optimizer = wrap(_net, make_plan, optimizer=make_optimizer, precision="bf16")
    load_checkpoint(source, model, optimizer)
    return model, optimizer


def _flat(model, optimizer):
    entries = [model.state_dict(), *optimizer.state_dict()["state"].values()]
    return torch.cat([entry[key].flatten() for entry in entries for key in sorted(entry)]).tolist()


def _resumes_as_if_unbroken(make_optimizer, source):
    """On a rank, which has one thread as those that saved did. LayerNorm's bf16 gradients depend on that number."""
    model, optimizer = wrap(_net, roomiest, optimizer=make_optimizer, precision="bf16", gradient_dtype="fp32")
    for step in (0, 1, 0, 1):
        model(torch.randn(8, 32, generator=torch.Generator().manual_seed(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    resumed = _resume(make_optimizer, roomiest, source, None)
    torch.testing.assert_close(torch.tensor(resumed), torch.tensor(_flat(model, optimizer)))


def _load_on_three(make_optimizer, source):
    return _flat(*_loaded(make_optimizer, every_route, source))


@pytest.mark.parametrize("make_optimizer", [muon_with_adamw, thorough(adafactor)])
def test_it_resumes_on_another_world_size(make_optimizer, tmp_path):
    saved, loaded = run_ranks(2, _resume, make_optimizer, every_route, None, tmp_path)[0]
    assert saved == loaded == run_ranks(3, _load_on_three, make_optimizer, tmp_path)[0]
    run_ranks(1, _resumes_as_if_unbroken, make_optimizer, tmp_path)


class Awkward(optim.Optimizer):
    """Does much that would go wrong if it were stepped one parameter at a time, or on tensors that come and go."""

    def __init__(self, parameters):
        super().__init__([{"params": [p], "lr": 0.01 * (1 + n % 3)} for n, p in enumerate(parameters)], {})
        self.first_rates, self.last_grads = [group["lr"] for group in self.param_groups], {}

    @torch.no_grad()
    def step(self):
        parameters = [group["params"][0] for group in self.param_groups]
        grads = [p.grad.view(-1) for p in parameters]
        torch._foreach_div_(grads, torch.stack(torch._foreach_norm(grads)).norm())
        self.state["rounds"] = self.state.get("rounds", 0) + 1
        for p, group, first_rate in zip(parameters, self.param_groups, self.first_rates, strict=True):
            state = self.state[p]
            state["older"] = state.get("old", torch.zeros_like(p))
            state["old"] = p.grad.t().contiguous().t()
            state["history"] = [*state.get("history", [])[-1:], p.grad.sum(0)]
            direction = p.grad - 0.5 * state["older"] + self.last_grads.get(p, p.grad) + state["history"][0]
            self.last_grads[p] = p.grad
            p.data = p.data - group["lr"] ** 2 / first_rate / self.state["rounds"] * direction


@on_ranks(2)
def test_a_step_that_looks_across_parameters_and_keeps_odd_state():
    def loop(run):
        plain_loop(steps=2)(run)
        saved = copy.deepcopy(run.optimizer.state_dict())
        run.see(saved["state"])
        run.optimizer.param_groups[1]["lr"] = 0.1
        plain_loop(steps=1)(run)
        run.optimizer.load_state_dict(saved)
        run.optimizer.state[run.inner.head.weight]["old"].mul_(2)
        plain_loop(steps=2)(run)

    compare(_net, loop, plans=[mixed, tightest], optimizer=Awkward)


class _Skips(optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            if random.random() < 0.5:
                p.data.sub_(p.grad)


@on_ranks(2)
def test_ranks_whose_steps_part_ways_raise():
    model, optimizer = wrap(_net, every_route, optimizer=_Skips)
    random.seed(models.rank())
    with pytest.raises(ElixirError, match="different paths on different ranks"):
        train(model, optimizer, [0])


def test_the_plan_prices_the_step_and_allocates_nothing():
    with torch.device("meta"):
        net = models.Stack(3, width=4096)
    needs, matrix_bytes = describe("muon", net), 4 * 4096 * 8192
    assert 4 * matrix_bytes < needs.scratch_bytes < 8 * matrix_bytes  # Master, gradient, momentum and temporaries.
    assert describe("adafactor", net).kept_bytes == pytest.approx(4 * 6 * (4096 + 8192), rel=0.1)
    options = {"precision": "bf16", "hardware": "rtx4090", "solver": "greedy"}
    muon, adam = (search(net, torch.ones(8, 4096), optimizer=name, **options) for name in ("muon", "adamw"))
    slots = {member.name: chunk.storage.state_slots for chunk in muon.chunks for member in chunk.members}
    assert (slots["blocks.0.up.weight"], slots["blocks.0.up.bias"], slots["head.weight"]) == (1, 2, 2)
    newton_schulz_seconds = 6 * 5 * (4 * 8192 + 2 * 4096) * 4096**2 / muon.hardware.half_flops
    assert 1 < (muon.predicted.step_seconds - adam.predicted.step_seconds) / newton_schulz_seconds < 2
    assert max(muon.predicted.activation_bytes) > needs.scratch_bytes


def test_check_takes_the_name_muon():
    assert check(_net(), models.features(), optimizer="muon", solver="greedy").plan.optimizer.name == "Muon+AdamW"


@pytest.mark.parametrize("is_wrong", [False, True])
def test_check_allows_for_muons_rounding_and_not_for_a_wrong_rate(is_wrong, monkeypatch):
    """Clipping changes a gradient's last bits, and with them some of the bf16 numbers that Muon mixes."""
    step = ElixirOptimizer.step

    def step_too_far(self):
        self.param_groups[0]["lr"] *= 1.05
        step(self)

    if is_wrong:
        monkeypatch.setattr(ElixirOptimizer, "step", step_too_far)
    torch.manual_seed(0)
    with (
        pytest.raises(MismatchError, match="length of its update, differs after step 1") if is_wrong else nullcontext()
    ):
        check(models.Stack(2, 256), models.features(width=256), optimizer="muon", solver="greedy", max_norm=0.01)


@pytest.mark.parametrize("hardware", ["cpu", "h100"])
def test_a_plan_without_room_is_refused(hardware):
    """What a GPU's plan counts for cuBLAS is no room."""
    inner = nn.Linear(32, 4096)
    model = ElixirModule(inner, tightest(inner, models.features(rows=1), hardware=hardware))
    with pytest.raises(ElixirError, match="Adafactor needs whole parameters.*plan leaves.*optimizer="):
        ElixirOptimizer(model, adafactor(model.parameters()))


def test_a_plan_without_slots_or_with_a_mesh_is_refused():
    model, _ = wrap(_net, roomiest, optimizer=muon_with_adamw)
    with pytest.raises(ElixirError, match="room for 1 state tensors for blocks.0.up.weight"):
        ElixirOptimizer(model, adamw(model.parameters()))
    with pytest.raises(ElixirError, match="Muon.* needs whole parameters.*mesh"):
        search(_net(), models.features(), 2, optimizer="muon", tensor=2)


class _Around(optim.Optimizer):
    """It shares its groups and its state with the optimizer that takes the step."""

    def __init__(self, parameters):
        self.inner = adafactor(parameters)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.state = self.inner.state

    def step(self, closure=None):
        self.inner.step()


class _Late(optim.Optimizer):
    """It is element-wise during a warm-up, which it counts in the state or in the group."""

    def __init__(self, parameters, counts_in_group=False):
        super().__init__(parameters, {"lr": 0.1, "counts_in_group": counts_in_group, "step": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] += group["counts_in_group"]
            for parameter in group["params"]:
                state = self.state[parameter]
                state["step"] = state.get("step", 0) + (not group["counts_in_group"])
                mean = state.setdefault("mean", torch.zeros_like(parameter)).lerp_(parameter.grad, 0.1)
                parameter.sub_(mean / mean.norm() if state["step"] + group["step"] > 3 else mean, alpha=group["lr"])


@pytest.mark.parametrize("hold", [lambda inner: inner, lambda inner: [inner], lambda inner: {"inner": inner}])
def test_the_trial_keeps_the_attributes_of_an_optimizer_inside(hold):
    """On a machine with a GPU, torch's own Adafactor needs one of them."""

    class Counting(optim.Adafactor):
        def step(self, closure=None):
            self.calls += 1
            super().step()

    class Around(optim.Optimizer):
        def step(self, closure=None):
            tree_leaves(self.held)[0].step()

    inner = Counting(_small().parameters())
    outer = Around(inner.param_groups, inner.defaults)
    outer.held, outer.state, inner.calls = hold(inner), inner.state, 0
    assert whole_needs(outer).scratch_bytes > 0 and inner.calls == 0


def _small():
    return models.Stack(1)


_offloaded = placed()


@pytest.mark.parametrize(
    ("make_optimizer", "way"),
    [
        (_Around, "replan"),
        (_Around, "wrap again"),
        (_Late, "checkpoint"),
        thorough(_Late, "replan"),
        thorough(_Late, "state_dict"),
        thorough(partial(_Late, counts_in_group=True), "checkpoint"),
        thorough(partial(_Late, counts_in_group=True), "state_dict"),
    ],
)
def test_whole_state_carries_on(make_optimizer, way, tmp_path):
    model, optimizer = wrap(_small, _offloaded, None, make_optimizer, MAX_NORM)
    plain = Follower(model, make_optimizer)
    train(model, optimizer, range(4), plain)
    if way == "replan":
        model.replan(plan=model.plan, folder=tmp_path)
    elif way == "wrap again":
        optimizer = ElixirOptimizer(model, optimizer.optimizer, max_norm=MAX_NORM)
    elif way == "checkpoint":
        save_checkpoint(tmp_path, model, optimizer)
        model, optimizer = wrap(_small, _offloaded, None, make_optimizer, MAX_NORM)
        load_checkpoint(tmp_path, model, optimizer)
    else:
        weights, state = model.state_dict(), optimizer.state_dict()
        model, optimizer = wrap(_small, _offloaded, None, make_optimizer, MAX_NORM)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    train(model, optimizer, range(4, 6), plain)
    torch.testing.assert_close(dict(model.state_dict()), plain.weights, check_device=False)


def _sgd_and(kind, parameters):
    first, *rest = parameters
    return [optim.SGD([first]), kind(rest)]


def test_a_checkpoint_of_another_list_of_optimizers_is_refused(tmp_path):
    save_checkpoint(tmp_path, *wrap(_small, _offloaded, None, partial(_sgd_and, optim.Adam)))
    with pytest.raises(ElixirError, match="holds the state of SGD and Adam, not of SGD and RAdam"):
        load_checkpoint(tmp_path, *wrap(_small, _offloaded, None, partial(_sgd_and, optim.RAdam)))
