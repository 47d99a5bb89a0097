"""Checkpoints resume exactly, under any plan and world size, and survive what goes wrong around them."""

import errno
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import warnings
from collections import Counter, OrderedDict, deque
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import models
from elixir_planner import ElixirError, machine
from elixir_planner.placement import Placement
from elixir_runtime import ElixirModule, ElixirOptimizer, load_checkpoint, save_checkpoint, seed_all
from elixir_runtime.storage import backend, manifest, parts
from parity import OFFLOADED, placed, world
from ranks import on_ranks, run_ranks

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint-v1"
PLACEMENTS = {
    "replicated": Placement(0),
    "zero1": Placement(1),
    "zero3": Placement(3),
    "offloaded": OFFLOADED,
    "streamed": Placement(3, "host", "host", "host"),
}


class Mixed(nn.Module):
    """Has each kind of tensor that a checkpoint treats differently."""

    def __init__(self, width=12, dropout=0.0, channels_last=True):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last if channels_last else torch.preserve_format)
        self.first, self.frozen = nn.Linear(20, width), nn.Linear(width, width).requires_grad_(False)
        self.block = models.Residual(width, dropout)
        self.tied = nn.Linear(width, 20, bias=False)
        self.again = nn.Linear(width, 20, bias=False)
        self.again.weight = self.tied.weight
        self.gain, self.unused = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(7))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        x = self.block(self.frozen(self.first(self.conv(x).flatten(1))))
        return (self.gain * self.tied(x) + self.again(x.tanh())).float().square().mean()


def batch(step):
    """Whatever the world size, the ranks share the same six rows."""
    return torch.randn(6, 3, 3, 3, generator=torch.Generator().manual_seed(step)).chunk(world())[models.rank()]


class Job:
    def __init__(self, placement="offloaded", seed=0, kind="AdamW", precision=None, dtype=torch.float32, **options):
        seed_all(seed)
        inner = Mixed(**options).to(dtype)
        groups = [{"params": [p for p in inner.parameters() if (p.dim() > 1) == wide]} for wide in (True, False)]
        groups[1]["weight_decay"] = 0.0
        settings = {"momentum": 0.9} if kind == "SGD" else {"eps": 1e-3}
        plain = getattr(torch.optim, kind)(groups, lr=1e-2, weight_decay=0.1, **settings)
        self.dtype, chosen = dtype, PLACEMENTS[placement]
        frozen = Placement(chosen.zero, chosen.weights)
        make_plan = placed(lambda chunk: chosen if chunk.trainable else frozen)
        self.model = ElixirModule(inner, make_plan(inner, batch(0).to(dtype), optimizer=plain, precision=precision))
        self.optimizer = ElixirOptimizer(self.model, plain, max_norm=1.0)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4], gamma=0.5)
        seed_all(seed + models.rank())

    def train(self, steps):
        for step in steps:
            self.model.backward(self.model(batch(step).to(self.dtype)))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def save(self, path, background=False, **extra):
        extra = {"scheduler": self.scheduler, **extra}
        return save_checkpoint(path, self.model, self.optimizer, extra=extra, background=background)

    def load(self, path):
        return load_checkpoint(path, self.model, self.optimizer, extra={"scheduler": self.scheduler})

    def state(self):
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return dict(self.model.state_dict()), self.optimizer.state_dict()["state"], rates, self.scheduler.last_epoch


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def small_tiles():
    return mock.patch.object(parts, "TILE_NUMEL", 50)


@contextmanager
def on_rank_zero():
    dist.barrier()
    yield models.rank() == 0
    dist.barrier()


@on_ranks(2)
def save_after_three_steps(folder):
    with small_tiles():
        for kind in ("AdamW", "NAdam"):
            job = Job("zero3", kind=kind).train(range(3))
            job.save(folder / kind, step=3)
            saved, final = job.state(), job.train(range(3, 6)).state()
            if models.rank() == 0:
                torch.save([saved, final], folder / f"{kind}.pt")


@on_ranks(1, 2, 3)
def resume_for_three_steps(folder):
    for kind, placements in (("AdamW", PLACEMENTS), ("NAdam", ["offloaded"])):
        saved, final = torch.load(folder / f"{kind}.pt")
        for number, placement in enumerate(placements):
            job = Job(placement, seed=5, kind=kind, channels_last=number % 2 == 0).train([9])
            with mock.patch.object(parts, "TILE_NUMEL", 37 + 100 * number):
                assert job.load(folder / kind) == {"step": 3}
            assert_same(job.state(), saved)
            torch.testing.assert_close(job.train(range(3, 6)).state(), final)


def test_resuming_under_another_plan_and_world_size_gives_the_unbroken_run(tmp_path):
    save_after_three_steps(folder=tmp_path)
    resume_for_three_steps(folder=tmp_path)


@pytest.mark.parametrize(
    ("placement", "options"),
    [
        ("offloaded", {"precision": "bf16"}),
        ("replicated", {"precision": "fp16"}),
        ("zero1", {"kind": "SGD"}),
        ("streamed", {"kind": "Adagrad", "dtype": torch.float64}),
    ],
)
@on_ranks(2)
def test_resuming_under_the_same_plan_gives_the_same_bits_with_dropout(tmp_path, placement, options):
    job = Job(placement, dropout=0.3, **options)
    job.model._loss_scale.scale = 64.0
    with small_tiles():
        job.train(range(2)).save(tmp_path)
    expected = job.train(range(2, 4)).state(), random.random(), np.random.rand()
    resumed = Job(placement, seed=5, dropout=0.3, **options)
    resumed.load(tmp_path)
    assert_same((resumed.train(range(2, 4)).state(), random.random(), np.random.rand()), expected)
    assert resumed.model._loss_scale.value == job.model._loss_scale.value


@on_ranks(2)
def test_masters_survive_a_change_of_precision(tmp_path):
    job = Job()
    weights = job.model.state_dict()
    weights["first.weight"].view(torch.int32).bitwise_and_(-0x20000).bitwise_or_(0x8000)  # Halfway between two bf16s.
    job.model.load_state_dict(weights)
    with small_tiles():
        job.save(tmp_path / "fp32")
        half = Job("zero3", seed=5, precision="bf16").train([0])
        half.load(tmp_path / "fp32")
        half.save(tmp_path / "bf16")
        job.train([0]).load(tmp_path / "bf16")
    trained = [name for name, parameter in job.model.named_parameters() if parameter.requires_grad]
    assert_same([job.model.state_dict()[name] for name in trained], [weights[name] for name in trained])
    assert job.optimizer.state_dict()["state"] == {}


@on_ranks(2)
def test_extras_keep_their_types_and_may_belong_to_one_rank(tmp_path):
    plain = {
        "numbers": [1, 2**70, -0.5, float("inf"), 1j, None, True, np.float32(2), "é"],
        "containers": ({1: "a", (2, 3): b"\0"}, {4}, Counter("aab"), OrderedDict(a=1), deque([1], 3), torch.Size([2])),
        "torch": [torch.bfloat16, torch.device("cpu"), Path("a/b"), {"tensor": "not one"}],
    }
    tensors = {"a": torch.arange(6).view(2, 3).T, "b": torch.zeros(0, 3), 1: torch.tensor(True), "1": np.arange(3.0)}
    job = Job()
    job.save(tmp_path, **plain, tensors=tensors, rank=models.rank(), **{f"only{models.rank()}": models.rank()})
    loaded = job.load(tmp_path)
    assert_same(loaded.pop("tensors"), tensors)
    assert repr({key: loaded.pop(key) for key in plain}) == repr(plain)
    assert loaded == {"rank": 0, "only0": 0, "only1": 1}
    with pytest.raises(ElixirError, match="on rank 1, extra/odd/0 is a range.*no pickles"):
        job.save(tmp_path, **({"odd": [range(3)]} if models.rank() else {}))


@on_ranks(1, 2)
def test_a_background_save_holds_the_state_at_its_call(tmp_path):
    job, release, write = Job().train(range(2)), threading.Event(), backend.write_file
    expected, counter = job.state(), torch.zeros(1)
    with mock.patch.object(backend, "write_file", lambda *args: release.wait(60) and write(*args)):
        handle = job.save(tmp_path, background=True, counter=counter)
        job.train(range(2, 4))
        counter += 1
        assert not handle.done()
        release.set()
        assert job.load(tmp_path) == {"counter": 0}
    assert handle.result() is None
    assert_same(job.state(), expected)
    with mock.patch.object(machine, "host_memory", lambda: (10 if models.rank() == 0 else 2**40, 2**40)):
        with pytest.warns(UserWarning, match="waits for this save"):
            job.save(tmp_path, background=True).result()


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
    job = Job(width=48).train([0])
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
    job = Job().train([0])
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
    Job(width=16).save(tmp_path / "wider")
    Job(kind="SGD").save(tmp_path / "sgd")
    stack = models.Stack(1)
    save_checkpoint(tmp_path / "stack", ElixirModule(stack, placed()(stack, models.features())))
    job = Job()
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

    job = Job().train([0])
    for name in ("first", "second"):
        job.save(folder / name, step=1)
    states = {1: job.state(), 2: job.train([1]).state()}
    with before_each_file_change(copy):
        job.save(folder / "second", step=2)
    if models.rank() == 0:
        torch.save(states, folder / "states.pt")


def save_and_die(folder, victim, point):
    job = Job().train(range(2))
    with before_each_file_change(
        lambda *now: (now, models.rank()) == (point, victim) and os.kill(os.getpid(), signal.SIGKILL)
    ):
        with pytest.raises(ElixirError, match="lost the other ranks"):
            job.save(folder, step=2)


@on_ranks(1)
def load_what_is_left(folder):
    job, states, steps = Job(seed=5), torch.load(folder / "states.pt"), []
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


@on_ranks(1)
def test_files_are_json_and_safetensors_and_loading_unpickles_nothing(tmp_path):
    import torch.distributed.checkpoint as dcp

    job = Job().train([0])
    job.save(tmp_path)
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        assert json.loads(path.read_text()) if path.suffix == ".json" else load_file(path)
    events = []
    sys.addaudithook(lambda event, args: events.append(args) if event == "pickle.find_class" else None)
    job.load(tmp_path)
    assert not events
    plain = {f"model/{name}": torch.empty(p.shape) for name, p in job.model.named_parameters()}
    dcp.load(plain, storage_reader=backend.CheckpointReader(tmp_path))
    assert_same(plain, {key: job.model.state_dict()[key.removeprefix("model/")] for key in plain})


def fixture_job():
    inner = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    model = ElixirModule(inner, placed()(inner, torch.ones(4, 3)))
    return model, ElixirOptimizer(model, torch.optim.AdamW(model.parameters()))


@on_ranks(1, 3)
def test_a_checkpoint_of_format_version_1_still_loads():
    """Two ranks saved it after one step at lr=0.5 without decay, from weights 0 to 5 and gradients of 2."""
    model, optimizer = fixture_job()
    assert load_checkpoint(FIXTURE, model, optimizer) == {"step": 1, "best": (0.25, "epoch-0")}
    torch.testing.assert_close(model.state_dict()["0.weight"], torch.arange(6.0).view(2, 3) - 0.5)
    assert model.state_dict()["1.num_batches_tracked"] == 1
    state = optimizer.state_dict()["state"][0]
    expected = {"step": torch.tensor(1.0), "exp_avg": torch.full((2, 3), 0.2), "exp_avg_sq": torch.full((2, 3), 0.004)}
    torch.testing.assert_close(state, expected)
    assert optimizer.param_groups[0]["lr"] == 0.5


@on_ranks(1)
def test_wrong_arguments_are_refused(tmp_path):
    job = Job()
    (tmp_path / "file").touch()
    for arguments, options, message in [
        ((tmp_path, job.model.module), {}, "must be the ElixirModule"),
        ((tmp_path, job.model, job.optimizer.optimizer), {}, "ElixirOptimizer"),
        ((tmp_path, job.model), {"extra": [1]}, "map names"),
        ((tmp_path, job.model), {"extra": {"weight": job.model.first.weight}}, "sharded tensor"),
        (("", job.model), {}, "must name a folder"),
        ((tmp_path / "file", job.model), {}, "Check the path"),
    ]:
        with pytest.raises(ElixirError, match=message):
            save_checkpoint(*arguments, **options)
