"""`memory_stats()` has the measured step, and one warning says when to plan again. The clock is mocked."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest

import models
from elixir_planner import Hardware
from elixir_planner.plan.placement import Placement
from elixir_planner.solver.this_machine import cached_profile_path, this_machine
from elixir_planner.utils import system
from elixir_runtime.api import step_timer
from parity import OFFLOADED, placed, wrap


@pytest.fixture
def calibrated(tmp_path, monkeypatch):
    """A profile from another machine, while this one has been calibrated."""
    other = this_machine()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("ELIXIR_CALIBRATE")
    replace(other, name="mine", machine=system.machine_id()).save(cached_profile_path())
    return other


def train(monkeypatch, placement, hardware, busy, loading=0.0):
    """Each step is `busy` for so many times the predicted step, and waits for its batch for `loading` times."""
    clock = [0.0]
    monkeypatch.setattr(step_timer, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    model, optimizer = wrap(models.Stack, placed(placement), models.features(), hardware=hardware)
    predicted = model.plan.predicted.step_seconds
    assert model.memory_stats()["step_seconds"] == 0
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(20):
            clock[0] += loading * predicted
            model(models.features(step)).backward()
            clock[0] += (100 if step < 2 else busy) * predicted
            optimizer.step()
            optimizer.zero_grad()
    stats = model.memory_stats()
    assert stats["step_seconds"] == pytest.approx((busy + loading) * stats["predicted_step_seconds"])
    return model, [str(each.message) for each in caught if "replan()" in str(each.message)]


def test_a_slow_plan_from_elsewhere_warns_once_and_replanning_takes_this_machines_rates(calibrated, monkeypatch):
    model, (warning,) = train(monkeypatch, OFFLOADED, calibrated, busy=2)
    assert "up to 50%" in warning
    model.replan(solver="greedy")
    assert model.plan.hardware.name == "mine" and model.plan.hardware.is_measured_here()
    model.close()


@pytest.mark.parametrize(
    ("placement", "is_local", "busy", "loading"),
    [(OFFLOADED, False, 1.1, 0), (OFFLOADED, False, 1, 5), (OFFLOADED, True, 2, 0), (Placement(0), False, 2, 0)],
    ids=["as predicted", "slow loader", "made here", "nothing to trade"],
)
def test_there_is_no_warning_where_a_new_search_cannot_help(
    placement, is_local, busy, loading, calibrated, monkeypatch
):
    hardware = Hardware.load(cached_profile_path()) if is_local else calibrated
    model, found = train(monkeypatch, placement, hardware, busy, loading)
    assert not found
    model.close()
