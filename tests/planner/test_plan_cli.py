"""The `elixir-plan` command."""

import re
import shutil
from pathlib import Path

import pytest

from elixir_planner import Hardware, InfeasibleError, Plan, search
from elixir_planner.cli import commands
from elixir_planner.cli.model_loader import load_model
from elixir_planner.plan import hardware
from elixir_planner.solver import config
from elixir_planner.solver.this_machine import cached_profile_path, this_machine
from elixir_planner.utils.units import format_seconds
from parity import thorough

FIXTURES = Path(__file__).parents[1] / "fixtures"
SOURCE = """
import torch
from models import Stack

def stack(batch=8):
    return Stack(depth=2, width=256), torch.zeros(batch, 64, 256)

def fixed(batch=8):
    return stack()
"""
JOB = "net.py:stack --hardware profile.json --solver greedy"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of its own. Returns its output, or its message if it `fails`."""
    (tmp_path / "net.py").write_text(SOURCE)
    for name in ("plan", "profile"):
        shutil.copy(FIXTURES / f"{name}-v1.json", tmp_path / f"{name}.json")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(line, fails=False):
        status = commands.main(line.split())
        out, err = capsys.readouterr()
        assert status == int(fails), err
        return err if fails else out

    return run


def searched(batch, nproc=1, **keywords):
    model, inp = load_model("net.py:stack", batch, meta=True)
    return search(model, inp, nproc, hardware="profile.json", **{"solver": "greedy"} | keywords)


def least_bytes(batch, **keywords):
    with pytest.raises(InfeasibleError) as caught:
        searched(batch, device_memory=1, **keywords)
    return caught.value.min_device_bytes


def test_search_saves_the_plan_that_the_function_gives(run):
    out = run(f"search {JOB} --nproc 2 --batch 3 --zero 2 --precision BF16 -o out/plan.json")
    plan = Plan.load("out/plan.json")
    assert plan == searched(3, 2, zero=2, precision="bf16")
    assert out == f"{plan}\n"


def test_explain(run):
    out = run("explain plan.json --html report.html")
    assert all(word in out for word in ("predicted peak", "Bottleneck", "lower bound", "full offload"))
    assert Path("report.html").read_text(encoding="utf-8").count("<svg") == 3
    assert "100 TFLOP/s" in run("explain profile.json")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"search {JOB} --device-memory 1MiB -o new.json", "no plan fits"),
        (f"search {JOB} --precision fp7", "unknown precision"),
        ("search absent.py:stack", "absent.py"),
        ("explain absent.json", "cannot read absent.json"),
        ("explain net.py", "not JSON"),
        ("explain profile.json --html new.json", "needs a plan"),
        ("profiles h1000", "unknown hardware"),
        (f"max-batch {JOB} --device-memory 1MiB -o new.json", "even for a batch of 1, no plan fits"),
        ("max-batch net.py:fixed --hardware profile.json", "same shapes for every batch"),
        (f"sweep {JOB} --device-memory 1GiB 1,5GiB", "ambiguous"),
        (f"sweep {JOB} --nproc 1,0", "--nproc must be"),
    ],
)
def test_a_refusal_is_one_message(run, line, cause):
    message = run(line, fails=True)
    assert message.startswith("elixir-plan: ") and cause in message and "Traceback" not in message
    assert not Path("new.json").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("explain plan.json --html ./plan.json", "is an input"),
        ("explain plan.json --html link.json", "is an input"),
        (f"search {JOB} -o profile.json", "is an input"),
        (f"max-batch {JOB} -o net.py", "is an input"),
        ("search hf:. -o config.json", "is an input"),
        ("search net:stack -o net.py", "Python source"),
        (f"search {JOB} -o .", "it is a folder"),
        (f"search {JOB} -o plans/", "it is a folder"),
        (f"search {JOB} -o plan.json/new.json", "is not a folder"),
        ("calibrate -o .", "it is a folder"),
    ],
)
def test_a_bad_output_is_refused_before_any_work(run, monkeypatch, line, cause):
    monkeypatch.setattr(commands, "load_model", lambda *_, **__: pytest.fail("loaded the model"))
    monkeypatch.setattr(commands, "run_calibration", lambda _: pytest.fail("calibrated"))
    Path("link.json").symlink_to("plan.json")
    Path("config.json").write_text("{}")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert cause in run(line, fails=True)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_calibrate_writes_where_search_looks(run, monkeypatch):
    sample = Hardware.load("profile.json")
    monkeypatch.setattr(commands, "run_calibration", sample.save)
    monkeypatch.delenv("ELIXIR_CALIBRATE")
    assert "Profile sample" in run("calibrate -o mine")
    assert Hardware.load("./mine") == sample and not cached_profile_path().exists()
    run("calibrate")
    assert this_machine() == sample
    assert str(cached_profile_path()) in run("profiles")


def test_profiles_are_listed_with_their_source(run):
    out = run("profiles")
    for name in hardware.bundled_names():
        assert re.search(rf"^{name} .* {Hardware.load(name).source}", out, re.MULTILINE)


@pytest.mark.parametrize("start", ["", thorough("--batch 500")])
def test_max_batch_is_exact(run, start):
    """Without token tiles, which start at a batch of 33 here, the least budget only grows with the batch."""
    budget, options = least_bytes(45, tile=False), f"--no-tile {start} -o largest.json"
    assert least_bytes(46, tile=False) > budget
    assert "Largest batch: 45 per device" in run(f"max-batch {JOB} --device-memory {budget} {options}")
    assert Plan.load("largest.json").input_shapes == ((45, 64, 256),)


def test_max_batch_is_exact_where_token_tiles_are_allowed(run):
    budget = least_bytes(77)
    assert least_bytes(78) > budget
    assert "Largest batch: 77 per device" in run(f"max-batch {JOB} --device-memory {budget} --batch 64")


def test_max_batch_says_when_it_stopped_early(run):
    assert "Largest batch: at least 3 per device" in run(f"max-batch {JOB} --up-to 3 --solver ilp")


def test_sweep_traces_once_and_agrees_with_search(run, monkeypatch):
    tight = least_bytes(8) + 2**20
    expected = [
        "does not fit"
        if size == "1MiB"
        else format_seconds(searched(8, n, device_memory=size, accumulation=2, recompute=False).predicted.step_seconds)
        for n in (1, 8)
        for size in ("1MiB", tight + 2**23, "1GiB")
    ]
    traces, trace_step = [], config.trace_step
    monkeypatch.setattr(config, "trace_step", lambda *a, **k: traces.append(1) or trace_step(*a, **k))
    out = run(f"sweep {JOB} --accumulation 2 --no-recompute --nproc 1,8 --device-memory 1MiB,{tight + 2**23} 1GiB")
    title, _, *rows = out.splitlines()
    assert "Simulated" in title and len(traces) == 1
    assert [text for text, row in zip(expected, rows, strict=True) if text not in row] == []


def test_calibrating_under_torchrun_leaves_the_report_to_rank_zero(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(commands, "run_calibration", lambda path: None)
    assert commands.main(["calibrate", "-o", str(tmp_path / "profile.json")]) == 0
    assert capsys.readouterr().out == ""


def test_lora_trains_adapters_alone(run):
    run(f"search {JOB} --lora 2 -o lora.json")
    members = [(member, chunk.trainable) for chunk in Plan.load("lora.json").chunks for member in chunk.members]
    assert all(trainable == ("lora_" in member.name) for member, trainable in members)
    assert [min(member.shape) for member, trainable in members if trainable] == [2] * 10  # Two for each linear layer.
    Path("norm.py").write_text("import torch\n\ndef norm():\n    return torch.nn.LayerNorm(4), torch.ones(2, 4)\n")
    assert "--lora found no layers to adapt" in run("search norm.py:norm --lora 2", fails=True)


def test_the_flags_for_a_small_machine_reach_the_plan(run):
    pytest.importorskip("bitsandbytes")
    flags = "--precision bf16 --gradient-dtype fp32 --disk-memory 1GiB --optimizer adamw-8bit"
    run(f"search {JOB} --lora 16 --quantize nf4 {flags} -o small.json")
    plan = Plan.load("small.json")
    assert (plan.disk_budget_bytes, plan.optimizer.name) == (2**30, "AdamW8bit")
    assert {chunk.storage.grad_dtype for chunk in plan.chunks if chunk.trainable} == {"float32"}
    assert any(chunk.dtype == "uint8" for chunk in plan.chunks)
    assert "needs --lora" in run(f"search {JOB} --quantize nf4", fails=True)
    assert "nf4" in run(f"search {JOB} --lora 16 --quantize nf5", fails=True)
