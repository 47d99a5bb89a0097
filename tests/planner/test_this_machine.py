"""The search finds the limits and the profile of the machine that it runs on.

Mocked: the kernel's cgroup files, as its admin guides for versions 1 and 2 lay them out; its /proc/cpuinfo; the card's
name from the CUDA driver; and the process that calibrates.
"""

import os
import subprocess
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from elixir_planner import ElixirError, Hardware, search
from elixir_planner.solver import this_machine as module
from elixir_planner.solver.this_machine import cached_profile_path, this_machine
from elixir_planner.tracing.op_cost import launches_of
from elixir_planner.tracing.tracer import trace_step
from elixir_planner.utils import system
from elixir_planner.utils.units import MIB
from elixir_runtime.cli import calibrate

_SLURM = "system.slice/slurmstepd.scope/job_7"
_SECOND_VERSION = {
    "self": f"0::/{_SLURM}/step_0/user/task_0",
    f"{_SLURM}/memory.max": 900 * MIB,
    f"{_SLURM}/memory.current": 400 * MIB,
    f"{_SLURM}/memory.stat": f"anon {100 * MIB}\nactive_file {200 * MIB}\ninactive_file {100 * MIB}",
    f"{_SLURM}/cpu.max": "100000 100000",
    f"{_SLURM}/step_0/user/task_0/memory.max": "max",
    f"{_SLURM}/step_0/user/task_0/cpu.max": "max 100000",
}
_FIRST_VERSION = {
    "self": "5:cpu,cpuacct:/slurm/job_7/step_0\n4:memory:/slurm/job_7/step_0\n1:name=systemd:/",
    "memory/memory.limit_in_bytes": 9223372036854771712,
    "memory/slurm/job_7/memory.limit_in_bytes": 900 * MIB,
    "memory/slurm/job_7/memory.usage_in_bytes": 400 * MIB,
    "memory/slurm/job_7/memory.stat": f"total_active_file {200 * MIB}\ntotal_inactive_file {100 * MIB}",
    "cpu/cpu.cfs_quota_us": -1,
    "cpu/cpu.cfs_period_us": 100000,
    "cpu/slurm/job_7/cpu.cfs_quota_us": 100000,
    "cpu/slurm/job_7/cpu.cfs_period_us": 100000,
}
_CONTAINER = {
    "self": "4:memory:/docker/3f2a\n3:cpu:/docker/3f2a",
    "memory/memory.limit_in_bytes": 900 * MIB,
    "memory/memory.usage_in_bytes": 100 * MIB,
    "cpu/cpu.cfs_quota_us": 50000,
    "cpu/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [_SECOND_VERSION, _FIRST_VERSION, _CONTAINER], ids=["v2", "v1", "container"])
def test_a_jobs_own_limits_count_wherever_its_cgroup_is(files, tmp_path, monkeypatch):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(system, "CGROUP", tmp_path)
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "self")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert system.host_memory() == (800 * MIB, 900 * MIB)
    assert system.core_count() == 1


def measured(machine):
    return replace(Hardware.load("h100"), name="mine", machine=machine)


@pytest.fixture
def calibrations(tmp_path, monkeypatch):
    """The environment of each calibration that is started."""
    started = []

    def run(command, env):
        started.append(env)
        time.sleep(0.2)
        if "FAIL" in env:
            return subprocess.CompletedProcess(command, 1)
        measured("" if "BUSY" in env else system.machine_id()).save(Path(command[-1]))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3")
    return started


@pytest.mark.parametrize(
    ("card", "profile"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA A100-PCIE-40GB", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_only_the_very_card_gets_a_bundled_profile(card, profile, calibrations, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
    assert this_machine().name == (profile or "mine")
    assert len(calibrations) == (0 if profile else 1)


def test_the_ranks_of_a_host_calibrate_an_unknown_card_once_and_outside_their_group(calibrations, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA GeForce RTX 3080")
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "SLURM_PROCID": "1"}.items():
        monkeypatch.setenv(name, value)
    found = []
    ranks = [threading.Thread(target=lambda: found.append(this_machine())) for _ in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    (environment,) = calibrations
    assert found == [measured(system.machine_id())] * 2
    assert environment["LOCAL_RANK"] == "1" and not {"RANK", "WORLD_SIZE", "SLURM_PROCID"} & environment.keys()


def in_a_new_process():
    module._calibrate.cache_clear()
    return this_machine()


def test_even_a_known_card_is_measured_and_once_for_each_kind_of_host(calibrations, monkeypatch):
    monkeypatch.delenv("ELIXIR_CALIBRATE")
    assert in_a_new_process().name == in_a_new_process().name == "mine" and len(calibrations) == 1
    monkeypatch.setattr(system, "cpu_name", lambda: "Another host that shares the home folder")
    assert in_a_new_process().is_measured_here() and len(calibrations) == 2
    cached_profile_path().write_text("{")
    assert in_a_new_process().is_measured_here() and len(calibrations) == 3


def test_cpus_that_a_hypervisor_gives_one_name_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "CPUINFO", tmp_path / "cpuinfo")

    def id_of(model, megahertz):
        fields = {"cpu family": 6, "model": model, "model name": "Intel(R) Xeon(R) Processor", "cpu MHz": megahertz}
        system.CPUINFO.write_text("".join(f"{key}\t: {value}\n" for key, value in fields.items()) + "\n")
        return system.machine_id()

    assert id_of(143, 2100.0) == id_of(143, 3000.0) != id_of(207, 2100.0)
    assert system.cpu_name() == "Intel(R) Xeon(R) Processor, cpu family 6, model 207"


@pytest.mark.parametrize("is_busy", [False, True])
def test_only_a_calibration_on_a_busy_machine_expires(is_busy, calibrations, monkeypatch):
    monkeypatch.delenv("ELIXIR_CALIBRATE")
    monkeypatch.setenv("BUSY" if is_busy else "IDLE", "1")
    assert in_a_new_process() == in_a_new_process() and len(calibrations) == 1
    os.utime(cached_profile_path(), (0, 0))
    in_a_new_process()
    assert len(calibrations) == 1 + is_busy


def test_a_search_goes_on_without_a_cache_folder(calibrations, tmp_path, monkeypatch):
    monkeypatch.delenv("ELIXIR_CALIBRATE")
    (tmp_path / "elixir-planner").touch()
    assert this_machine().name == this_machine().name == "mine" and len(calibrations) == 1


def test_a_failed_calibration_leaves_the_bundled_profile_if_there_is_one(calibrations, monkeypatch, caplog):
    monkeypatch.delenv("ELIXIR_CALIBRATE")
    monkeypatch.setenv("FAIL", "1")
    assert this_machine().name == "h100" and "that failed" in caplog.text
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 NVL")
    with pytest.raises(ElixirError, match="Name a profile instead"):
        this_machine()


def test_ranks_divide_a_cpu_and_bound_ranks_add_their_cores_up(monkeypatch):
    profile = replace(Hardware.load("cpu"), name="mine")
    monkeypatch.setattr(system, "core_quota", lambda: float("inf"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    for launchers, compute, update in [(8, 1 / 4, 1), (64, 1, 4)]:
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, count=launchers: set(range(count if pid else 8)))
        shared = module.shared_among(profile, 4)
        assert shared.float_flops == compute * profile.float_flops
        assert shared.host_update_rate == update * profile.host_update_rate


def test_a_first_search_really_measures_this_machine(tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    monkeypatch.delenv("ELIXIR_CALIBRATE")
    first, second = (search(torch.nn.Linear(8, 8), torch.randn(4, 8), solver="greedy") for _ in range(2))
    assert first == second and first.hardware.description == Hardware.load(cached_profile_path()).description
    assert caplog.text.count("measuring this machine") == 1
    assert first.hardware.is_measured_here() == ("other work" not in first.hardware.description)
    imported = {line.rpartition("|")[2].strip() for line in capfd.readouterr().err.splitlines()}
    assert "elixir_runtime.memory.streams" in imported and not {"torch._dynamo", "sympy"} & imported


@pytest.mark.parametrize(
    ("name", "is_here", "has_range"), [("h100", True, False), ("h100", False, True), ("cpu", True, True)]
)
def test_only_a_plan_for_this_machines_gpu_gives_its_time_without_a_range(name, is_here, has_range):
    hardware = replace(Hardware.load(name), machine=system.machine_id() if is_here else "")
    plan = search(torch.nn.Linear(8, 8), torch.randn(4, 8), hardware=hardware, solver="greedy")
    assert bool(plan.predicted.step_range_seconds) == has_range


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_calibration_counts_launches_as_a_trace_does(on_gpu):
    trace = trace_step(*calibrate.thin_model(), None, None, on_gpu)
    assert sum(map(launches_of, trace.ops)) == pytest.approx(calibrate.THIN_LAUNCHES, rel=0.01)


@pytest.mark.parametrize(("free_gib", "numel"), [(120, 2**28), (16, 2**28), (6, 2**26), (0.1, 2**24)])
def test_the_hosts_rates_are_timed_on_far_more_than_a_cache_holds_if_there_is_room(free_gib, numel, monkeypatch):
    monkeypatch.setattr(system, "host_memory", lambda: (int(free_gib * 2**30), 128 * 2**30))
    assert calibrate.host_sample_numel(on_gpu=True) == numel
