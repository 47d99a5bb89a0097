"""Optimizers that are not torch's own: each is run on slices or on whole parameters, or refused by name."""

import copy
import itertools
import random
import threading
from functools import partial, wraps

import pytest
import torch
from torch import nn, optim

import models
from elixir_planner import ElixirError, search
from elixir_planner.modeling.optimizer_probe import dry_runs
from elixir_planner.modeling.optimizer_probe.describe import describe
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, load_checkpoint, save_checkpoint, seed_all
from parity import compare, mixed, plain_loop, roomiest, wrap
from ranks import on_ranks


class Descent(optim.Optimizer):
    """Steps against `direction`."""

    def __init__(self, parameters, lr=0.05, **defaults):
        super().__init__(parameters, {"lr": lr, **defaults})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for position, p in enumerate(group["params"]):
                if p.grad is not None:
                    state = self.state[p]
                    state["step"] = state.get("step", 0) + 1
                    self.move(p, group["lr"] * self.direction(p, state, {**group, "position": position}))

    def move(self, p, change):
        p.sub_(change)

    def direction(self, p, state, group):
        return p.grad


def descent(name, direction=Descent.direction, **members):
    return type(name, (Descent,), {"direction": direction, **members})


def _lion(self, p, state, group):
    mean = state.setdefault("mean", torch.zeros(p.shape, dtype=p.dtype, device=p.device))
    direction = torch.tanh(0.9 * mean + 0.1 * p.grad)
    direction[direction > 0.01] = 0.01
    mean.lerp_(p.grad, 0.1)
    return direction


def _previous_two(self, p, state, group):
    state["older"] = state.get("old", torch.zeros_like(p))
    state["old"] = p.grad.clone()
    return p.grad - 0.5 * state["older"]


def _averages_late(self, p, state, group):
    if state["step"] > 4:
        return state.setdefault("mean", p.grad.clone()).lerp_(p.grad, 0.5)
    return p.grad


def _tabulates(self, p, state, group):
    group["table"][state["step"] % 3] = 1 / state["step"]
    return p.grad * group["table"][state["step"] % 3]


def _assign_data(self, p, change):
    p.data = p.data - change


def _with_lists(self, p, change):
    torch._foreach_add_([p], torch._foreach_neg([change]))


def _decays_matrices(self, p, state, group):
    return p.grad + group["decay"] * p if p.ndim > 1 else p.grad


class Tabulates(Descent):
    direction = _tabulates

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, lr, table=[None] * 3)


def _latches_late(self, p, state, group):
    if state["step"] == 3:
        self.stopped = True
    return p.grad * (state["step"] == 3 or not getattr(self, "stopped", False))


def _copies_data(self, p, state, group):
    return p.grad + p.data - state.setdefault("start", copy.deepcopy(p.data))


_WORKING = {
    "latch": descent("Latches", _latches_late),
    "deep copy": descent("CopiesData", _copies_data),
    "lion": descent("Lion", _lion, move=_with_lists),
    "moved state": descent("PreviousTwo", _previous_two, move=_assign_data),
    "late state": descent("AveragesLate", _averages_late),
    "table": Tabulates,
    "bitsandbytes in 32 bits": lambda parameters: pytest.importorskip("bitsandbytes").optim.AdamW(parameters, eps=1e-3),
    "idle look at shapes": partial(descent("DecaysMatrices", _decays_matrices), decay=0.0),
}


def _is_whole(run):
    return run.is_elixir and run.optimizer._stepper.rule_makers[0].whole is not None


def _with_room(model, inp, plans={}, **_):  # noqa: B006
    if not plans:
        plans[0] = mixed(model, inp)
    return plans[0]


@pytest.mark.parametrize("name", _WORKING)
@on_ranks(2)
def test_an_element_wise_optimizer_of_the_users_own(name):
    def loop(run):
        plain_loop(steps=5)(run)
        if "bitsandbytes" not in name:  # It has a format of its own.
            run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
            plain_loop(steps=1)(run)
            run.see(run.optimizer.state_dict()["state"])

        assert not _is_whole(run)

    compare(partial(models.Stack, 2), loop, plans=[_with_room], optimizer=_WORKING[name])


def _large_rows(self, p, state, group):
    return p.grad / p.grad.norm(dim=-1, keepdim=True) if p.numel() >= 4096 else p.grad


def _counts_on_itself(self, p, state, group):
    self.count = getattr(self, "count", 0) + 1
    return p.grad * (self.count < 1000)


def _counts_in_a_list(self, p, state, group):
    group["count"][0] += 1
    return p.grad * (group["count"][0] < 1000)


_COUNTS = {"steps": 0}
_TENSOR_COUNT = torch.zeros(())


def _counts_globally(self, p, state, group):
    _COUNTS["steps"] += 1
    return p.grad * (_COUNTS["steps"] < 1000)


def _counts_in_a_tensor(self, p, state, group):
    return p.grad / _TENSOR_COUNT.add_(1)


def _counts_on_its_class(self, p, state, group):
    type(self).count += 1
    return p.grad


def _skips_once(self, p, state, group):
    is_first, _COUNTS["seen"] = "seen" not in _COUNTS, True
    return p.grad * (not is_first)


def _keeps_state_on_parameters(self, p, state, group):
    p.seen = True
    return p.grad


def _narrow_state(self, p, state, group):
    return state.setdefault("mean", torch.zeros_like(p, dtype=torch.bfloat16)).add_(p.grad)


def _reads_an_attribute_late(self, p, state, group):
    return p.grad * getattr(self, "factors", [1])[0]


def _with_factors(parameters):
    optimizer = descent("Factors", _reads_an_attribute_late)(parameters)
    optimizer.factors = [2]
    return optimizer


def _exempting_the_first(parameters):
    parameters = list(parameters)
    exempt = {id(parameters[0])}
    return descent("Exempts", lambda self, p, state, group: p.grad * (id(p) not in exempt))(parameters)


def _with_own_step(parameters):
    optimizer = optim.SGD(parameters)
    optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step = wraps(step := optimizer.step)(lambda: step())
    return optimizer


def _bitsandbytes(parameters):
    return pytest.importorskip("bitsandbytes").optim.Lion8bit(parameters)


_MISLED_BY_SLICES = {
    "LargeRows": descent("LargeRows", _large_rows),
    "Multiplied": descent("Multiplied", lambda self, p, *_: p.grad * getattr(p, "lr_mult", 1)),
    "DecaysMatrices": partial(descent("DecaysMatrices", _decays_matrices), decay=0.01),
    "FanIn": descent("FanIn", lambda self, p, *_: p.grad / (2 if p.shape[-1] == 128 else 1)),
    "Layerwise": descent("Layerwise", lambda self, p, _, group: p.grad / (1 + group["position"] // 3)),
    "Exempts": _exempting_the_first,
    "Factors": _with_factors,
    "Noisy": descent("Noisy", lambda self, p, *_: p.grad + torch.randn_like(p)),
    "Sometimes": descent("Sometimes", lambda self, p, *_: p.grad * (random.random() < 0.5)),
    "Narrow": descent("Narrow", _narrow_state),
    "Counts": descent("Counts", _counts_on_itself),
    "CountsInAList": lambda parameters: descent("CountsInAList", _counts_in_a_list)(parameters, count=[0]),
    "Marks": descent("Marks", _keeps_state_on_parameters),
    "CountsGlobally": descent("CountsGlobally", _counts_globally),
    "CountsInATensor": descent("CountsInATensor", _counts_in_a_tensor),
    "CountsOnItsClass": descent("CountsOnItsClass", _counts_on_its_class, count=0),
    "SkipsOnce": descent("SkipsOnce", _skips_once),
    "Scaled": descent("Scaled", lambda self, p, *_: p.grad * self.state.get("scale", 1)),
    "Lion8bit": _bitsandbytes,
}
_REFUSED = {
    "Pointers": (descent("Pointers", lambda self, p, *_: p.grad * (p.data_ptr() != 1)), "data_ptr"),
    "SGD": (_with_own_step, "replaced on the instance"),
}


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(32, 128), nn.Linear(128, 2))
        self[1].weight.lr_mult = 0.1

    def forward(self, x):
        return super().forward(x).square().mean()


def _forget_counts():
    _COUNTS.clear()
    _COUNTS["steps"] = 0
    _TENSOR_COUNT.zero_()


@on_ranks(2)
def test_an_optimizer_that_a_slice_would_mislead_gets_whole_parameters():
    def loop(run):
        assert _COUNTS == {"steps": 0} and _TENSOR_COUNT == 0  # The trials have left no mark.
        seed_all(3)
        plain_loop(steps=3)(run)
        run.see((_COUNTS["steps"], _TENSOR_COUNT))
        _forget_counts()
        assert _is_whole(run) == run.is_elixir

    _forget_counts()
    for build in _MISLED_BY_SLICES.values():
        compare(Wide, loop, plans=[mixed], optimizer=build)


@on_ranks(2)
def test_an_optimizer_that_whole_parameters_would_mislead_too_is_refused_by_name():
    plain, inner = Wide(), Wide()
    before = copy.deepcopy(plain.state_dict())
    model = ElixirModule(inner, mixed(inner, models.features()))
    for name, (build, reason) in _REFUSED.items():
        with pytest.raises(ElixirError, match=f"{name} cannot be sharded: .*{reason}"):
            search(plain, models.features(), optimizer=build(plain.parameters()), solver="greedy")
        with pytest.raises(ElixirError, match=f"{name} cannot be sharded: .*{reason}"):
            ElixirOptimizer(model, build(model.parameters()))
    torch.testing.assert_close(plain.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in plain.parameters())


def _normalises_every_fifth(self, p, state, group):
    return p.grad / p.grad.norm() if state["step"] % 5 == 0 else p.grad


def _decays_matrices_late(self, p, state, group):
    return p.grad + p if state["step"] >= 5 and p.dim() > 1 else p.grad


def _counts_parameters_late(self, p, state, group):
    if state["step"] >= 5:
        self.count = getattr(self, "count", 0) + 1
    return p.grad


def _counts_globally_late(self, p, state, group):
    if state["step"] >= 5:
        _COUNTS["steps"] += 1
    return p.grad


def _multiplies_late(self, p, state, group):
    return p.grad * getattr(p, "lr_mult", 1) if state["step"] >= 5 else p.grad


@pytest.mark.parametrize(
    "direction",
    [
        _normalises_every_fifth,
        _decays_matrices_late,
        _multiplies_late,
        _counts_parameters_late,
        _counts_globally_late,
        _decays_matrices,
    ],
)
@on_ranks(2)
def test_a_later_step_that_needs_whole_parameters_gets_them(direction):
    def loop(run):
        plain_loop(steps=4)(run)
        assert not _is_whole(run)
        run.optimizer.param_groups[0]["decay"] = 0.1
        plain_loop(steps=2)(run)
        assert _is_whole(run) == run.is_elixir
        run.see(run.optimizer.state_dict()["state"])

    compare(Wide, loop, plans=[mixed], optimizer=partial(descent("Late", direction), decay=0.0))


class NotesItsRates(Descent):
    """Like AdaBound, it asks how far the rate has moved since its constructor ran."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, lr)
        self.first_rates = [group["lr"] for group in self.param_groups]

    def direction(self, p, state, group):
        return p.grad * group["lr"] / self.first_rates[0]


@on_ranks(2)
def test_an_optimizer_that_notes_its_first_rate_follows_a_scheduler():
    def loop(run):
        plain_loop(steps=2)(run)
        scheduler = optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        for _ in range(3):
            plain_loop(steps=1)(run)
            scheduler.step()

    compare(Wide, loop, plans=[mixed], optimizer=NotesItsRates)


@on_ranks(2)
def test_a_rate_that_is_set_by_hand_reaches_an_optimizer_that_noted_the_first():
    def loop(run):
        plain_loop(steps=2)(run)
        run.optimizer.param_groups[0]["lr"] = 0.01
        plain_loop(steps=2)(run)

    compare(Wide, loop, plans=[roomiest], optimizer=NotesItsRates)


class NotesEachRate(NotesItsRates):
    def direction(self, p, state, group):
        number = next(number for number, each in enumerate(self.param_groups) if each["params"] is group["params"])
        return p.grad * group["lr"] / self.first_rates[number]


@pytest.mark.parametrize("kind", [NotesEachRate, NotesItsRates])
@on_ranks(2)
def test_an_optimizer_that_notes_the_rates_of_several_groups(kind):
    """On shards, it needs no more room than AdamW. One that reads another group's rate cannot run there."""

    def make(parameters):
        parameters = list(parameters)
        return kind([{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.02}])

    def loop(run):
        scheduler = optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        for _ in range(3):
            plain_loop(steps=1)(run)
            scheduler.step()
        assert _is_whole(run) == (run.is_elixir and kind is NotesItsRates)

    compare(Wide, loop, plans=[mixed], optimizer=make)


class Counting(Descent):
    """Counts on itself and in each group, keeps `foreach` twice, and has its own standard methods."""

    def __init__(self, parameters, lr=0.05, foreach=None, power=1.0):
        super().__init__(parameters, lr, foreach=foreach)
        self.foreach, self.power, self.count = foreach, power, 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        super().step()

    def direction(self, p, state, group):
        return p.grad / (self.count + group["count"]) ** self.power

    def zero_grad(self, set_to_none=False):
        assert not set_to_none
        self.param_groups[0]["params"][0].grad.mul_(0.5)

    def state_dict(self):
        return {"inherited": super().state_dict(), "count": self.count}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["inherited"])
        self.count = state_dict["count"]

    def eval(self):
        return self.count


def _counting(parameters):
    return Counting([{"params": [parameter]} for parameter in parameters], power=0.5)


@on_ranks(2)
def test_counts_advance_once_a_step_and_overridden_methods_run():
    def loop(run):
        plain_loop(steps=2)(run)
        saved = copy.deepcopy(run.optimizer.state_dict())
        plain_loop(steps=1)(run)
        run.optimizer.load_state_dict(saved)
        plain_loop(steps=2)(run)
        assert [run.optimizer.eval(), *(group["count"] for group in run.optimizer.param_groups)] == [4] * 5

    compare(Wide, loop, plans=[mixed], optimizer=_counting)


def test_a_checkpoint_warns_that_it_lacks_what_an_own_state_dict_adds(tmp_path):
    model, optimizer = wrap(Wide, roomiest, optimizer=_counting)
    with pytest.warns(UserWarning, match="its own state_dict"):
        save_checkpoint(tmp_path, model, optimizer)


def test_a_step_that_is_replaced_after_wrapping_is_refused():
    _, optimizer = wrap(Wide, roomiest)
    optim.lr_scheduler.StepLR(optimizer.optimizer, 1)
    optimizer.step()
    optimizer.optimizer.step = lambda: None
    with pytest.raises(ElixirError, match="replaced on the instance"):
        optimizer.step()


def test_only_a_step_that_makes_new_calls_is_checked_in_full(monkeypatch):
    def direction(self, p, state, group):
        return p.grad / p.grad.norm() if group["lr"] < 1e-3 else p.grad + p.data

    kind, checks, dry_run = descent("SmallRates", direction), [], dry_runs.dry_run
    model, optimizer = wrap(Wide, roomiest, optimizer=lambda parameters: kind([{"params": [p]} for p in parameters]))
    monkeypatch.setattr(dry_runs, "dry_run", lambda *args: checks.append(args) or dry_run(*args))
    monkeypatch.setattr(dry_runs, "check_next_step", lambda *args: checks.append(args))
    model(models.features().to(gpu_device())).backward()
    for step in range(4):
        for number, group in enumerate(optimizer.param_groups):
            group["lr"] = 0.01 * (1 + step + number)
        optimizer.step()
    assert len(checks) == len(optimizer.param_groups)
    optimizer.param_groups[-1]["lr"] = 1e-4
    monkeypatch.undo()
    optimizer.step()
    assert optimizer._stepper.rule_makers[0].whole is not None


def test_checking_an_optimizer_allocates_nothing_the_size_of_a_weight():
    huge = [nn.Parameter(torch.empty(2**20, 2**20, device="meta", dtype=torch.bfloat16)) for _ in range(3)]
    assert describe(_WORKING["lion"](huge)).state_slots == 1


def test_draws_of_another_thread_are_not_taken_for_the_optimizers():
    counts = itertools.count(1)

    def meanwhile(self, p, state, group):
        loader = threading.Thread(target=lambda: [random.random() for _ in range(next(counts))])
        loader.start()
        loader.join()
        return p.grad

    assert describe(descent("Interrupted", meanwhile)).state_slots == 0
    assert next(counts) > 1


class Recounting(optim.SGD):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.is_resumed = True


def test_an_own_method_that_does_not_run_gives_a_warning(tmp_path):
    model, optimizer = wrap(Wide, roomiest, optimizer=lambda parameters: [Recounting(parameters)])
    for call in (
        partial(save_checkpoint, tmp_path, model, optimizer),
        partial(load_checkpoint, tmp_path, model, optimizer),
        optimizer.state_dict,
    ):
        with pytest.warns(UserWarning, match="Recounting.*its own load_state_dict"):
            call()
