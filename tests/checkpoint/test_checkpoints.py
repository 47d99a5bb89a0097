"""Checkpoints resume exactly, under any plan and world size."""

import json
import random
import sys
import threading
from collections import Counter, OrderedDict, deque
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import models
from elixir_planner import ElixirError, simple_search
from elixir_planner.utils import system
from elixir_runtime import ElixirModule, ElixirOptimizer, load_checkpoint, save_checkpoint
from elixir_runtime.checkpoint import dcp, shard_io
from parity import placed
from ranks import on_ranks
from resumable import PLACEMENTS, TracedWorkload, assert_same

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"


def small_tiles():
    return mock.patch.object(shard_io, "TILE_NUMEL", 50)


@on_ranks(2)
def save_after_three_steps(folder):
    with small_tiles():
        for kind in ("AdamW", "NAdam"):
            job = TracedWorkload("zero3", kind=kind).train(range(3))
            job.save(folder / kind, step=3)
            saved, final = job.state(), job.train(range(3, 6)).state()
            if models.rank() == 0:
                torch.save([saved, final], folder / f"{kind}.pt")


@on_ranks(1, 2, 3)
def resume_for_three_steps(folder):
    for kind, placements in (("AdamW", PLACEMENTS), ("NAdam", ["offloaded"])):
        saved, final = torch.load(folder / f"{kind}.pt")
        for number, placement in enumerate(placements):
            job = TracedWorkload(placement, seed=5, kind=kind, channels_last=number % 2 == 0).train([9])
            with mock.patch.object(shard_io, "TILE_NUMEL", 37 + 100 * number):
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
    job = TracedWorkload(placement, dropout=0.3, **options)
    job.model._runtime.loss_scale.scale = 64.0
    with small_tiles():
        job.train(range(2)).save(tmp_path)
    expected = job.train(range(2, 4)).state(), random.random(), np.random.rand()
    resumed = TracedWorkload(placement, seed=5, dropout=0.3, **options)
    resumed.load(tmp_path)
    assert_same((resumed.train(range(2, 4)).state(), random.random(), np.random.rand()), expected)
    assert resumed.model._runtime.loss_scale.value == job.model._runtime.loss_scale.value


@on_ranks(2)
def test_masters_survive_a_change_of_precision(tmp_path):
    job = TracedWorkload()
    weights = job.model.state_dict()
    weights["first.weight"].view(torch.int32).bitwise_and_(-0x20000).bitwise_or_(0x8000)  # Halfway between two bf16s.
    job.model.load_state_dict(weights)
    with small_tiles():
        job.save(tmp_path / "fp32")
        half = TracedWorkload("zero3", seed=5, precision="bf16").train([0])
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
    job = TracedWorkload()
    job.save(tmp_path, **plain, tensors=tensors, rank=models.rank(), **{f"only{models.rank()}": models.rank()})
    loaded = job.load(tmp_path)
    assert_same(loaded.pop("tensors"), tensors)
    assert repr({key: loaded.pop(key) for key in plain}) == repr(plain)
    assert loaded == {"rank": 0, "only0": 0, "only1": 1}
    with pytest.raises(ElixirError, match="on rank 1, extra/odd/0 is a range.*no pickles"):
        job.save(tmp_path, **({"odd": [range(3)]} if models.rank() else {}))


@on_ranks(1, 2)
def test_a_background_save_holds_the_state_at_its_call(tmp_path):
    job, release, write = TracedWorkload().train(range(2)), threading.Event(), dcp.write_file
    expected, counter = job.state(), torch.zeros(1)
    with mock.patch.object(dcp, "write_file", lambda *args: release.wait(60) and write(*args)):
        handle = job.save(tmp_path, background=True, counter=counter)
        job.train(range(2, 4))
        counter += 1
        assert not handle.done()
        release.set()
        assert job.load(tmp_path) == {"counter": 0}
    assert handle.result() is None
    assert_same(job.state(), expected)
    with mock.patch.object(system, "host_memory", lambda: (10 if models.rank() == 0 else 2**40, 2**40)):
        with pytest.warns(UserWarning, match="waits for this save"):
            job.save(tmp_path, background=True).result()


@on_ranks(1)
def test_files_are_json_and_safetensors_and_loading_unpickles_nothing(tmp_path):
    from torch.distributed.checkpoint import load

    job = TracedWorkload().train([0])
    job.save(tmp_path)
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        assert json.loads(path.read_text()) if path.suffix == ".json" else load_file(path)
    events = []
    sys.addaudithook(lambda event, args: events.append(args) if event == "pickle.find_class" else None)
    job.load(tmp_path)
    assert not events
    plain = {f"model/{name}": torch.empty(p.shape) for name, p in job.model.named_parameters()}
    load(plain, storage_reader=dcp.CheckpointReader(tmp_path))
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
    job = TracedWorkload()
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


class _Gains(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.gains = nn.ParameterList(torch.randn(8) for _ in range(count))

    def forward(self, x):
        return (torch.stack(list(self.gains)) * x).square().mean()


def _python_calls(work):
    events = Counter()
    sys.setprofile(lambda frame, event, arg: events.update([event]))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events["call"]


@on_ranks(2)
def test_a_small_parameter_costs_few_calls_to_save_and_load(tmp_path):
    """benchmarks/many_parameters.py gives the times."""
    calls = {}
    for count in (10, 100, 300):  # The first only warms up.
        model = ElixirModule(inner := _Gains(count), simple_search(inner, 2))
        optimizer = ElixirOptimizer(model, torch.optim.AdamW(model.parameters()))
        model(torch.ones(8)).backward()
        optimizer.step()
        works = [partial(work, tmp_path / str(count), model, optimizer) for work in (save_checkpoint, load_checkpoint)]
        calls[count] = [_python_calls(work) for work in works]
        model.close()
    to_save, to_load = ((many - few) / 200 for few, many in zip(calls[100], calls[300], strict=True))
    assert to_save < 110 and to_load < 145, (to_save, to_load)
