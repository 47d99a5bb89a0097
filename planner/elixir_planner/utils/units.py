"""Sizes, counts and names as people type them, and sizes and times as people read them."""

import math
import numbers
import re
import unicodedata
from collections.abc import Mapping
from typing import TypeVar

from elixir_planner.errors import ElixirError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
_UNITS = {
    **{"": 1, "b": 1, "byte": 1, "bytes": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12},
    **{"kib": KIB, "mib": MIB, "gib": GIB, "tib": TIB, "ki": KIB, "mi": MIB, "gi": GIB, "ti": TIB},
    **{"k": KIB, "m": MIB, "g": GIB, "t": TIB},  # As in Slurm and Docker.
}
_SIZE = re.compile(r"\+?((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*|%)")
T = TypeVar("T")


def tidy(text: str) -> str:
    """Drop what typing and pasting add: case, odd spaces, quotes and a byte-order mark."""
    return unicodedata.normalize("NFKC", text).strip().strip("\ufeff\u200b\"'“”‘’").strip().lower()


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", tidy(text))


def _shown(value: object) -> str:
    """Short enough for a message. Python refuses to print a whole number of thousands of digits."""
    return "a huge number" if isinstance(value, int) and abs(value) > 10**99 else repr(value)[:100]


def parse_bytes(value: int | float | str, option: str, whole_bytes: int) -> int:
    """Read a memory size. A percentage is of `whole_bytes`."""
    advice = 'give bytes or text such as "24GiB", "24 GB" or "80%"'
    amount: float
    if isinstance(value, str):
        if "," in value:
            raise ElixirError(f"{option}={_shown(value)} is ambiguous: write it without a comma, as in '1.5GiB'")
        match = _SIZE.fullmatch(tidy(value)) if len(value) < 100 else None
        if match is None or match[2] not in {*_UNITS, "%"}:
            raise ElixirError(f"{option}={_shown(value)} is not a memory size: {advice}")
        amount = float(match[1].replace("_", ""))
        if match[2] == "%" and amount > 100:
            raise ElixirError(f"{option}={_shown(value)} is more than all of the memory: give at most 100%")
        amount *= whole_bytes / 100 if match[2] == "%" else _UNITS[match[2]]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = value
    else:
        raise ElixirError(f"{option}={_shown(value)} is not a memory size: {advice}")
    if not 0 <= amount < 2**62 or 0 < amount < 1:
        raise ElixirError(f"{option}={_shown(value)} is not a usable number of bytes: {advice}")
    return int(amount)


def parse_count(value: object, option: str, least: int, most: int) -> int:
    """Read a whole number within limits."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", tidy(value)):
        value = int(tidy(value))
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ElixirError(f"{option} must be a whole number from {least} to {most:,}, not {_shown(value)}")
    return int(value)


def parse_seconds(text: str, option: str) -> float:
    """Read a duration, such as "30", "30s" or "2 min"."""
    match = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+)\s*(?:s|secs?|seconds?|(m|mins?|minutes?))?", tidy(text))
    if match is None:
        raise ElixirError(f"{option} must be a time such as 30, 0.5s or 2min, not {text[:100]!r}")
    return float(match[1]) * (60 if match[2] else 1)


def parse_choice(value: object, option: str, choices: Mapping[str, T]) -> T:
    """Look a name up, whatever its case and spacing."""
    key = tidy(str(value)).removeprefix("torch.")
    if key not in choices:
        raise ElixirError(f"unknown {option} {str(value)[:100]!r}: choose from {', '.join(choices)}")
    return choices[key]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def format_bytes(size_bytes: float) -> str:
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size_bytes) >= unit:
            return f"{size_bytes / unit:.2f} {name}"
    return f"{math.ceil(size_bytes)} B"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"
