"""Lists the names, arguments and flags that users write against.

After a release, `python tests/support/interface.py > tests/fixtures/interface.json` adds what is new to what is held.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re

import torch

import elixir_planner
import elixir_runtime

_DOCUMENTED = [
    "elixir_runtime:ElixirTrainer",
    "elixir_runtime:ElixirStrategy",
    "elixir_runtime.storage.backend:CheckpointReader",
    "elixir_planner.demo:gpt",
    "elixir_planner.cli:main",
    "elixir_runtime.cli:main",
]
_PLAN_COMMANDS = ("search", "explain", "max-batch", "sweep", "calibrate", "profiles")


def arguments_of(function):
    """Each as its name, its kind and its default."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)] for p in parameters]


def _own_members(kind):
    """Those that this project defines, and not the libraries that it inherits from."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("elixir_")]
    return sorted({name for base in bases for name in vars(base) if not name.startswith("_")})


def names():
    """Each name with its arguments, or with None if it cannot be called."""
    found = {}
    packages = (elixir_planner, elixir_runtime)
    for path in [*(f"{package.__name__}:{name}" for package in packages for name in package.__all__), *_DOCUMENTED]:
        value = pkgutil.resolve_name(path)
        is_plain_error = isinstance(value, type) and issubclass(value, Exception) and "__init__" not in vars(value)
        found[path] = None if is_plain_error else arguments_of(value)
        if not isinstance(value, type) or path.endswith("CheckpointReader"):  # Only torch calls a reader's methods.
            continue
        for name in _own_members(value):
            member = getattr(value, name)
            found[f"{path}.{name}"] = arguments_of(member) if inspect.isroutine(member) else None
    return found


def flags(main, *command):
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.suppress(SystemExit):
        pkgutil.resolve_name(main)([*command, "--help"])
    listed = re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
    return sorted({flag for entry in listed for flag in re.findall(r"(?<!\S)--?[a-z][a-z-]*", entry)})


def commands():
    found = {f"elixir-plan {name}": flags("elixir_planner.cli:main", name) for name in _PLAN_COMMANDS}
    return found | {"elixir-run": flags("elixir_runtime.cli:main")}


def _attributes(value):
    if dataclasses.is_dataclass(value):
        own = [field.name for field in dataclasses.fields(value)]
    else:
        own = [name for name in vars(value) if not name.startswith("_")]
    return sorted({*own, *_own_members(type(value))})


def results():
    """The attributes or keys of what the functions return."""
    inner, batch = torch.nn.Linear(4, 4), torch.ones(2, 4)
    plan = elixir_planner.search(inner, batch, solver="greedy")
    report = elixir_runtime.check(inner, batch, plan, steps=1)
    inner = torch.nn.Linear(4, 4)
    model = elixir_runtime.ElixirModule(inner, plan)
    optimizer = elixir_runtime.ElixirOptimizer(model, torch.optim.AdamW(model.parameters()))
    values = {
        "plan": plan,
        "plan.predicted": plan.predicted,
        "plan.grid": plan.grid,
        "plan.hardware": plan.hardware,
        "plan.chunks[0]": plan.chunks[0],
        "plan.chunks[0].placement": plan.chunks[0].placement,
        "check()": report,
        "model": model,
        "optimizer": optimizer,
        "InfeasibleError": elixir_planner.InfeasibleError("", 0),
    }
    return values, sorted(model.memory_stats())


if __name__ == "__main__":
    values, keys = results()
    attributes = {name: _attributes(value) for name, value in values.items()}
    sections = {"names": names(), "commands": commands(), "attributes": attributes, "keys": {"memory_stats": keys}}
    lines = {
        title: ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        for title, section in sections.items()
    }
    print("{\n" + ",\n".join(f' "{title}": {{\n{text}\n }}' for title, text in lines.items()) + "\n}")
