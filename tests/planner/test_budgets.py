"""Profiles, hosts and budgets for machines that the search does not run on. Only launchers' variables are mocked."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import models
from elixir_planner import ElixirError, Hardware, Plan, search
from elixir_planner.cli import main
from elixir_planner.plan.hardware import bundled_names
from elixir_planner.utils.units import GIB, MIB


def plan_for(nproc=1, hardware="rtx4090", **options):
    return search(models.Stack(), models.features(), nproc, hardware=hardware, solver="greedy", **options)


@pytest.mark.parametrize(
    ("nproc", "variables", "stated", "expected"),
    [
        (8, {}, None, 8),
        (32, {}, None, 8),
        (8, {}, 2, 2),
        (8, {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, None, 4),
        (8, {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}, 2, 2),
        (8, {"SLURM_PROCID": "7", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "3(x2),2"}, None, 3),
    ],
)
def test_ranks_per_host_are_as_stated_else_the_launchers_else_up_to_eight(
    nproc, variables, stated, expected, monkeypatch
):
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: False)  # Whatever earlier tests have left.
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert plan_for(nproc, ranks_per_host=stated).ranks_per_host == expected


def test_ranks_per_host_reach_a_mesh_and_must_be_a_count():
    assert plan_for(4, tensor=2, ranks_per_host=2).ranks_per_host == 2
    with pytest.raises(ElixirError, match="ranks_per_host"):
        plan_for(2, ranks_per_host=0)


def test_flags_describe_a_machine(tmp_path):
    line = "search elixir_planner.demo:gpt --solver greedy --hardware rtx5090 --nproc 4 --ranks-per-host 2"
    assert main([*line.split(), "--host-memory", "64GiB", "-o", str(tmp_path / "plan.json")]) == 0
    plan = Plan.load(tmp_path / "plan.json")
    assert (plan.hardware.name, plan.ranks_per_host, plan.host_budget_bytes) == ("rtx5090", 2, 64 * GIB)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_host_budget_leaves_what_a_process_was_measured_to_need(ranks):
    needed_bytes = int(3.7 * GIB)  # Beyond the plan's, for 131,072 tokens on an H100.
    host = replace(Hardware.load("h100"), name="mine", host_bytes=60 * GIB + ranks * needed_bytes - 1)
    assert 52 * GIB < plan_for(ranks, host).host_budget_bytes <= host.host_bytes - ranks * needed_bytes


def test_a_bundled_cards_host_grows_with_its_cards_and_a_users_does_not():
    card = Hardware.load("h100")
    assert plan_for(1, card).host_budget_bytes < card.host_bytes
    assert plan_for(8, card).host_budget_bytes > 8 * card.device_bytes
    assert plan_for(8, replace(card, name="mine")).host_budget_bytes < card.host_bytes


def test_a_budget_above_the_cards_capacity_is_cut_aloud():
    with pytest.warns(UserWarning, match="cut from 40.00 GiB to 22.41 GiB"):
        assert "cut from 40.00 GiB" in str(plan_for(device_memory="40GiB"))


def test_each_communicator_has_room_as_measured_or_else_the_most_reported():
    card = Hardware.load("rtx4090")
    for profile, least, most in [(card, 1.6e9, 2e9), (replace(card, communicator_bytes=400 * MIB), 4e8, 6e8)]:
        alone = plan_for(1, profile).device_budget_bytes
        assert 2 * least <= alone - plan_for(2, profile).device_budget_bytes <= 2 * most
        mesh = plan_for(4, profile, tensor=2)
        assert 3 * least <= alone - mesh.device_budget_bytes <= 3 * most and "NCCL's buffers" in str(mesh)


def test_negotiating_costs_more_with_more_ranks():
    few, many = (plan_for(nproc, zero=0).predicted for nproc in (2, 256))
    assert many.launch_seconds > few.launch_seconds + 0.05 and many.step_seconds >= many.launch_seconds


@pytest.mark.parametrize("options", [{}, {"hardware": "h100"}, {"hardware": "cpu"}, {"nproc": 2, "tensor": 2}])
def test_a_plan_made_elsewhere_gives_a_range(options, tmp_path):
    plan_for(**options).save(tmp_path / "plan.json")
    predicted = (plan := Plan.load(tmp_path / "plan.json")).predicted
    least, most = predicted.step_range_seconds
    assert least < predicted.step_seconds < most and re.search(r"Predicted step: .* \(.* to .*\)", str(plan))


@pytest.mark.parametrize(
    ("spelling", "name"),
    [("RTX A6000", "a6000"), ("H100 PCIe", "h100-pcie"), ("A100-80GB", "a100"), ("Tesla T4", "t4")],
)
def test_a_card_may_be_named_as_its_driver_does(spelling, name):
    assert Hardware.load(spelling).name == name


def test_the_datasheet_profiles_follow_from_the_figures_in_the_docs():
    text = (Path(__file__).parents[2] / "docs" / "machines.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \|[^|]+\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \| (\d+) \|", text, re.MULTILINE)
    assert sorted(row[0] for row in rows) == [n for n in bundled_names() if Hardware.load(n).source == "datasheet"]
    for name, *figures in rows:
        card = Hardware.load(name)
        rates = card.half_flops / 0.7e12, card.float_flops / 0.75e12, card.memory_bandwidth / 0.87e9
        assert (card.device_bytes / GIB, *rates) == pytest.approx(tuple(map(float, figures)), rel=0.005), name
