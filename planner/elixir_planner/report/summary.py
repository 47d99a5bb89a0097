"""A plan in words: the short form that `print(plan)` gives."""

from collections import Counter
from collections.abc import Sequence

from ..placement import Placement
from ..plan import Plan
from ..units import format_bytes, format_seconds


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


def table(rows: Sequence[tuple[str, ...]], indent: str = "  ") -> list[str]:
    """The first column is text, the others are figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        (indent + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])).rstrip() for row in rows
    ]


def format_count(count: int) -> str:
    return next(
        (f"{count / unit:.2f}{name}" for name, unit in (("B", 1e9), ("M", 1e6)) if count >= unit),
        f"{count:,}",
    )


def summarize(plan: Plan) -> str:
    predicted = plan.predicted
    chunks, numel = Counter[str](), Counter[str]()
    for chunk in plan.chunks:
        text = describe_placement(chunk.placement, chunk.trainable, plan.nproc)
        chunks[text] += 1
        numel[text] += sum(member.numel for member in chunk.members)
    modes = Counter(block.mode for block in plan.blocks)
    lines = [
        f"Plan for {format_count(numel.total())} parameters on {plan.nproc} x {plan.hardware.name} "
        f"({plan.hardware.source} profile), {plan.precision or 'own dtypes'}, {plan.optimizer.name}",
        f"Predicted step: {format_seconds(predicted.step_seconds)}"
        + f" for {plan.accumulation} micro-batches" * (plan.accumulation > 1),
        f"Device memory: {format_bytes(predicted.device_bytes)} + {format_bytes(predicted.reserve_bytes)} reserve, "
        f"of {format_bytes(plan.device_budget_bytes)}",
        f"Host memory: {format_bytes(predicted.host_bytes)} of {format_bytes(plan.host_budget_bytes)}",
        *table(
            [("Placement", "chunks", "parameters")]
            + [(text, str(count), format_count(numel[text])) for text, count in chunks.items()]
        ),
    ]
    if modes:
        lines.append("Activations of blocks: " + ", ".join(f"{count} {mode}" for mode, count in modes.items()))
    return "\n".join(lines + [f"Note: {note}" for note in plan.notes])
