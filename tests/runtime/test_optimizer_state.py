"""`state`, `param_groups`, hooks, late options and clipping, as torch.optim has them."""

import copy
import pickle
import random
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.optimizer import register_optimizer_step_post_hook

import mesh_models
import mesh_parity
import models
from elixir_planner import ElixirError
from elixir_runtime import ElixirOptimizer, gpu_device, load_checkpoint, save_checkpoint
from optimizer_edits import EDITS
from parity import adamw, compare, mixed, plain_loop, sgd, tightest, wrap
from ranks import on_ranks

small = partial(models.Stack, 2)
_plans = {}


def _with_room(make_plan, model, inp, **_):
    """For three tensors of state."""
    if make_plan not in _plans:
        _plans[make_plan] = make_plan(model, inp, optimizer=optim.AdamW(model.parameters(), amsgrad=True))
    return _plans[make_plan]


PLANS = [partial(_with_room, tightest), partial(_with_room, mixed)]
train = plain_loop(steps=2)


def _inner(run):
    return getattr(run.optimizer, "optimizer", run.optimizer)


def _see_state(run):
    state = run.optimizer.state
    run.see([dict(state[p]) if p in state else {} for p in run.inner.parameters()])
    saved = run.optimizer.state_dict()
    run.see({number: entry for number, entry in saved["state"].items() if entry})


@pytest.mark.parametrize("optimizer", [adamw, sgd])
@on_ranks(2)
def test_each_edit_of_the_state_and_the_groups(optimizer):
    def loop(run):
        draw = random.Random(0)
        for step, edit in enumerate(EDITS):
            run(models.features(step)).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
            edit(draw, run.optimizer)
        run.see_weights()
        _see_state(run)

    compare(small, loop, plans=PLANS, optimizer=optimizer)


@on_ranks(2)
def test_state_that_is_held_follows_the_steps_until_it_is_replaced():
    def loop(run):
        optimizer, weight, bias = run.optimizer, run.inner.head.weight, run.inner.head.bias
        train(run)
        entry, count, row = optimizer.state[weight], optimizer.state[bias]["step"], optimizer.state[bias]["exp_avg"][1:]
        train(run)
        run.see((dict(entry), count, row, copy.deepcopy(entry)))
        entry["exp_avg_sq"] = entry["exp_avg_sq"] * 4
        count.zero_()
        row.neg_()
        train(run)
        old, optimizer.state = optimizer.state, defaultdict(dict)
        train(run)
        run.see((dict(entry), row))
        optimizer.state = old
        del optimizer.state[bias]
        train(run)
        assert optimizer.state[weight] is entry
        _inner(run).state[weight]["exp_avg"].zero_()
        train(run)
        _inner(run).state = defaultdict(dict, {weight: entry})
        train(run)
        _see_state(run)

    compare(small, loop, plans=PLANS[:1])


@on_ranks(2)
def test_a_look_at_the_state_by_one_rank_leaves_no_work_for_later_steps():
    def loop(run):
        train(run)
        if models.rank() == 0:
            run.see(dict(run.optimizer.state[run.inner.head.weight]))
        train(run)
        assert not run.is_elixir or (run.optimizer._view._all, run.optimizer._view._entries) == (None, {})

    compare(small, loop, plans=PLANS[:1])


@pytest.mark.parametrize("route", ["state dict", "checkpoint"])
@on_ranks(2)
def test_resuming_with_momentum_that_a_scheduler_turned_on(route, tmp_path):
    def advance(run, scheduler):
        for _ in range(2):
            plain_loop(steps=1)(run)
            scheduler.step()

    def unbroken(run):
        scheduler = optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, total_steps=10)
        advance(run, scheduler)
        if run.is_elixir:
            saved = run.model.state_dict(), run.optimizer.state_dict(), scheduler.state_dict()
            save_checkpoint(tmp_path, run.model, run.optimizer)
            run.model, run.optimizer = wrap(small, PLANS[1], optimizer=plain_sgd)
            run.inner = run.model.module
            scheduler = optim.lr_scheduler.OneCycleLR(run.optimizer, 0.1, total_steps=10)
            scheduler.load_state_dict(saved[2])
            if route == "checkpoint":
                load_checkpoint(tmp_path, run.model, run.optimizer)
            else:
                run.model.load_state_dict(saved[0])
                run.optimizer.load_state_dict(saved[1])
        advance(run, scheduler)

    plain_sgd = partial(optim.SGD, lr=0.1)
    compare(small, unbroken, plans=PLANS[:1], optimizer=plain_sgd)


@on_ranks(2)
def test_options_that_change_what_state_is_kept(tmp_path):
    def loop(run):
        group = run.optimizer.param_groups[0]
        train(run)
        without = copy.deepcopy(run.optimizer.state_dict())
        group["amsgrad"] = True
        if run.is_elixir:
            run(models.features()).backward()
            with pytest.raises(ElixirError, match=r"needs 'max_exp_avg_sq'.*clear optimizer\.state"):
                run.optimizer.step()
            run.optimizer.zero_grad()
        run.optimizer.state.clear()
        train(run)
        group["amsgrad"] = False
        train(run)
        with_maximum = copy.deepcopy(run.optimizer.state_dict())
        with_maximum["param_groups"][0]["amsgrad"] = True
        with_maximum["state"] = {n: dict(reversed(entry.items())) for n, entry in with_maximum["state"].items()}
        for saved in (without, with_maximum):
            run.optimizer.load_state_dict(saved)
            train(run)
        run.optimizer.param_groups[0]["amsgrad"] = False
        if run.is_elixir:
            save_checkpoint(tmp_path, run.model, run.optimizer)
            run.optimizer.state.clear()
            load_checkpoint(tmp_path, run.model, run.optimizer)
        train(run)
        _see_state(run)

    compare(small, loop, plans=PLANS[1:])


@on_ranks(2)
def test_groups_are_deleted_extended_and_wrapped_again():
    def two_groups(parameters):
        parameters = list(parameters)
        return adamw([{"params": parameters[:4]}, {"params": parameters[4:-2], "lr": 0.003}])

    def loop(run):
        train(run)
        run.optimizer.param_groups[1]["params"].append(run.inner.head.weight)
        removed = run.optimizer.param_groups.pop(0)
        run.model.zero_grad()
        train(run)
        _inner(run).param_groups = [removed, {**run.optimizer.param_groups[0], "lr": 0.02}]
        if run.is_elixir:
            run.optimizer = ElixirOptimizer(run.model, run.optimizer.optimizer)
        train(run)
        _see_state(run)

    compare(small, loop, plans=PLANS[:1], optimizer=two_groups)


@on_ranks(2)
def test_hooks_on_either_optimizer_and_global_ones():
    def loop(run):
        calls = []

        def halve(optimizer, saved):
            return {**saved, "state": {n: {k: v / 2 for k, v in entry.items()} for n, entry in saved["state"].items()}}

        for optimizer in (run.optimizer, _inner(run)):
            optimizer.register_step_pre_hook(lambda *_: calls.append(0))
            optimizer.register_step_post_hook(lambda opt, *_: calls.append(len(opt.state)))
            optimizer.register_state_dict_pre_hook(lambda _: calls.append(2))
            optimizer.register_state_dict_post_hook(halve)
            optimizer.register_load_state_dict_pre_hook(halve)
            optimizer.register_load_state_dict_post_hook(lambda opt: calls.append(-len(opt.state)))
        _inner(run).register_step_pre_hook(lambda opt, args, kwargs: (args, {"closure": lambda: calls.append(3)}))
        with register_optimizer_step_post_hook(lambda *_: calls.append(4)):
            train(run)
            run.optimizer.load_state_dict(run.optimizer.state_dict())
            train(run)
        run.see(calls)

    compare(small, loop, plans=PLANS[1:], optimizer=sgd)


@on_ranks(2)
def test_the_state_dict_functions_of_distributed_checkpoint():
    def loop(run):
        train(run)
        weights, state = copy.deepcopy(get_state_dict(run.model, run.optimizer))
        run.see((dict(weights), state["state"]))
        train(run)
        run.optimizer.state.clear()
        set_state_dict(run.model, run.optimizer, model_state_dict=weights, optim_state_dict=state)
        train(run)

    compare(small, loop, plans=PLANS)


@on_ranks(2)
def test_gradients_stay_clipped_after_the_step():
    def step(run):
        if not run.is_elixir:
            assert torch.nn.utils.clip_grad_norm_(run.inner.parameters(), run.max_norm) > 0.99 * run.max_norm
        run.optimizer.step()

    def loop(run):
        head = run.inner.head
        for number in range(4):
            run(models.features(number)).backward()
            step(run)
            if number == 1:
                run.see_gradients()
                head.weight.grad.mul_(3)
                head.bias.grad.add_(0.01)
                run.inner.blocks[0].zero_grad()
                run.inner.blocks[1].up.zero_grad(set_to_none=False)
        step(run)
        kept = head.weight.grad
        run.optimizer.zero_grad()
        run(models.features()).backward()
        run.see(kept)
        run.see_gradients()
        run.see_weights()

    compare(small, loop, plans=PLANS, max_norm=0.05)


def _look_ahead(run):
    """As a wrapper around an optimizer does, which keeps slow weights in that optimizer's state."""
    train(run)
    run.optimizer.state["rounds"] = run.optimizer.state.get("rounds", 0) + 1
    with torch.no_grad():
        for parameter in run.inner.parameters():
            slow = run.optimizer.state[parameter].setdefault("slow", torch.zeros_like(parameter))
            parameter.copy_(slow.lerp_(parameter, 0.9))
    run.see_weights()


class Watched(optim.AdamW):
    pass


@pytest.mark.parametrize("kind", [optim.AdamW, Watched])
@on_ranks(2)
def test_entries_that_the_step_does_not_own_need_no_room(kind, tmp_path):
    def loop(run):
        _look_ahead(run)
        saved = copy.deepcopy(run.optimizer.state_dict())
        run.see(saved["state"])
        _look_ahead(run)
        run.optimizer.load_state_dict(copy.deepcopy(saved))
        assert run.optimizer.state["rounds"] == 1
        if run.is_elixir:
            assert run.model.plan.optimizer.state_slots == 2
            save_checkpoint(tmp_path, run.model, run.optimizer)
            run.optimizer.state[run.inner.head.weight]["slow"].zero_()
            run.optimizer.state["rounds"] = 7
            load_checkpoint(tmp_path, run.model, run.optimizer)
        _look_ahead(run)
        run.see(run.optimizer.state_dict()["state"])

    compare(small, loop, plans=[mixed], optimizer=partial(kind, lr=1e-2, eps=1e-3))


def test_an_entry_that_the_step_uses_needs_room():
    class Masked(optim.AdamW):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.mul_(self.state[parameter].get("mask", 1))
            super().step()

    model, optimizer = wrap(small, mixed, optimizer=Masked)
    model(models.features().to(gpu_device())).backward()
    optimizer.step()
    optimizer.state[model.head.weight]["mask"] = torch.zeros_like(model.head.weight)
    with pytest.raises(ElixirError, match="room for 2 state tensors.*mask"):
        optimizer.step()
    with pytest.raises(ElixirError, match="'exp_avg' in the optimizer's state of head.weight .*copy_"):
        optimizer.state[model.head.weight]["exp_avg"].data = torch.zeros_like(model.head.weight)


@on_ranks(2)
def test_setstate_resets_the_state():
    def loop(run):
        train(run)
        run.optimizer.__setstate__({"state": defaultdict(dict)})
        train(run)
        _see_state(run)

    compare(small, loop, plans=PLANS[1:])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_has_the_options_and_refuses_to_step(duplicate):
    model, optimizer = wrap(small, mixed)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    model(models.features().to(gpu_device())).backward()
    optimizer.step()
    rate, copied = optimizer.param_groups[0]["lr"], duplicate(duplicate(scheduler))
    assert len(pickle.dumps(scheduler)) < 2000
    copied.optimizer.param_groups[0]["lr"] /= 2
    assert (optimizer.param_groups[0]["lr"], copied.optimizer.param_groups[0]["lr"]) == (rate, rate / 2)
    for use in (copied.optimizer.step, copied.optimizer.state_dict, lambda: copied.optimizer.state):
        with pytest.raises(ElixirError, match="a copy of an ElixirOptimizer"):
            use()


@on_ranks(2)
def test_edits_that_cannot_work_are_refused_and_change_nothing():
    model, optimizer = wrap(small, mixed)
    weight, group = model.head.weight, optimizer.param_groups[0]
    model(models.features()).backward()
    optimizer.step()
    before, entry = optimizer.state_dict(), optimizer.state[weight]
    stranger = torch.zeros(3, requires_grad=True)
    for holder, key, value, message in [
        (entry, "exp_avg", torch.zeros(3), "must be a tensor of shape"),
        (optimizer.state, stranger, {"a": 1}, "no parameter of the model"),
        (group, "params", [*group["params"], weight], "head.weight is in .* twice"),
        (group, "params", [stranger], "not a parameter of the wrapped model"),
        (vars(optimizer.optimizer), "param_groups", [{"params": [weight], "lr": 0.1}], "lacks 'amsgrad'"),
    ]:
        old = dict(holder)
        holder[key] = value
        with pytest.raises(ElixirError, match=message):
            optimizer.step()
        holder.clear()
        holder.update(old)
    foreign = {number: {"momentum_buffer": state["exp_avg"]} for number, state in before["state"].items()}
    with pytest.raises(ElixirError, match="for another optimizer"):
        optimizer.load_state_dict({**before, "state": foreign})
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
    if models.rank() == 0:
        optimizer.state[weight]["step"] += 1
    with pytest.raises(ElixirError, match="Every rank must"):
        optimizer.step()


@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"pipeline": 2, "microbatches": 2}])
@on_ranks(2)
def test_state_on_a_mesh(mesh):
    def build():
        return nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 16), nn.Tanh(), nn.Linear(16, 10))

    task = mesh_parity.Task(build, partial(mesh_models.features, size=8), partial(mesh_models.classes, size=8))
    plan, reference = task.plan(**mesh), mesh_parity.OneProcess(task, microbatches=mesh.get("microbatches", 1))
    model, optimizer = mesh_parity.wrap(task, plan)
    ElixirOptimizer(
        model, type("Watched", (optim.AdamW,), {})(model.parameters())
    )  # Watching must leave split and absent weights alone.
    optimizer = ElixirOptimizer(model, adamw(model.parameters()), max_norm=optimizer.max_norm)
    for step in range(3):
        model.forward_backward(*task.arguments(step, model.data_rank))
        optimizer.step()
        optimizer.zero_grad()
        reference.forward_backward(step)
        reference.step()
        for each, parameters in ((optimizer, model.parameters()), (reference.optimizer, reference.model.parameters())):
            first, second, *_ = parameters
            each.state.pop(second, None)
            if first in each.state:
                each.state[first]["exp_avg"] = torch.full(first.shape, 0.01, device=gpu_device())
    expected = reference.weights(), reference.optimizer.state_dict()["state"]
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), expected, check_device=False)
    if "tensor" in mesh:
        split = next(share.parameter for share in model._param_map.held if any(share.cuts))
        with pytest.raises(ElixirError, match="split over the tensor ranks"):
            optimizer.state[split]["exp_avg"].zero_()
