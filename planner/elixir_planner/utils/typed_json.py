"""Builds dataclasses from parsed JSON with pydantic, and words its errors for someone who is editing the file.

Importing pydantic is slow, so `serde` imports this module only when it first reads a file.
"""

import dataclasses
import difflib
import functools
import json
import re
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, SchemaValidator, ValidationError, core_schema

from elixir_planner.errors import ElixirError

from .units import parse_bytes, tidy

MAX_TEXT_LENGTH = 10_000
_NUMBER = re.compile(r"\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?")
_EXPECTED = {
    "bool_type": "true or false",
    "dataclass_type": "an object",
    "dict_type": "an object",
    "string_type": "text",
    "tuple_type": "a list",
}
T = TypeVar("T")


def decode(kind: type[T], document: dict[str, Any]) -> T:
    try:
        return cast(T, _validator(cast(type, kind)).validate_python(document))
    except ValidationError as error:
        raise ElixirError(_describe(error.errors(include_url=False)[0], kind.__name__.lower())) from None


@functools.cache
def _validator(kind: type) -> SchemaValidator:
    return SchemaValidator(_with_file_rules(TypeAdapter(kind).core_schema))


def _with_file_rules(node: Any, field: str = "") -> Any:
    """Add the rules of our files throughout pydantic's schema, so that the dataclasses keep plain annotations."""
    if isinstance(node, list):
        return [_with_file_rules(item, field) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "dataclass-field":
        field = node["name"]
    schema: Any = {key: _with_file_rules(value, field) for key, value in node.items()}
    match schema.get("type"):
        case "int" | "float":
            noun = "a whole number" if schema["type"] == "int" else "a number"
            bounded = _expecting(f"{noun}, 0 or more and below 2**63", schema | {"ge": 0, "lt": 2**63})
            read = _read_size if field.endswith("_bytes") else _read_number
            return core_schema.no_info_before_validator_function(read, bounded)
        case "literal":
            listed = _expecting(f"one of {', '.join(map(str, schema['expected']))}", schema)
            return core_schema.no_info_before_validator_function(_read_keyword, listed)
        case "str":
            return schema | {"max_length": MAX_TEXT_LENGTH}
        case "bool":
            return schema | {"strict": True}
        case "tuple":  # Without this, a long list of bad items would give an error for each.
            return schema | {"fail_fast": True}
        case "dataclass":
            reference = schema.pop("ref", None)
            return core_schema.no_info_wrap_validator_function(_RecordReader(schema["cls"]), schema, ref=reference)
    return schema


def _expecting(description: str, schema: CoreSchema) -> CoreSchema:
    return core_schema.custom_error_schema(schema, "expected", custom_error_message=description)


def _refusal(kind: str, problem: str) -> PydanticCustomError:
    return PydanticCustomError(cast(Any, kind), "{problem}", {"problem": problem})


def _read_number(value: Any) -> Any:
    """Converters quote numbers."""
    if isinstance(value, bool):  # pydantic would take true for 1.
        raise _refusal("expected", "a number")
    if isinstance(value, str) and len(value) < 100 and _NUMBER.fullmatch(text := tidy(value)):
        return int(text) if text.isdigit() else float(text)
    return value


def _read_size(value: Any) -> Any:
    """People give sizes their units. A percentage has nothing to refer to in a file."""
    value = _read_number(value)
    if isinstance(value, str) and len(value) < 100 and "%" not in tidy(value):
        try:
            return parse_bytes(value, "size", 0)
        except ElixirError as error:
            raise _refusal("invalid", str(error)) from None
    return value


def _read_keyword(value: Any) -> Any:
    return tidy(value[:100]) if isinstance(value, str) else value


class _RecordReader:
    """Checks an object's keys before its values are read, and gives the dataclass's own refusals a location."""

    def __init__(self, kind: type) -> None:
        fields = dataclasses.fields(kind)
        self._names = {field.name for field in fields}
        self._limits = {field.name: field.metadata["most"] for field in fields if "most" in field.metadata}

    def __call__(self, value: Any, build: core_schema.ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, dict):
            self._check_keys(value)
        try:
            return build(value)
        except ElixirError as error:
            raise _refusal("invalid", str(error)) from None

    def _check_keys(self, value: dict[str, Any]) -> None:
        if not value.keys() <= self._names:
            unknown = next(key for key in value if key not in self._names)[:60]
            near = difflib.get_close_matches(unknown.lower(), self._names - value.keys(), 1)
            hint = f" (for {near[0]!r}?)" if near else ""
            raise _refusal("keys", f"has the unknown key {unknown!r}{hint}")
        for name, most in self._limits.items():
            if isinstance(value.get(name), list) and len(value[name]) > most:
                raise _refusal("keys", f"has more than the limit of {most:,} {name}")


def _describe(error: ErrorDetails, root: str) -> str:
    where = root + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    match error["type"]:
        case "missing" if isinstance(error["loc"][-1], str):
            return f"{where.rpartition('.')[0]} lacks {error['loc'][-1]!r}"
        case "keys":
            return f"{where} {error['msg']}"
        case "invalid":
            return f"{where}: {error['msg']}" if error["loc"] else error["msg"]
        case "string_too_long":
            return f"{where} is longer than the limit of {MAX_TEXT_LENGTH:,} characters"
        case "string_unicode":
            return f"{where} has half of a Unicode character"
        case kind if kind == "expected" or kind in _EXPECTED:
            return f"{where} must be {_EXPECTED.get(kind, error['msg'])}, not {_shown(error['input'])}"
    return f"{where} cannot be {_shown(error['input'])}: {error['msg']}"


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value)[:60]
