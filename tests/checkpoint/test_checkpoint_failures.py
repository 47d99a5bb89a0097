"""A kill, a full disk or a bad checkpoint loses nothing and changes nothing."""

import errno
import os
import resource
import shutil
import signal
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import models
from elixir_planner import ElixirError
from elixir_runtime import ElixirModule, load_checkpoint, save_checkpoint
from elixir_runtime.checkpoint import manifest
from parity import placed
from ranks import on_ranks, run_ranks
from resumable import TracedWorkload, assert_same


@contextmanager
def on_rank_zero():
    dist.barrier()
    yield models.rank() == 0
    dist.barrier()


@contextmanager
def file_size_limit(size_bytes):
    """The kernel then fails a write part of the way through, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes or before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on_ranks(2)
def test_a_full_disk_is_an_error_on_every_rank_and_loses_nothing(tmp_path):
    job = TracedWorkload(width=48).train([0])
    job.save(tmp_path, step=1)
    saved, files, running = job.state(), sorted(tmp_path.rglob("*")), job.train([1]).state()
    with file_size_limit(30_000 * models.rank()), pytest.raises(ElixirError, match="on rank 1.*Free some space"):
        job.save(tmp_path, step=2)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch.object(Path, "write_text", side_effect=full), warnings.catch_warnings(action="ignore"):
        with pytest.raises(ElixirError, match="No space left"):
            job.save(tmp_path, background=True, step=2).result()
    assert_same(job.state(), running)
    assert sorted(tmp_path.rglob("*")) == files
    assert job.load(tmp_path) == {"step": 1}
    assert_same(job.state(), saved)


def cut(path):
    os.truncate(path, path.stat().st_size - 5)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9000] ^= 1
    path.write_bytes(data)


def replace(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


@on_ranks(2)
def test_a_damaged_checkpoint_is_an_error_on_every_rank_and_changes_nothing(tmp_path):
    job = TracedWorkload().train([0])
    job.save(tmp_path / "good")
    running, generator = job.train([1]).state(), torch.get_rng_state()
    damages = [
        ("*/rank-00001*", cut, "cut off"),
        ("*/rank-00000*", lambda path: path.write_bytes(b""), "cut off"),
        ("*/rank-00001*", flip, "checksum"),
        ("*/rank-00001*", replace(b'"F32"', b'"I32"'), "lacks its part"),
        ("*/rank-00001*", Path.unlink, "missing"),
        (manifest.NAME, cut, "cut off"),
        (manifest.NAME, replace(b'"lr",0.01', b'"lr",0.02'), "checksum"),
        (manifest.NAME, replace(b'"format_version":1', b'"format_version":2'), "Upgrade"),
        (manifest.NAME, Path.unlink, "no checkpoint"),
    ]
    for number, (pattern, damage, message) in enumerate(damages):
        with on_rank_zero() as mine:
            if mine:
                damage(next(shutil.copytree(tmp_path / "good", tmp_path / str(number)).glob(pattern)))
        with pytest.raises(ElixirError, match=message):
            job.load(tmp_path / str(number))
    assert_same((job.state(), torch.get_rng_state()), (running, generator))


@on_ranks(2)
def test_another_jobs_checkpoint_is_refused_and_changes_nothing(tmp_path):
    TracedWorkload(width=16).save(tmp_path / "wider")
    TracedWorkload(kind="SGD").save(tmp_path / "sgd")
    stack = models.Stack(1)
    save_checkpoint(tmp_path / "stack", ElixirModule(stack, placed()(stack, models.features())))
    job = TracedWorkload()
    save_checkpoint(tmp_path / "weights", job.model)
    save_checkpoint(tmp_path / "no_extra", job.model, job.optimizer)
    job.save(tmp_path / "fussy", fussy=1)
    running = job.train([0]).state()
    for name, message in {
        "wider": "another model: .* has shape",
        "stack": "another model: it lacks",
        "sgd": "SGD, not of AdamW",
        "weights": "without an optimizer",
        "no_extra": "no extra 'scheduler'",
        "": "Did you mean",
    }.items():
        with pytest.raises(ElixirError, match=message):
            job.load(tmp_path / name)
    fussy = mock.Mock(**{"load_state_dict.side_effect": KeyError("x") if models.rank() else None})
    with pytest.raises(ElixirError, match="'fussy' refused"):
        load_checkpoint(
            tmp_path / "fussy", job.model, job.optimizer, extra={"scheduler": job.scheduler, "fussy": fussy}
        )
    assert_same(job.state(), running)


@contextmanager
def before_each_file_change(action):
    """`action` is given the call's name and how many of that name there have been."""
    calls = Counter()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in ("mkdir", "write", "fsync", "replace", "unlink", "rmdir"):
            if not isinstance(function.__self__, str | bytes):
                calls[function.__name__] += 1
                action(function.__name__, calls[function.__name__])

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@on_ranks(2)
def save_twice(folder):
    """Copies the folder throughout the second save: each copy is what a kill at that moment would leave."""

    def copy(name, count):
        if models.rank() == 0 and (name != "write" or count % 8 == 1):
            shutil.copytree(folder / "second", folder / f"killed-{name}-{count}")

    job = TracedWorkload().train([0])
    for name in ("first", "second"):
        job.save(folder / name, step=1)
    states = {1: job.state(), 2: job.train([1]).state()}
    with before_each_file_change(copy):
        job.save(folder / "second", step=2)
    if models.rank() == 0:
        torch.save(states, folder / "states.pt")


def save_and_die(folder, victim, point):
    job = TracedWorkload().train(range(2))
    with before_each_file_change(
        lambda *now: (now, models.rank()) == (point, victim) and os.kill(os.getpid(), signal.SIGKILL)
    ):
        with pytest.raises(ElixirError, match="lost the other ranks"):
            job.save(folder, step=2)


@on_ranks(1)
def load_what_is_left(folder):
    job, states, steps = TracedWorkload(seed=5), torch.load(folder / "states.pt"), []
    for path in sorted(folder.glob("killed-*")):
        steps.append(job.load(path)["step"])
        assert_same(job.state(), states[steps[-1]])
        job.save(path)
        assert len(list(path.iterdir())) == 2, "the next save deletes what a killed one left"
    assert steps.count(1) >= 10 and steps.count(2) >= 4, "the kills must fall on both sides of the commit"


def test_a_process_killed_during_a_save_leaves_a_whole_checkpoint(tmp_path):
    save_twice(folder=tmp_path)
    for number, (victim, point) in enumerate([(1, ("write", 9)), (0, ("replace", 1)), (0, ("unlink", 2))]):
        folder = shutil.copytree(tmp_path / "first", tmp_path / f"killed-really-{number}")
        assert run_ranks(2, save_and_die, folder, victim, point, may_die=[victim])[victim] == "it died"
    load_what_is_left(folder=tmp_path)
