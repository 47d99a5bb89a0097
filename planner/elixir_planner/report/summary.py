"""A plan in words: the short form that `print(plan)` gives."""

import re
from collections import Counter
from collections.abc import Sequence

from ..placement import Placement
from ..plan import Plan
from ..units import format_bytes, format_seconds

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def describe_placement(placement: Placement, trainable: bool, nproc: int) -> str:
    p = placement
    parts = {"weights": p.weights, "gradients": p.grads, "state": p.state} if trainable else {"weights": p.weights}
    away = [name for name, tier in parts.items() if tier == "host"]
    words = [] if trainable else ["frozen"]
    words += [f"ZeRO-{p.zero}"] * (nproc > 1)
    words.append(f"{' + '.join(away)} on the host" if away else "on the device")
    if trainable and away:
        words.append("updated by the CPU" if p.update == "host" else "updated on the device")
    return ", ".join(words)


def printable(text: str) -> str:
    """Show control characters as escapes, so that text from a file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def table(rows: Sequence[tuple[str, ...]], indent: str = "  ", text_columns: int = 0) -> list[str]:
    """The first column and the last `text_columns` are words. The others are figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    figures = range(1, len(widths) - text_columns)
    cells = ([(str.rjust if i in figures else str.ljust)(cell, widths[i]) for i, cell in enumerate(r)] for r in rows)
    return [(indent + "  ".join(row)).rstrip() for row in cells]


def format_count(count: int) -> str:
    return next(
        (f"{count / unit:.2f}{name}" for name, unit in (("B", 1e9), ("M", 1e6)) if count >= unit),
        f"{count:,}",
    )


def headline(plan: Plan) -> str:
    numel = sum(member.numel for chunk in plan.chunks for member in chunk.members)
    return f"Plan for {format_count(numel)} parameters on {plan.nproc} x {plan.hardware.name}"


def placement_rows(plan: Plan) -> list[tuple[str, ...]]:
    chunks, numel = Counter[str](), Counter[str]()
    for chunk in plan.chunks:
        text = describe_placement(chunk.placement, chunk.trainable, plan.nproc)
        chunks[text] += 1
        numel[text] += sum(member.numel for member in chunk.members)
    rows = [(text, str(count), format_count(numel[text])) for text, count in chunks.items()]
    return [("Placement", "chunks", "parameters"), *rows]


def describe_blocks(plan: Plan) -> str:
    return ", ".join(f"{count} {mode}" for mode, count in Counter(block.mode for block in plan.blocks).items())


def summarize(plan: Plan) -> str:
    predicted = plan.predicted
    lines = [
        f"{headline(plan)} ({plan.hardware.source} profile), {plan.precision or 'own dtypes'}, {plan.optimizer.name}",
        f"Predicted step: {format_seconds(predicted.step_seconds)}"
        + f" for {plan.accumulation} micro-batches" * (plan.accumulation > 1),
        f"Device memory: {format_bytes(predicted.device_bytes)} + {format_bytes(predicted.reserve_bytes)} reserve, "
        f"of {format_bytes(plan.device_budget_bytes)}",
        f"Host memory: {format_bytes(predicted.host_bytes)} of {format_bytes(plan.host_budget_bytes)}",
        *table(placement_rows(plan)),
    ]
    if plan.blocks:
        lines.append(f"Activations of blocks: {describe_blocks(plan)}")
    return printable("\n".join(lines + [f"Note: {note}" for note in plan.notes]))
