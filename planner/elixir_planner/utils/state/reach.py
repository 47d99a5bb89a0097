"""Finds the objects that some code can get to through the names that it mentions.

An object holds much that a given piece of code never looks at. Following only the named attributes tells which
objects a block may read, and which ones another thread may change. It errs towards too many, since a name counts on
every object. It misses an attribute whose name is computed.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from .code import functions_in, is_followed, is_framework, names_in
from .holders import ATOMS, ATTRIBUTES, BULK_LENGTH, attributes_of
from .kinds import RecordContext

_MAX_OBJECTS = 4000
_PLAIN_VALUES = ATOMS - {type}  # A class has methods and variables.
# Syntax calls these without naming them.
_OPERATORS = {
    *("__call__", "__getattr__", "__setattr__", "__getitem__", "__setitem__", "__contains__", "__len__"),
    *("__iter__", "__next__", "__enter__", "__exit__", "__iadd__"),
}
_CHILD_ACCESSORS = ("children", "modules", "named_children", "named_modules", "get_submodule")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Reach:
    """`objects` has what was reached, by id. `names` has the attributes that the code mentions.

    `assigned` has the attributes and globals that it binds. The functions whose code is `avoided` are not followed.
    """

    def __init__(self, context: RecordContext, avoided: Collection[CodeType] = ()) -> None:
        self.objects: dict[int, Any] = {}
        self.names: set[str] = set(_OPERATORS)
        self.global_names: set[str] = set()
        self.scopes: set[int] = set()  # The ids of the dictionaries that have those globals.
        self.assigned: set[str] = set()
        self.assigns_any = False  # Whether the code can bind a name that it computes.
        self._context, self._avoided = context, avoided
        self._pending: deque[Any] = deque()
        self._namespaces: list[Mapping[str, Any]] = []
        self._followed: set[str] = set()  # The names that have been looked up in all of `_namespaces`.

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """`namespace` has its globals. Call `follow` afterwards."""
        names, home = names_in(code), namespace.get("__name__")
        self.names |= names.attributes | names.strings
        self.assigned |= names.assigned_attributes | names.assigned_globals
        self.assigns_any |= "setattr" in names.global_names
        self.global_names |= names.global_names
        self.scopes.add(id(namespace))
        for name in names.global_names:
            value: Any = namespace.get(name)
            if issubclass(type(value), ModuleType):
                is_wanted = is_followed(value.__name__, home)
            else:
                is_wanted = not issubclass(type(value), type | FunctionType) or is_followed(value.__module__, home)
            if is_wanted:
                self._pending.append(value)

    def follow(self, roots: Iterable[Any], ignored_names: Collection[str] = ()) -> None:
        """Breadth first. A newly met function brings new names, which count on the objects met before it too."""
        self._pending.extend(roots)
        while len(self.objects) < _MAX_OBJECTS:
            if self._pending:
                value = self._pending.popleft()
                if type(value) not in _PLAIN_VALUES and id(value) not in self.objects:
                    self._visit(value)
            elif fresh := self.names.difference(self._followed, ignored_names):
                self._followed |= fresh
                for namespace in self._namespaces:
                    self._look_up(namespace, fresh)
            else:
                return

    def _look_up(self, namespace: Mapping[str, Any], names: set[str]) -> None:
        self._pending.extend(namespace[name] for name in namespace if name in names)

    def _add_namespace(self, namespace: Mapping[str, Any]) -> None:
        self._namespaces.append(namespace)
        self._look_up(namespace, self._followed)

    def _visit(self, value: Any) -> None:
        self.objects[id(value)] = value
        kind = type(value)
        if issubclass(kind, type):
            if not is_framework(value.__module__):
                self._add_namespace(vars(value).copy())
                self._pending.extend(value.__bases__)
        elif issubclass(kind, ModuleType):
            self.scopes.add(id(vars(value)))
            if not is_framework(value.__name__):
                self._add_namespace(vars(value).copy())
        elif kind in (property, staticmethod, classmethod):
            self._pending.extend(functions_in(value))
        elif kind is not FunctionType:
            self._visit_instance(value)
        elif value.__code__ not in self._avoided:
            if not is_framework(value.__globals__.get("__name__")):
                self.add_code(value.__code__, value.__globals__)
            self._visit_instance(value)

    def _visit_instance(self, value: Any) -> None:
        kind = self._context.kind_of(type(value))
        if kind.holders:
            self._pending.append(type(value))
        if kind.is_module:
            self._visit_module(value)
        elif ATTRIBUTES in kind.holders:
            self._add_namespace(attributes_of(value).copy())
        if not self._context.is_longer(value, BULK_LENGTH):
            for holder in kind.holders:
                if holder is not ATTRIBUTES:
                    self._pending.extend(holder.leads_to(holder.read(value)))

    def _visit_module(self, module: nn.Module) -> None:
        attributes = attributes_of(module).copy()
        children = dict(attributes.get("_modules", {}))
        own = {name: value for name, value in attributes.items() if name not in _MODULE_INTERNALS}
        self._add_namespace({**own, **children, **attributes.get("_buffers", {})})
        if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            self._pending.extend(children.values())
        elif children:
            self._add_namespace(dict.fromkeys(_CHILD_ACCESSORS, tuple(children.values())))
