"""Markup that escapes whatever it is given, and the few shapes that the charts are made of."""

import html
import math
from collections.abc import Iterable

from .summary import printable

WIDTH, LEFT, RIGHT = 1000, 142, 990


class Markup(str):
    """Text that is already escaped. Only `tag` makes it from data."""


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """An element. `class_` stands for class, and `aria_label` for aria-label."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(value) if isinstance(value, str) else round(value, 2)}"'
        for key, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, Markup) else _escape(child) for child in children)
    return Markup(f"<{name}{written}>{inner}</{name}>")


def _escape(text: str) -> str:
    return html.escape(printable(text))


def bar(left: float, right: float, top: float, height: float, colour: str, tip: str) -> Markup:
    """A hairline parts neighbours that are wide enough to spare it."""
    width = max(right - left - 0.7 * (right - left > 3), 0.3)
    return tag("rect", tag("title", tip), x=left, y=top, width=width, height=height, class_=colour)


def label(text: str, x: float, y: float, anchor: str = "end") -> Markup:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def track(name: str, top: float, height: float) -> list[Markup]:
    """A named, empty row for bars."""
    ground = tag("rect", x=LEFT, y=top, width=RIGHT - LEFT, height=height, class_="track")
    return [ground, label(name, LEFT - 10, top + height / 2 + 4)]


def ticks(most: float) -> list[float]:
    """Round values from 0 up to `most`."""
    power = 10.0 ** math.floor(math.log10(most / 7))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if most / (power * factor) <= 7)
    return [index * step for index in range(int(most / step) + 1)]


def figure(title: str, height: float, shapes: Iterable[Markup], legend: dict[str, str]) -> Markup:
    """`legend` maps a name to its colour."""
    drawing = tag("svg", *shapes, viewBox=f"0 0 {WIDTH} {height}", role="img", aria_label=title)
    keys = (tag("span", tag("i", class_=colour), name) for name, colour in legend.items())
    return tag("figure", tag("div", drawing, class_="scroll"), tag("figcaption", *keys))
