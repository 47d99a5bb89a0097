"""A program written against a release keeps working: no name, argument or flag of it is lost or changed."""

import json
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import interface

_TESTS = Path(__file__).parents[1]
RELEASED = json.loads((_TESTS / "fixtures" / "interface.json").read_text())
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def breaks(released, current):
    """The ways in which a call that suited the `released` arguments could fail, or mean something else."""
    now = {name: (position, kind, default) for position, (name, kind, default) in enumerate(current)}
    found = []
    for position, (name, kind, default) in enumerate(released):
        if name not in now:
            found.append(f"{name} is gone")
        elif kind in _POSITIONAL and now[name][:2] != (position, kind):
            found.append(f"{name} has moved")
        elif default not in ("required", now[name][2]):
            found.append(f"{name} has another default")
    added = [entry for entry in current if entry[0] not in {name for name, _, _ in released}]
    return found + [
        f"{name} is required" for name, kind, default in added if default == "required" and "VAR" not in kind
    ]


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda model, steps=1, *, seed=0, more=2: 0, []),
        (lambda model, *, seed=0: 0, ["steps is gone"]),
        (lambda model, *, steps=1, seed=0: 0, ["steps has moved"]),
        (lambda model, steps=1, *, seed=1: 0, ["seed has another default"]),
        (lambda model, steps=1, *, seed=0, more: 0, ["more is required"]),
    ],
)
def test_each_kind_of_break_is_noticed(changed, found):
    released = interface.arguments_of(lambda model, steps=1, *, seed=0: 0)
    assert breaks(released, interface.arguments_of(changed)) == found


def test_released_names_take_their_released_arguments():
    problems = {}
    for path, arguments in RELEASED["names"].items():
        value = pkgutil.resolve_name(path)
        if arguments is not None and (found := breaks(arguments, interface.arguments_of(value))):
            problems[path] = found
    assert not problems


def test_released_commands_have_their_flags():
    current = interface.commands()
    for command, flags in RELEASED["commands"].items():
        assert "--help" in flags and set(flags) <= set(current[command]), command
    scripts = tomllib.loads((_TESTS.parent / "pyproject.toml").read_text())["project"]["scripts"]
    assert all(callable(pkgutil.resolve_name(scripts[name])) for name in ("elixir-plan", "elixir-run"))
    assert "--check" in subprocess.check_output([sys.executable, "-m", "elixir_runtime.cli", "--help"], text=True)


def test_results_have_their_released_attributes_and_keys():
    values, keys = interface.results()
    for name, attributes in RELEASED["attributes"].items():
        assert [each for each in attributes if not hasattr(values[name], each)] == [], name
    assert set(RELEASED["keys"]["memory_stats"]) <= set(keys)
