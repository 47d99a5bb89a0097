"""The libraries whose code a trace depends on. Another release of one may run other operators, and save more."""

import sys

from torch import nn

from elixir_planner.plan import Plan
from elixir_planner.plan.schema import Library


def libraries_of(model: nn.Module) -> tuple[Library, ...]:
    """Each package that defines one of the model's classes and has a version, which is cut to major.minor."""
    kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
    names = sorted({kind.__module__.partition(".")[0] for kind in kinds})
    versions = ((name, getattr(sys.modules.get(name), "__version__", None)) for name in names)
    return tuple(Library(name, ".".join(text.split(".")[:2])) for name, text in versions if isinstance(text, str))


def other_releases(model: nn.Module, plan: Plan) -> str:
    """In words, and empty if the model runs on the releases that it was traced with."""
    here = {library.name: library.version for library in libraries_of(model)}
    differing = [each for each in plan.traced_with if here.get(each.name, each.version) != each.version]
    traced = " and ".join(f"{each.name} {each.version[:40]!r}" for each in differing)
    running = " and ".join(f"{each.name} {here[each.name]!r}" for each in differing)
    return traced and f"the plan was traced with {traced}, but this is {running}"
