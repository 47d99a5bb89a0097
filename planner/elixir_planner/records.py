"""Reads and writes frozen dataclasses as versioned JSON. Nothing in a file is ever run or unpickled."""

import dataclasses
import functools
import json
import math
import os
import types
import typing
from pathlib import Path
from typing import Any, Literal, TypeVar

from .errors import ElixirError
from .units import MIB, format_bytes

MAX_FILE_BYTES = 64 * MIB
T = TypeVar("T")


def to_json(record: Any, version: int) -> str:
    return json.dumps({"format_version": version, **dataclasses.asdict(record)}, indent=1) + "\n"


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Replace a file in one step, so that a failed write leaves the old one whole."""
    target = Path(path).expanduser()
    draft = target.parent / f".{target.name}.{os.getpid()}.tmp"
    try:
        if target.exists() and not target.is_file():  # A pipe or a terminal cannot be replaced.
            target.write_text(text, encoding="utf-8")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8")
            os.replace(draft, target.resolve())
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ElixirError(f"cannot write {target}: {error.strerror}. Choose another path") from error


def read_file(kind: type[T], path: str | os.PathLike[str], version: int, remedy: str) -> T:
    """Load a record. `remedy` says how to get a good file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ElixirError(f"it is larger than the limit of {format_bytes(MAX_FILE_BYTES)}")
        return from_json(kind, data, version)
    except OSError as error:
        raise ElixirError(f"cannot read {path}: {error.strerror}. Check the path, or {remedy}") from error
    except ElixirError as error:
        raise ElixirError(f"{path} is not a usable {kind.__name__} file: {error}. To fix it, {remedy}") from None


def from_json(kind: type[T], data: bytes | str, version: int) -> T:
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ElixirError("it is nested too deeply") from None
    except ValueError as error:
        raise ElixirError(f"it is cut off or is not JSON ({error})") from None
    if not isinstance(document, dict) or "format_version" not in document:
        raise ElixirError("it has no format_version")
    found = _decode(int, document.pop("format_version"), "format_version")
    if found != version:
        raise ElixirError(f"its format_version is {found} and this release reads {version}; upgrade elixir-planner")
    return typing.cast(T, _decode(kind, document, kind.__name__.lower()))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ElixirError(f"the key {key[:60]!r} appears twice in one object")
        result[key] = value
    return result


_hints = functools.cache(typing.get_type_hints)


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Build `kind` from parsed JSON. Recursion follows the type, so the data cannot make it deep."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is Literal and isinstance(value, str) and value.strip().lower() in arguments:
        return value.strip().lower()
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _decode_record(kind, value, where)
    if kind in (str, bool) and type(value) is kind:
        return value
    if kind in (int, float) and type(value) in (int, float) and 0 <= value < 2**63:
        if kind is float or value == math.floor(value):
            return kind(value)
    wanted = {
        int: "a whole number, 0 or more",
        float: "a number, 0 or more",
        str: "text",
        bool: "true or false",
    }
    expected = f"one of {', '.join(arguments)}" if origin is Literal else "a list" if origin else "an object"
    found = type(value).__name__ if isinstance(value, list | dict) else repr(value)[:60]
    raise ElixirError(f"{where} must be {wanted.get(kind, expected)}, not {found}")


def _decode_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    hints = _hints(kind)
    for field in dataclasses.fields(kind):
        if field.name not in value and field.default is dataclasses.MISSING:
            raise ElixirError(f"{where} lacks {field.name!r}")
    for key in value:
        if key not in hints:
            raise ElixirError(f"{where} has the unknown key {key[:60]!r}")
    return kind(**{key: _decode(hints[key], item, f"{where}.{key}") for key, item in value.items()})
