"""The few shapes that the charts are made of. markupsafe escapes whatever text they are given."""

import math
from collections.abc import Iterable

from markupsafe import Markup, escape

from elixir_planner.plan.summary import printable

WIDTH, LEFT, RIGHT = 1000, 142, 990


def as_markup(value: object) -> Markup:
    """Markup stays as it is. Anything else becomes text, with its control characters shown as escapes."""
    return value if isinstance(value, Markup) else escape(printable(str(value)))


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """An element. `class_` stands for class, and `aria_label` for aria-label."""
    written = Markup().join(
        Markup(' {}="{}"').format(
            key.rstrip("_").replace("_", "-"), as_markup(value) if isinstance(value, str) else round(value, 2)
        )
        for key, value in attributes.items()
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, written, Markup().join(map(as_markup, children)))


def bar(left: float, right: float, top: float, height: float, colour: str, tip: str) -> Markup:
    """A hairline parts neighbours that are wide enough to spare it."""
    gap = 0.7 if right - left > 3 else 0.0
    width = max(right - left - gap, 0.3)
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
