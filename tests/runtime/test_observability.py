"""Ranges in torch's profiler, and the log."""

import logging
from unittest import mock

import torch

import models
from elixir_runtime import load_checkpoint, save_checkpoint
from elixir_runtime.optim.kernels import adam
from elixir_runtime.utils import observability
from parity import placed, wrap


def _step(model, optimizer, batch, **options):
    model(batch, **options).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_each_phase_is_a_named_range_in_a_profile_and_none_is_made_without_one(tmp_path):
    batch = models.features(rows=128)
    model, optimizer = wrap(models.Stack, placed(mode="recompute+offload"), batch)
    with mock.patch.object(observability, "record_function", side_effect=AssertionError):
        _step(model, optimizer, batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        _step(model, optimizer, batch)
        save_checkpoint(tmp_path / "state", model, optimizer)
        load_checkpoint(tmp_path / "state", model, optimizer)
        model.save_pretrained(tmp_path / "export")
    seen = {event.name.removeprefix("elixir::") for event in profile.events() if event.name.startswith("elixir::")}
    chunks = [chunk.members[0].name for chunk in model.plan.chunks]
    blocks = [block.name for block in model.plan.blocks if block.mode != "keep"]
    expected = {f"{phase} {name}" for phase in ("unshard", "reduce", "update") for name in chunks}
    expected |= {f"{phase} {name}" for phase in ("recompute", "offload", "reload") for name in blocks}
    assert seen == expected | {f"{call} Stack" for call in ("save_checkpoint", "load_checkpoint", "save_pretrained")}
    model.close()


def test_the_log_tells_of_wrapping_kernels_misses_and_checkpoints(tmp_path, caplog, capsys):
    adam.find_kernel.cache_clear()
    with caplog.at_level(logging.DEBUG, "elixir_runtime"):
        model, optimizer = wrap(lambda: models.Routed(8), placed())
        _step(model, optimizer, models.features(), path=[7, 0, 7])
        save_checkpoint(tmp_path, model, optimizer)
        load_checkpoint(tmp_path, model, optimizer)
        misses = model.memory_stats()["misses"]
        model.unwrap()
    records = [record for record in caplog.records if record.name == "elixir_runtime"]
    info = [record.getMessage() for record in records if record.levelno == logging.INFO]
    assert [line.split()[0] for line in info] == ["Wrapped", "Using", "Saved", "Loaded", "Unwrapped"]
    assert "Routed on rank 0 of 1" in info[0] and "Adam" in info[1] and str(tmp_path) in info[2]
    assert sum(record.getMessage().startswith("Fetching") for record in records) == misses > 0
    assert max(record.levelno for record in records) == logging.INFO and capsys.readouterr().out == ""
