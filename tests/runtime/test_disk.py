"""The disk tier: the same bits as the same placement in RAM, and what happens to its files."""

import errno
import itertools
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import optim

import models
from elixir_planner import ElixirError, InfeasibleError, search
from elixir_planner.plan.placement import Placement
from elixir_planner.report.explain import explain
from elixir_planner.report.page import render_page
from elixir_planner.utils.units import format_bytes
from elixir_runtime import ElixirModule, ElixirOptimizer, load_checkpoint, save_checkpoint, seed_all
from elixir_runtime.api.module import runtime_of
from elixir_runtime.cli import calibrate
from elixir_runtime.memory import disk
from elixir_runtime.optim.updater import Updater
from followers import MAX_NORM, train
from parity import (
    adamw,
    by_turns,
    compare,
    least_bytes,
    placed,
    plain_loop,
    thorough,
    tightest,
    traced_once,
    world,
    wrap,
)
from peak_memory import within
from ranks import on_ranks, run_ranks
from resumable import assert_same

_ROUTES = (
    Placement(3, "host", "host", "disk", "host"),
    Placement(1, state="disk"),
    Placement(2, grads="host", state="disk", update="host"),
    Placement(3, "host", "host", "disk"),
)


def _net():
    """Each matrix takes several tiles, and one block is frozen."""
    net = models.Stack(4, width=32)
    net.blocks[2].requires_grad_(False)
    return net


_wide = partial(models.Stack, 2, width=128)


def _plan(tier, model, inp, **options):
    turns = by_turns(*(replace(route, state=tier) for route in _ROUTES))
    make = placed(lambda chunk: turns(chunk) if chunk.trainable else Placement(3, tier))
    return make(model, inp, disk_memory="1GiB", **options)


_on_disk, _in_ram = partial(_plan, "disk"), partial(_plan, "host")


def _two_groups(parameters):
    """A tile then has parts with different rules."""
    parameters = list(parameters)
    groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.1}]
    return adamw(groups)


def _adamw_8bit(parameters):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters, min_8bit_size=1024)


def _state(model, optimizer):
    return dict(model.state_dict()), optimizer.state_dict()["state"]


def _file(model):
    return runtime_of(model).engine.memory.disk


@pytest.mark.parametrize(
    ("make_optimizer", "precision", "prefetch"),
    [
        (_two_groups, "bf16", True),
        (_adamw_8bit, "bf16", True),
        thorough(_two_groups, "fp16", False),
        thorough(optim.Adafactor, "bf16", True),
        thorough(optim.RMSprop, None, True),
        thorough(optim.SGD, None, True),
    ],
)
@on_ranks(1, 2, 3)
@traced_once()
def test_it_gives_the_bits_of_the_same_placement_in_ram(make_optimizer, precision, prefetch, tmp_path):
    results, wrapping = [], {"disk_dir": tmp_path, "prefetch": prefetch}
    for make_plan in (_in_ram, _on_disk):
        model, optimizer = wrap(_net, make_plan, None, make_optimizer, MAX_NORM, wrapping, precision=precision)
        train(model, optimizer, range(3))
        results.append(_state(model, optimizer))
    assert_same(*results)

    stats, file = model.memory_stats(), _file(model)
    assert stats["host_bytes"] == stats["predicted_host_bytes"]
    assert file.path.parent == tmp_path and world() * file.path.stat().st_size == model.plan.predicted.disk_bytes
    assert file.read_bytes > 0
    unwrapped = model.unwrap().state_dict()
    assert_same(unwrapped, {name: weight.to(unwrapped[name].dtype) for name, weight in results[0][0].items()})
    assert not file.path.exists()


@pytest.mark.gpu
@on_ranks(1)
@traced_once()
def test_a_gpu_gives_the_same_bits_when_transfers_take_time(tmp_path):
    """The tiles are megabytes long here, so a buffer that is reused too early shows."""
    results = []
    for make_plan in (_in_ram, _on_disk):
        seed_all(0)
        net = models.Stack(4, width=1024)
        net.blocks[2].requires_grad_(False)
        with within(plan := make_plan(net, models.features(width=1024), precision="bf16")):
            model = ElixirModule(net, plan, disk_dir=tmp_path)
            optimizer = ElixirOptimizer(model, _two_groups(model.parameters()), max_norm=MAX_NORM)
            for step in range(3):
                model(models.features(step, width=1024)).backward()
                optimizer.step()
                optimizer.zero_grad()
        results.append(_state(model, optimizer))
    assert_same(*results)
    stats = model.memory_stats()
    assert stats["disk_read_bytes"] > 2 * stats["disk_bytes"] > 0 and stats["pinned_bytes"] > 0


@on_ranks(1)
@traced_once()
def test_edits_loads_and_replanning_give_the_same_bits_too(tmp_path):
    results = []
    for make_plan in (_in_ram, _on_disk):
        model, optimizer = wrap(_net, make_plan, wrapping={"disk_dir": tmp_path}, precision="bf16")
        train(model, optimizer, [0])
        optimizer.state[model.module.head.weight]["exp_avg"].mul_(2)
        optimizer.load_state_dict(optimizer.state_dict())
        with torch.no_grad():
            model.module.blocks[2].up.weight.mul_(0.5)
        train(model, optimizer, [1])
        model.replan(plan=make_plan(_net(), models.features(), precision="bf16"))
        train(model, optimizer, [2])
        results.append(_state(model, optimizer))
    assert_same(*results)
    assert list(tmp_path.glob("*.tier")) == [_file(model).path]


def test_calibration_measures_the_folder_unless_it_is_in_ram(tmp_path, monkeypatch):
    monkeypatch.setenv(disk.FOLDER_VARIABLE, str(tmp_path / "tier"))
    bench = calibrate._Bench(torch.device("cpu"), is_quick=True)
    for is_in_memory, names in ((False, {"disk_duplex_bandwidth", "disk_read_bandwidth"}), (True, set())):
        monkeypatch.setattr(calibrate, "is_in_memory", lambda _, answer=is_in_memory: answer)
        rates = calibrate._disk(bench, 2**25)
        assert rates.keys() == names and all(rate > 0 for rate in rates.values())
    assert not list((tmp_path / "tier").iterdir())
    bench.streams.close()


def test_the_search_uses_a_disk_only_for_what_the_host_cannot_hold(tmp_path):
    net, options = models.Stack(4, width=128), {"precision": "bf16"}
    sample = models.features(width=128)
    options["device_memory"] = least_bytes(net, sample, 1, **options)
    roomy = search(net, sample, disk_memory="1GiB", solver="greedy", **options)
    assert roomy.predicted.disk_bytes == 0
    options["host_memory"] = roomy.predicted.host_bytes * 2 // 3
    with pytest.raises(InfeasibleError):
        search(net, sample, solver="greedy", **options)
    plan = search(net, sample, disk_memory="1GiB", time_limit=0.5, **options)
    assert roomy.predicted.host_bytes / 3 < plan.predicted.disk_bytes < roomy.predicted.host_bytes / 2
    with pytest.raises(InfeasibleError):
        search(net, sample, disk_memory=roomy.predicted.host_bytes // 4, solver="greedy", **options)
    model, optimizer = wrap(lambda: net, lambda *_, **__: plan, sample, wrapping={"disk_dir": tmp_path})
    before = _file(model).written_bytes
    model(sample).backward()
    optimizer.step()
    model.synchronize()
    written = format_bytes(_file(model).written_bytes - before)
    assert f"{written} written in each step" in str(plan) and f"writes {written}" in explain(plan)
    assert "on the disk" in render_page(plan)


@on_ranks(1, 2, 3)
@traced_once()
def test_the_tightest_plan_with_a_disk_trains_like_ddp(tmp_path):
    """The host has room for the weights and the gradients, and for little more."""
    host_bytes = 10 * sum(parameter.numel() for parameter in _wide().parameters())
    with mock.patch.dict(os.environ, {disk.FOLDER_VARIABLE: str(tmp_path)}):
        loop, sample = plain_loop(partial(models.features, width=128)), models.features(width=128)
        (model,) = compare(
            _wide, loop, sample, [tightest], max_norm=MAX_NORM, host_memory=host_bytes, disk_memory="1GiB"
        )
    assert model.memory_stats()["disk_written_bytes"] > 0
    model.close()


def _save(folder, steps):
    model, optimizer = wrap(_net, _on_disk, wrapping={"disk_dir": folder}, precision="bf16")
    if steps:
        train(model, optimizer, range(steps))
        save_checkpoint(folder / "saved", model, optimizer)
    else:
        load_checkpoint(folder / "saved", model, optimizer)
    weights, state = _state(model, optimizer)
    return [tensor.tolist() for entry in (weights, *state.values()) for _, tensor in sorted(entry.items())]


def test_it_resumes_on_another_world_size(tmp_path):
    assert run_ranks(2, _save, tmp_path, 2)[0] == _save(tmp_path, 0)


def test_any_range_of_a_tensor_on_the_disk_can_be_read_and_written(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_BOUNCE_BYTES", 8192)
    file, generator = disk.DiskFile(tmp_path, 2**17), models.generator(0)
    stored, expected = [file.zeros(9001, torch.float32) for _ in range(2)], torch.zeros(2, 9001)
    for turn in range(40):
        start, stop = sorted(torch.randint(9002, (2,), generator=generator).tolist())
        stored[turn % 2][start:stop].copy_(expected[turn % 2, start:stop].normal_(generator=generator))
        assert_same(stored[turn % 2][start // 2 : stop].to("cpu"), expected[turn % 2, start // 2 : stop])
    assert_same(torch.stack([tensor.to("cpu") for tensor in stored]), expected)


@pytest.mark.parametrize("fault", ["full", "cut off"])
def test_a_failing_disk_raises_and_leaves_the_checkpoint_whole(fault, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, optimizer = wrap(_net, _on_disk, wrapping={"disk_dir": tmp_path}, precision="bf16")
    train(model, optimizer, [0])
    save_checkpoint(tmp_path / "saved", model, optimizer)
    saved = _state(model, optimizer)
    if fault == "full":
        monkeypatch.setattr(os, "pwritev", fail)
    else:
        os.truncate(_file(model).path, 4096)
    with pytest.raises(ElixirError, match="the disk tier cannot (read|write) .*resume from the last one"):
        train(model, optimizer, [1, 2])
    with pytest.raises(ElixirError, match="the disk tier cannot"):
        save_checkpoint(tmp_path / "saved", model, optimizer)
    model.close()
    monkeypatch.undo()
    assert not list(tmp_path.glob("*.tier"))
    model, optimizer = wrap(_net, _on_disk, wrapping={"disk_dir": tmp_path}, precision="bf16")
    load_checkpoint(tmp_path / "saved", model, optimizer)
    assert_same(_state(model, optimizer), saved)


def test_a_folder_that_cannot_serve_is_refused_before_the_model_changes(tmp_path, monkeypatch):
    net = _net()
    plan, before = _on_disk(net, models.features()), {name: p.clone() for name, p in net.named_parameters()}
    (tmp_path / "file").touch()
    with pytest.raises(ElixirError, match="cannot reserve .*disk_dir="):
        ElixirModule(net, plan, disk_dir=tmp_path / "file")
    with monkeypatch.context() as patch:
        usage = disk.psutil.disk_usage(str(tmp_path))
        patch.setattr(disk.psutil, "disk_usage", lambda _: usage._replace(free=4096))
        with pytest.raises(ElixirError, match="only 4.00 KiB is free"):
            ElixirModule(net, plan, disk_dir=tmp_path)
    mount = disk.psutil.disk_partitions(all=True)[0]._replace(mountpoint=str(tmp_path.resolve()), fstype="tmpfs")
    mounts = [*disk.psutil.disk_partitions(all=True), mount]
    monkeypatch.setattr(disk.psutil, "disk_partitions", lambda all: mounts)
    with pytest.raises(ElixirError, match="is in RAM"):
        ElixirModule(net, replace(plan, host_budget_bytes=plan.predicted.host_bytes), disk_dir=tmp_path / "inner")
    assert_same(dict(net.named_parameters()), before)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    with pytest.warns(UserWarning, match="is in RAM"):
        ElixirModule(net, plan, disk_dir=tmp_path).close()


def test_jobs_share_no_files_and_clear_those_of_a_killed_one(tmp_path):
    code = "import sys, pathlib; from elixir_runtime.memory.disk import DiskFile\n"
    code += "file = DiskFile(pathlib.Path(sys.argv[1]), 8192); print(file.path, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=-1, stdout=-1, text=True) as job:
        theirs, first = Path(job.stdout.readline().strip()), disk.DiskFile(tmp_path, 8192)
        assert set(tmp_path.iterdir()) == {theirs, first.path} and theirs != first.path
        job.send_signal(signal.SIGKILL)
        job.wait()
    assert theirs.exists()
    second = disk.DiskFile(tmp_path, 8192)
    assert set(tmp_path.iterdir()) == {first.path, second.path}


def test_nothing_is_saved_after_a_single_failed_write(tmp_path):
    """A step on whole parameters writes at once, and stops with only some of them updated."""
    model, optimizer = wrap(_net, _on_disk, None, optim.Adafactor, wrapping={"disk_dir": tmp_path}, precision="bf16")
    with mock.patch.object(os, "pwritev", wraps=os.pwritev) as write:
        write.side_effect = itertools.chain(
            [mock.DEFAULT] * 4, [OSError(errno.EIO, "")], itertools.repeat(mock.DEFAULT)
        )
        with pytest.raises(ElixirError, match="the disk tier cannot write"):
            train(model, optimizer, [0])
    with pytest.raises(ElixirError, match="the disk tier cannot write"):
        save_checkpoint(tmp_path / "saved", model, optimizer)
    model.close()


@on_ranks(2)
def test_a_disk_that_fails_on_one_rank_stops_the_save_on_all(tmp_path):
    model, optimizer = wrap(_net, _on_disk, wrapping={"disk_dir": tmp_path, "timeout": 20}, precision="bf16")
    model(models.features()).backward()
    if models.rank() == 1:
        os.truncate(_file(model).path, 4096)
    optimizer.step()
    with pytest.raises(ElixirError, match="on rank 1, the disk tier cannot"):
        save_checkpoint(tmp_path / "saved", model, optimizer)
    model.close()
    assert not (tmp_path / "saved").exists()


def test_tiles_from_the_disk_never_queue_behind_those_from_the_host(tmp_path):
    turns, streams = by_turns(Placement(1, state="disk"), Placement(1, state="host")), {"disk": set(), "host": set()}
    model, optimizer = wrap(_net, placed(turns), wrapping={"disk_dir": tmp_path}, disk_memory="1GiB")
    stream = Updater._stream

    def note(self, placement, rule, tile, factor, buffer):
        streams[placement.state].add(buffer.data_ptr())  # Each staging stream has its own buffer.
        stream(self, placement, rule, tile, factor, buffer)

    with mock.patch.object(Updater, "_stream", note):
        train(model, optimizer, range(2))
        model.synchronize()
    assert (len(streams["disk"]), len(streams["host"]), streams["disk"] & streams["host"]) == (1, 2, set())
