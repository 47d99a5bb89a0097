"""Finds the globals and class attributes that a function or a class may read or write, from its bytecode."""

import dis
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_FRAMEWORKS = {"torch", "numpy", "elixir_planner", "elixir_runtime", *sys.stdlib_module_names}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(frozen=True, eq=False)
class Variables:
    """Some names in a class, or in the dictionary of a Python module. They need not be bound yet."""

    owner: type | dict[str, Any]
    names: tuple[str, ...]


def _package_of(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]


def is_followed(module_name: str | None, home: str | None) -> bool:
    """Whether code in the module `home` leads on to the code of this one."""
    is_beside = _package_of(module_name) == _package_of(home)
    return not is_framework(module_name) and (is_beside or not _is_installed(module_name))


def is_framework(module_name: str | None) -> bool:
    return _package_of(module_name) in _FRAMEWORKS


def _is_installed(module_name: str | None) -> bool:
    """A package that has a version counts too, since a library may be installed from a checkout of its source."""
    package = getattr(sys.modules.get(_package_of(module_name)), "__dict__", {})
    path = str(package.get("__file__") or package.get("__path__"))
    if "__version__" in package and "__path__" in package:
        return True
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


class Names(NamedTuple):
    """What a piece of code mentions, the functions inside it included."""

    global_names: set[str]
    attributes: set[str]
    strings: set[str]  # Any of them may be given to `getattr`.
    assigned_attributes: set[str]
    assigned_globals: set[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    instructions = list(dis.get_instructions(code))

    def operands(*suffixes: str) -> set[str]:
        return {each.argval for each in instructions if each.opname.endswith(suffixes)}

    names = Names(
        global_names=operands("_GLOBAL", "LOAD_NAME"),
        attributes=operands("_ATTR", "_METHOD"),
        strings={each for each in code.co_consts if type(each) is str and each.isidentifier()},
        assigned_attributes=operands("STORE_ATTR", "DELETE_ATTR"),
        assigned_globals=operands("STORE_GLOBAL", "STORE_NAME"),
    )
    # A script's top level only defines its functions.
    if code.co_name != "<module>":
        for inner in filter(inspect.iscode, code.co_consts):
            for found, more in zip(names, names_in(inner), strict=True):
                found.update(more)
    return names


def functions_in(member: Any) -> Iterator[FunctionType]:
    """The functions behind a method, a property or a decorator."""
    kind = type(member)
    if kind is property:
        for accessor in (member.fget, member.fset):
            yield from functions_in(accessor)
    elif kind in (staticmethod, classmethod):
        yield from functions_in(member.__func__)
    elif kind is FunctionType:
        yield member
        yield from functions_in(vars(member).get("__wrapped__"))


def _is_definition(name: str, value: Any) -> bool:
    """Whether a `def`, a `class` or an `import` is likely to have bound the name."""
    kind = type(value)
    return issubclass(kind, type | ModuleType) or (kind is FunctionType and value.__name__ == name)


def is_class_variable(name: str, member: Any) -> bool:
    """As opposed to a method, a property or Python's own bookkeeping."""
    return not (hasattr(type(member), "__get__") or name.startswith(("__", "_abc_")))


def _has_state(function: FunctionType) -> bool:
    has_closure = any(name != "__class__" for name in function.__code__.co_freevars)
    return has_closure or bool(function.__defaults__ or function.__kwdefaults__ or vars(function))


class Scanner:
    """Collects the variables of some code, and of the code that it names.

    The user's own code is followed wherever it leads. Of an installed library, only a module's `forward` is, with
    the library's functions and methods that it names: the rest would lead to all of the library's registries.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._found: dict[int, tuple[Any, set[str]]] = {}
        self._functions: list[FunctionType] = []

    def holders(self) -> list[Variables | FunctionType]:
        return [*(Variables(owner, tuple(sorted(names))) for owner, names in self._found.values()), *self._functions]

    def _add(self, owner: Any, name: str) -> None:
        self._found.setdefault(id(owner), (owner, set()))[1].add(name)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def scan_class(self, kind: type) -> None:
        if not self._is_new(kind):
            return
        bases = [base for base in kind.__mro__ if not is_framework(base.__module__)]
        own = (name for base in bases if not _is_installed(base.__module__) for name in vars(base))
        pending, done = {"forward", *own}, {"__init__"}
        while pending := pending - done:
            done.add(name := pending.pop())
            for base in (base for base in bases if name in vars(base)):
                member = vars(base)[name]
                if is_class_variable(name, member):
                    self._add(base, name)
                for function in functions_in(member):
                    self.scan_function(function)
                    names = names_in(function.__code__)
                    pending |= names.attributes
                    for attribute in names.assigned_attributes - {"__class__", "__dict__"}:
                        self._add(base, attribute)

    def scan_function(self, function: FunctionType) -> None:
        namespace = function.__globals__
        home = namespace.get("__name__")
        if is_framework(home) or not self._is_new(function):
            return
        names = names_in(function.__code__)
        for name in names.global_names:
            if name in namespace or name not in function.__builtins__:  # type: ignore[attr-defined]
                self._scan_global(namespace, name, home, names.attributes)
        if not _is_installed(home) and _has_state(function):
            self._functions.append(function)

    def _scan_global(self, namespace: dict[str, Any], name: str, home: str | None, attributes: set[str]) -> None:
        value: Any = namespace.get(name)
        if not _is_definition(name, value):
            self._add(namespace, name)
        elif issubclass(type(value), ModuleType):
            if is_followed(value.__name__, home):
                for attribute in attributes & vars(value).keys():
                    self._scan_global(vars(value), attribute, home, attributes - {attribute})
        elif is_followed(value.__module__, home):
            if isinstance(value, type):
                self.scan_class(value)
            for function in functions_in(value):
                self.scan_function(function)
