"""The kinds of object that hold state, and how to read and write each without running any code of its class."""

import functools
import io
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from enum import Enum
from types import CellType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from elixir_planner.utils.torch_compat import is_data_loader_iterator

from .code import Variables

MISSING = object()
ATOMS = {NoneType, bool, int, float, complex, str, bytes, type, object, torch.dtype, torch.device, torch.Size}
BULK_LENGTH = 256  # A longer container is taken for data or for a table, such as of class names.
# Objects of these packages mirror something outside Python, or serve threads of their own, or do the recording.
_MACHINERY = (
    *("torch._", "torch.distributed.", "torch.fx.", "torch.jit.", "torch.cuda.", "torch.profiler.", "numpy."),
    *("elixir_planner.", "elixir_runtime.", "triton.", "tqdm.", "wandb."),
)
_TRAINING_LOOPS = "elixir_runtime.integrations."
_PLAIN_STANDARD_MODULES = {"types", "argparse", "collections", "functools"}


def _everything(contents: Sequence[Any]) -> Sequence[Any]:
    return contents


def _values(contents: Sequence[Any]) -> Sequence[Any]:
    """A mapping's contents are its keys, then its values."""
    return contents[len(contents) // 2 :]


def _nothing(contents: Sequence[Any]) -> Sequence[Any]:
    return ()


class Holder(NamedTuple):
    """`read` gives the contents, which `write` puts back. `leads_to` picks those that may hold further state.

    Where the contents have names, `write_except` puts back all but those given, and never touches these.
    """

    read: Callable[[Any], Sequence[Any]]
    write: Callable[[Any, Sequence[Any]], None] | None = None
    leads_to: Callable[[Sequence[Any]], Sequence[Any]] = _everything
    write_except: Callable[[Any, Sequence[Any], set[str]], None] | None = None


def _mapping(base: Any) -> Holder:
    def write(mapping: Any, contents: Sequence[Any]) -> None:
        keys, values = contents[: len(contents) // 2], _values(contents)
        if list(map(id, base.keys(mapping))) != list(map(id, keys)):
            base.clear(mapping)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(mapping, key, value)

    return Holder(lambda mapping: [*base.keys(mapping), *base.values(mapping)], write, _values)


def _collection(base: Any, fill: Callable[[Any, Any], None]) -> Holder:
    def write(collection: Any, contents: Sequence[Any]) -> None:
        base.clear(collection)
        fill(collection, contents)

    def read(collection: Any) -> list[Any]:
        # In a single call where possible, so that no other thread can change it under the iterator.
        return list(collection if type(collection) is base else base.__iter__(collection))

    return Holder(read, write)


def _generator(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Holder:
    return Holder(lambda generator: [get(generator)], lambda generator, state: put(generator, state[0]), _nothing)


def attributes_of(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def _write_class(value: Any, kind: type) -> None:
    if type(value) is not kind:  # A parametrization changes a module's class.
        object.__setattr__(value, "__class__", kind)


def _write_attributes(value: Any, contents: Sequence[Any]) -> None:
    _write_class(value, contents[0])
    DICT.write(attributes_of(value), contents[1:])  # type: ignore[misc]


def named_attributes(contents: Sequence[Any]) -> dict[str, Any]:
    """From the contents that `ATTRIBUTES` reads: the class, the names, then the values."""
    middle = (len(contents) + 1) // 2
    return dict(zip(contents[1:middle], contents[middle:], strict=True))


def _write_attributes_except(value: Any, contents: Sequence[Any], spared: set[str]) -> None:
    _write_class(value, contents[0])
    attributes, wanted = attributes_of(value), named_attributes(contents)
    for name in attributes.copy().keys() - wanted.keys() - spared:
        del attributes[name]
    attributes.update({name: item for name, item in wanted.items() if name not in spared})


def _read_attributes(value: Any) -> list[Any]:
    attributes = dict.copy(attributes_of(value))  # Another thread may add one meanwhile.
    return [type(value), *attributes, *attributes.values()]


def _slots(descriptors: list[Any]) -> Holder:
    def read_one(descriptor: Any, value: Any) -> Any:
        try:
            return descriptor.__get__(value)
        except AttributeError:
            return MISSING

    def write(value: Any, contents: Sequence[Any]) -> None:
        for descriptor, item in zip(descriptors, contents, strict=True):
            if item is not MISSING:
                descriptor.__set__(value, item)
            elif read_one(descriptor, value) is not MISSING:
                descriptor.__delete__(value)

    return Holder(lambda value: [read_one(descriptor, value) for descriptor in descriptors], write)


def _read_variables(variables: Variables) -> list[Any]:
    namespace = vars(variables.owner) if isinstance(variables.owner, type) else variables.owner
    return [namespace.get(name, MISSING) for name in variables.names]


def _write_variables(variables: Variables, contents: Sequence[Any], spared: Collection[str] = ()) -> None:
    owner = variables.owner
    for name, current, wanted in zip(variables.names, _read_variables(variables), contents, strict=True):
        if current is wanted or name in spared:
            continue
        if isinstance(owner, type):
            type.__delattr__(owner, name) if wanted is MISSING else type.__setattr__(owner, name, wanted)
        elif wanted is MISSING:
            del owner[name]
        else:
            owner[name] = wanted


def _read_cell(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _write_cell(cell: CellType, contents: Sequence[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _read_context(variable: ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return [None]  # A context variable cannot be unset again.


def _write_array(array: np.ndarray, contents: Sequence[Any]) -> None:
    if array.shape == contents[0].shape and array.flags.writeable and array.tobytes() != contents[0].tobytes():
        array[...] = contents[0]


def _read_proxy(proxy: Any) -> list[Any]:
    """A proxy forwards every attribute, so a method that it gives is bound to the object itself."""
    try:
        return [proxy.__getattribute__.__self__]
    except (ReferenceError, AttributeError):  # The object is gone, or is a class.
        return []


def _wrapped(value: Any) -> list[Any]:
    return [attributes_of(value).get("__wrapped__")]


def _read_function(function: FunctionType) -> list[Any]:
    if is_machinery(function.__globals__.get("__name__")):
        return _wrapped(function)
    return [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, vars(function)]


DICT = _mapping(dict)
ATTRIBUTES = Holder(_read_attributes, _write_attributes, _values, _write_attributes_except)
_THREAD_LOCAL = Holder(lambda local: DICT.read(vars(local)), lambda local, items: DICT.write(vars(local), items))  # type: ignore[misc]
CONTAINERS: dict[type, Holder] = {
    OrderedDict: _mapping(OrderedDict),
    dict: DICT,
    list: _collection(list, list.extend),
    set: _collection(set, set.update),
    deque: _collection(deque, deque.extend),
    bytearray: _collection(bytearray, bytearray.extend),
    tuple: Holder(lambda items: [*tuple.__iter__(items)]),
    frozenset: Holder(list),
    MappingProxyType: Holder(lambda mapping: list(mapping.values())),
}
_OTHERS: dict[type, Holder] = {
    torch.Generator: _generator(torch.Generator.get_state, torch.Generator.set_state),
    random.Random: _generator(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: _generator(lambda state: state.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.BitGenerator: _generator(lambda bits: bits.state, lambda bits, state: setattr(bits, "state", state)),
    np.random.Generator: Holder(lambda generator: [generator.bit_generator]),
    ContextVar: Holder(_read_context, lambda variable, contents: variable.set(contents[0]) and None),  # type: ignore[arg-type]
    CellType: Holder(_read_cell, _write_cell),
    MethodType: Holder(lambda method: [method.__self__, method.__func__]),
    type(len): Holder(lambda method: [method.__self__]),
    functools.partial: Holder(lambda partial: [partial.func, partial.args, partial.keywords]),
    weakref.ref: Holder(lambda reference: [weakref.ref.__call__(reference)]),
}
_EXACT: dict[type, Holder] = {
    Variables: Holder(_read_variables, _write_variables, write_except=_write_variables),
    **dict.fromkeys(weakref.ProxyTypes, Holder(_read_proxy)),
    FunctionType: Holder(_read_function),
    np.ndarray: Holder(lambda array: [array.copy()], _write_array, _nothing),
}


def is_machinery(module_name: str | None) -> bool:
    name = f"{module_name}."
    if (package := name.partition(".")[0]) in sys.stdlib_module_names:
        return package not in _PLAIN_STANDARD_MODULES
    return name.startswith(_MACHINERY) and not name.startswith(_TRAINING_LOOPS)


def _own_slots(kind: type) -> Iterable[Any]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return (member for base in bases for member in vars(base).values() if type(member) is MemberDescriptorType)


def holders_of(kind: type) -> tuple[Holder, ...]:
    """The parts of an instance's state. It may have several: a subclass of `dict` has attributes too."""
    if kind in _EXACT:
        return (_EXACT[kind],)
    if issubclass(kind, type | ModuleType | Enum | torch.Tensor | threading.Thread | io.IOBase | random.SystemRandom):
        return ()
    if issubclass(kind, threading.local):
        return (_THREAD_LOCAL,)
    found = [holder for base, holder in (CONTAINERS | _OTHERS).items() if issubclass(kind, base)][:1]
    is_loader = is_data_loader_iterator(kind)
    has_attributes = any("__dict__" in vars(base) for base in kind.__mro__)
    if not issubclass(kind, nn.Module) and (is_loader or is_machinery(kind.__module__)):
        return (*found, Holder(_wrapped)) if has_attributes and not found else tuple(found)
    if has_attributes:
        found.append(ATTRIBUTES)
    if slots := list(_own_slots(kind)):
        found.append(_slots(slots))
    return tuple(found)


def cannot_rewind(kind: type, holders: tuple[Holder, ...]) -> bool:
    """Whether every use of an instance changes a state that no holder reads."""
    # The class of a proxy has `__next__`, whatever it stands for.
    is_iterator = issubclass(kind, Iterator) and not issubclass(kind, (io.IOBase, *weakref.ProxyTypes))
    return issubclass(kind, random.SystemRandom) or (is_iterator and not any(holder.write for holder in holders))
