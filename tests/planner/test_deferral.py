"""The search defers Adam's moments where backward has time for them, and prices that as it will run."""

import dataclasses
import itertools
from functools import partial

import pytest
import torch

import models
from elixir_planner import Hardware, search
from elixir_planner.api import prepare
from elixir_planner.solver.budget import UNLIMITED, Budget
from elixir_planner.solver.deferral import with_deferral
from elixir_planner.solver.driver import fixed_placement, layouts
from elixir_planner.solver.ilp import FastestProgram
from elixir_planner.solver.space import Assignment, SearchSpace
from parity import OFFLOADED, least_bytes, placed

DEFERRED = dataclasses.replace(OFFLOADED, defers_moments=True)
_BALANCED = {"host_update_rate": 1e6, "half_flops": 3e7}  # The update and backward take about as long.


def _machine(**rates):
    """Everything else is all but free."""
    free = {f.name: 1e15 for f in dataclasses.fields(Hardware) if f.name.endswith(("_bandwidth", "_flops", "_rate"))}
    free |= {"launch_seconds": 1e-15, "kernel_seconds": 0.0}
    unmeasured = {"host_weights_speed": 0.0, "host_moments_speed": 0.0}  # So the sweeps are priced by their bytes.
    return dataclasses.replace(Hardware.load("h100"), **(free | unmeasured | rates))


def _tightest(solver, optimizer="adamw", **rates):
    model, options = models.Stack(6), {"precision": "bf16", "hardware": _machine(**rates), "optimizer": optimizer}
    optimizer = options["optimizer"] = optimizer(model.parameters()) if callable(optimizer) else optimizer
    budget = least_bytes(model, models.features(), 1, **options)
    return search(model, models.features(), device_memory=budget, solver=solver, **options)


def _deferring(plan):
    return sum(chunk.placement.defers_moments for chunk in plan.chunks)


def test_the_two_sweeps_move_36_bytes_of_a_parameter_where_one_moves_26():
    options = {"precision": "bf16", "hardware": _machine(host_update_rate=1e3)}
    one, two = (placed(each)(models.Stack(), models.features(), **options) for each in (OFFLOADED, DEFERRED))
    assert one.predicted.step_seconds == pytest.approx(sum(chunk.numel for chunk in one.chunks) / 1e3)
    assert two.predicted.step_seconds == pytest.approx(one.predicted.step_seconds * 36 / 26)


def test_a_cpu_whose_first_sweep_is_no_faster_defers_nothing():
    assert not _deferring(_tightest("greedy", **_BALANCED, host_weights_speed=1.0, host_moments_speed=4.0))


@pytest.mark.parametrize("solver", ["greedy", "ilp"])
def test_the_search_defers_only_where_backward_takes_time(solver):
    plan = _tightest(solver, **_BALANCED)
    assert _deferring(plan) and "moments deferred" in str(plan)
    assert plan.predicted.bound_seconds <= plan.predicted.step_seconds
    assert not _deferring(_tightest(solver, host_update_rate=1e6, half_flops=1e10))


@pytest.mark.parametrize("optimizer", ["sgd", "adamw-8bit", lambda weights: torch.optim.Adam(weights, weight_decay=1)])
def test_other_optimizers_are_never_deferred(optimizer):
    assert not _deferring(_tightest("greedy", optimizer, **_BALANCED))


def test_the_ilp_defers_the_chunks_that_brute_force_does():
    hardware = _machine(**_BALANCED, host_bandwidth=4e7)
    workload, _ = prepare(models.Stack(4), models.features(), 1, precision="bf16", hardware=hardware, recompute=False)
    space = with_deferral(SearchSpace(workload, next(layouts(workload)), 1, fixed_placement(OFFLOADED)))
    modes = dict.fromkeys(space.modes, "keep")
    every = [Assignment(numbers, modes) for numbers in itertools.product((0, 1), repeat=len(space.chunks))]
    best = min(every, key=space.seconds)
    assert set(best.options) == {0, 1}
    found = FastestProgram(space, Budget(UNLIMITED, UNLIMITED)).solve(60)
    assert space.seconds(found) == pytest.approx(space.seconds(best), rel=1e-6)


def _offloaded_seconds(depth, **rates):
    plan = placed(OFFLOADED)(models.Stack(depth), models.features(), precision="bf16", hardware=_machine(**rates))
    return plan.predicted.step_seconds


def test_launches_are_slower_beside_the_cpus_update():
    seconds = partial(_offloaded_seconds, 6)
    launches, update = seconds(launch_seconds=1e-3), seconds(host_update_rate=1e7)
    assert update < launches / 20  # So the host thread hardly waits for it.
    assert seconds(launch_seconds=1e-3, host_update_rate=1e7) - launches == pytest.approx(0.41 * update, rel=0.02)


def test_an_update_behind_long_kernels_still_costs_a_tenth_of_its_time():
    seconds = partial(_offloaded_seconds, 60)
    kernels, update = seconds(kernel_seconds=1e-3), seconds(host_update_rate=1e7)
    assert update < kernels / 5
    assert seconds(kernel_seconds=1e-3, host_update_rate=1e7) - kernels == pytest.approx(0.1 * update, rel=0.02)
