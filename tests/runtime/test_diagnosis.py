"""An out-of-memory error says which of the plan's assumptions broke."""

import subprocess
import sys
import types

import pytest
import torch

import models
from elixir_planner import Plan, search
from elixir_runtime import ElixirModule

_SCRIPT = """
import torch
from elixir_planner import search
from elixir_runtime import ElixirModule

def run_out(_):
    raise torch.OutOfMemoryError("out of memory")

plain = torch.nn.Linear(4, 4)
model = ElixirModule(plain, search(plain, torch.ones(2, 4)))
output = model(torch.ones(64, 4))
output.register_hook(run_out)
output.sum().backward()
"""


def run_out(*_):
    raise torch.OutOfMemoryError("out of memory")


def test_forward_passes_without_a_backward_are_blamed():
    plain = models.Stack()
    model = ElixirModule(plain, search(plain, models.features()))
    model(models.features())
    plain.blocks[1].register_forward_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        model(models.features())
    model.close()
    (note,) = caught.value.__notes__
    assert "several forward passes ran without a backward" in note
    assert "larger than the plan's" not in note


def test_another_release_of_the_models_library_is_warned_of_and_blamed(tmp_path, monkeypatch, recwarn):
    library = types.ModuleType("layers")
    monkeypatch.setitem(sys.modules, "layers", library)
    base = type("Base", (models.Stack,), {"__module__": "layers.stack"})
    kind = type("Own", (base,), {})
    library.__version__ = "5.27.1"
    search(kind(), models.features()).save(tmp_path / "plan.json")
    plan = Plan.load(tmp_path / "plan.json")
    assert [each.name for each in plan.traced_with] == ["layers", "torch"]

    library.__version__ = "5.27.2.dev0"
    ElixirModule(kind(), plan).close()
    assert not [warning for warning in recwarn if "traced with" in str(warning.message)]

    library.__version__ = "5.17.0"
    difference = "traced with layers '5.27', but this is layers '5.17'"
    with pytest.warns(UserWarning, match=difference):
        model = ElixirModule(plain := kind(), plan)
    plain.blocks[1].register_forward_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        model(models.features())
    model.close()
    assert difference in caught.value.__notes__[0]


def test_a_plain_backward_that_ends_the_program_blames_the_larger_batch():
    ended = subprocess.run([sys.executable, "-W", "ignore", "-c", _SCRIPT], capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    assert ended.stderr.count("What differs from it:") == 1
    assert "an input of shapes [(64, 4)] is larger than the plan's [(2, 4)]" in ended.stderr
