"""Reads and writes frozen dataclasses as versioned JSON. Nothing in a file is ever run or unpickled."""

import dataclasses
import difflib
import errno
import functools
import json
import math
import os
import re
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from .errors import ElixirError
from .units import MIB, format_bytes, parse_bytes, tidy

MAX_FILE_BYTES = 64 * MIB
MAX_VALUES = 2_000_000
MAX_DEPTH = 32
MAX_TEXT_LENGTH = 10_000
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]', re.DOTALL)
_NUMBER = re.compile(r"\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")
FilePath = str | os.PathLike[str]
T = TypeVar("T")


def to_json(record: Any, version: int) -> str:
    return json.dumps({"format_version": version, **dataclasses.asdict(record)}, indent=1) + "\n"


def _reason(error: OSError | ValueError) -> str:
    return getattr(error, "strerror", None) or str(error)


def _unwritable(path: FilePath, error: OSError | ValueError) -> ElixirError:
    return ElixirError(f"cannot write {os.fspath(path) or repr('')}: {_reason(error)}. Choose another path")


def check_writable(path: FilePath) -> None:
    """Raise now what `write_text` would raise later. It creates nothing."""
    try:
        target = Path(os.path.expanduser(path))
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        if target.exists() and not target.is_file():
            return
        folder = next(parent for parent in Path(os.path.realpath(target)).parents if parent.exists())
        if not folder.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, f"{folder} is not a folder")
        if not os.access(folder, os.W_OK | os.X_OK) or (target.exists() and not os.access(target, os.W_OK)):
            raise PermissionError(errno.EACCES, "it is read-only")
    except (OSError, ValueError) as error:
        raise _unwritable(path, error) from error


def write_text(path: FilePath, text: str) -> None:
    """Replace a file in one step, so that a failed write leaves the old one whole."""
    check_writable(path)
    target = Path(os.path.expanduser(path))
    try:
        if target.exists() and not target.is_file():  # A pipe or a terminal cannot be replaced.
            target.write_text(text, encoding="utf-8")
            return
        target = Path(os.path.realpath(target))  # A link stays a link, and the draft is on its target's disk.
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.parent / f".{target.name[:40]}.{os.getpid()}.tmp"
        try:
            draft.write_text(text, encoding="utf-8")
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error


def read_file(kind: type[T], path: FilePath, version: int, remedy: str) -> T:
    """Load a record. `remedy` says how to get a good file."""
    return typing.cast(T, read_any({kind: version}, path, remedy))


def read_any(versions: Mapping[type, int], path: FilePath, remedy: str) -> Any:
    """Load a record of whichever kind has most of the file's keys. `versions` has each kind's format version."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ElixirError(f"cannot read {path}: {_reason(error)}. Check the path, or {remedy}") from error
    kinds = list(versions)
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ElixirError(f"it is larger than the limit of {format_bytes(MAX_FILE_BYTES)}")
        document = _parse(data)
        kind = max(versions, key=lambda each: len(_hints(each).keys() & document.keys()))
        kinds = [kind]
        return _build(kind, document, versions[kind])
    except ElixirError as error:
        name = " or ".join(each.__name__.lower() for each in kinds)
        raise ElixirError(f"{path} is not a usable {name} file: {error}. Fix it, or {remedy}") from None


def from_json(kind: type[T], data: bytes | str, version: int) -> T:
    return typing.cast(T, _build(kind, _parse(data), version))


def _text_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ElixirError(f"line {line} is not {error.encoding.upper()} text; save it as UTF-8") from None


def _check_extent(text: str) -> None:
    """Parsing takes many times a file's size in memory, and a level of the stack for each level of nesting."""
    if max(text.count(",") + text.count("[") + text.count("{"), text.count('"') // 4) > MAX_VALUES:
        raise ElixirError(f"it has more than the limit of {MAX_VALUES:,} values")
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MAX_DEPTH:
            raise ElixirError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        if depth <= 0:  # The parser stops here too.
            return


def _parse(data: bytes | str) -> dict[str, Any]:
    # Old Windows tools end a file with Ctrl-Z, and each tool on the way may add a byte-order mark.
    text = (_text_of(data) if isinstance(data, bytes) else data).lstrip("\ufeff").rstrip("\x1a\x00 \t\r\n")
    if not text:
        raise ElixirError("it is empty")
    _check_extent(text)
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ElixirError(_syntax_problem(error)) from None
    except ValueError:
        raise ElixirError("it has a number with thousands of digits") from None
    if not isinstance(document, dict) or "format_version" not in document:
        raise ElixirError("it has no format_version")
    return document


def _syntax_problem(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :][:100]
    if not rest or error.msg.startswith("Unterminated"):
        cause = "it is cut off"
    elif rest.startswith(("//", "/*", "#")):
        cause = "JSON allows no comments"
    elif rest.startswith("```"):
        cause = "it still has a Markdown code fence"
    elif re.match(r",\s*[]}]", before[-1:] + rest) or re.match(r",\s*[]}]", rest):
        cause = "JSON allows no comma before a closing bracket"
    elif rest[0] in "'“”‘’":
        cause = 'JSON needs straight double quotes (")'
    else:
        cause = f"it is not JSON at {rest[:20]!r}: {error.msg.removesuffix(' at').lower()}"
    return f"{cause} (line {error.lineno}, column {error.colno})"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ElixirError(f"the key {key[:60]!r} appears twice in one object")
        result[key] = value
    return result


def _build(kind: type, document: dict[str, Any], version: int) -> Any:
    found = _decode(int, document.pop("format_version"), "format_version")
    if found != version:
        advice = "; a newer elixir-planner wrote it" if found > version else ""
        raise ElixirError(f"its format_version is {found} and this release reads {version}{advice}")
    if 4 * len(_hints(kind).keys() & document.keys()) < len(document):
        raise ElixirError("it holds something else")
    return _decode(kind, document, kind.__name__.lower())


_hints = functools.cache(typing.get_type_hints)
_fields = functools.cache(dataclasses.fields)


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Build `kind` from parsed JSON. Recursion follows the type, so the data cannot make it deep."""
    if kind in (int, float):
        return _decode_number(kind, value, where)
    if kind is str and isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH:
            raise ElixirError(f"{where} is longer than the limit of {MAX_TEXT_LENGTH:,} characters")
        if _SURROGATE.search(value):
            raise ElixirError(f"{where} has half of a Unicode character")
        return value
    if kind is bool and isinstance(value, bool):
        return value
    origin, arguments = _parts(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is Literal and isinstance(value, str) and (name := tidy(value[:100])) in arguments:
        return name
    if isinstance(value, dict) and dataclasses.is_dataclass(kind):
        return _decode_record(kind, value, where)
    expected = f"one of {', '.join(arguments)}" if origin is Literal else "a list" if origin else "an object"
    raise _mismatch(where, {str: "text", bool: "true or false"}.get(kind, expected), value)


def _decode_number(kind: Any, value: Any, where: str) -> Any:
    number = value
    if isinstance(value, str) and len(value) < 100:  # Converters quote numbers, and people give sizes their units.
        if _NUMBER.fullmatch(text := tidy(value)):
            number = int(text) if text.isdigit() else float(text)
        elif where.endswith("_bytes") and "%" not in text:
            number = parse_bytes(value, where, 0)
    if type(number) in (int, float) and 0 <= number < 2**63 and (kind is float or number == math.floor(number)):
        return kind(number)
    raise _mismatch(where, f"a {'whole ' * (kind is int)}number, 0 or more and below 2**63", value)


def _mismatch(where: str, expected: str, value: Any) -> ElixirError:
    found = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else json.dumps(value)[:60]
    return ElixirError(f"{where} must be {expected}, not {found}")


def _decode_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    hints = _hints(kind)
    for key in value:
        if key not in hints:
            near = difflib.get_close_matches(key[:60].lower(), [name for name in hints if name not in value], 1)
            raise ElixirError(f"{where} has the unknown key {key[:60]!r}" + "".join(f" (for {n!r}?)" for n in near))
    for field in _fields(kind):
        if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise ElixirError(f"{where} lacks {field.name!r}")
        most, items = field.metadata.get("most"), value.get(field.name)
        if most and isinstance(items, list) and len(items) > most:
            raise ElixirError(f"{where} has more than the limit of {most:,} {field.name}")
    fields = {key: _decode(hints[key], item, f"{where}.{key}") for key, item in value.items()}
    try:
        return kind(**fields)
    except ElixirError as error:
        raise ElixirError(f"{where}: {error}" if "." in where else str(error)) from None
