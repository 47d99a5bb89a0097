"""The explanation as one HTML page, which runs no script and loads nothing."""

from importlib import resources

from ..plan import Plan
from ..units import format_bytes, format_seconds
from .charts import chunk_map, memory_curve, timeline
from .explain import baseline_section, memory_section, time_section
from .mesh import mesh_sections, slowest_stage
from .summary import Section, describe_blocks, headline, placement_rows, share
from .svg import Markup, tag
from .timing import LANES, Timing, timing_of

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render_page(plan: Plan) -> str:
    local, whose = slowest_stage(plan)
    timing = timing_of(local)
    time = time_section(local, timing)
    blocks = f" Blocks: {describe_blocks(local)}." if local.blocks else ""
    first = "The update and the first micro-batch. " * (local.accumulation > 1)
    order = f"{len(local.chunks)} chunks, in the order of their first use.{blocks}"
    body = [
        tag("h1", headline(plan)),
        tag("p", _job(plan), class_="lead"),
        _figures(plan, timing),
        *map(_section, mesh_sections(plan)),
        _card(f"Device memory over a step{whose}", "", memory_curve(local)),
        _card(f"Timeline{whose}", first + " ".join(time.sentences), timeline(local, timing)),
        _card(f"Chunk map{whose}", order, chunk_map(local)),
        _section(baseline_section(local), whose),
        tag("div", _section(memory_section(local), whose), _card(time.title + whose, "", _table(time)), class_="pair"),
        _section(Section("Placements", [], placement_rows(plan))),
    ]
    if plan.notes:
        body.append(_card("Notes", "", tag("ul", *(tag("li", note) for note in plan.notes))))
    style = Markup(resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", headline(plan)), tag("style", style))
    return "<!doctype html>\n" + tag("html", head, tag("body", tag("main", *body)), lang="en") + "\n"


def _job(plan: Plan) -> str:
    shapes = [" × ".join(map(str, shape)) for shape in dict.fromkeys(plan.input_shapes) if shape]
    words = [plan.precision or "the model's own dtypes", plan.optimizer.name]
    words += [f"inputs of {', '.join(shapes[:4])}"] * bool(shapes)
    words += [f"{plan.accumulation} {'' if plan.mesh else 'micro-'}batches per update"] * (plan.accumulation > 1)
    return " · ".join([*words, f"simulated from a {plan.hardware.source} profile"])


def _figures(plan: Plan, timing: Timing) -> Markup:
    predicted = plan.predicted
    busy = share(timing.busy_seconds["compute"], predicted.step_seconds if plan.mesh else timing.step_seconds)
    figures = (
        ("Step", format_seconds(predicted.step_seconds), f"lower bound {format_seconds(predicted.bound_seconds)}"),
        ("Device peak", format_bytes(predicted.device_bytes), f"budget {format_bytes(plan.device_budget_bytes)}"),
        ("Host peak", format_bytes(predicted.host_bytes), f"budget {format_bytes(plan.host_budget_bytes)}"),
        ("Bottleneck", LANES[timing.bottleneck], f"device busy {busy} of the step"),
    )
    tiles = (tag("div", tag("small", name), tag("b", value), tag("small", note)) for name, value, note in figures)
    return tag("div", *tiles, class_="figures")


def _card(title: str, text: str, content: Markup) -> Markup:
    return tag("section", tag("h2", title), *[tag("p", text)] * bool(text), content)


def _section(section: Section, whose: str = "") -> Markup:
    return _card(section.title + whose, " ".join(section.sentences), _table(section))


def _table(section: Section) -> Markup:
    rows = []
    for number, row in enumerate(section.rows):
        figures, name = range(1, len(row) - section.text_columns), "td" if number else "th"
        cells = (tag(name, cell, class_="figure" if i in figures else "words") for i, cell in enumerate(row))
        rows.append(tag("tr", *cells, class_="total" if row[0] in ("predicted peak", "budget", "this plan") else ""))
    return tag("div", tag("table", *rows), class_="scroll")
