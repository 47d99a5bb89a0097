"""A plan in words: the short form that `print(plan)` gives."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from elixir_planner.utils.units import format_bytes, format_seconds

from .mesh import Mesh
from .placement import Placement
from .schema import PeakTensors, PlanData

NEGLIGIBLE_SECONDS = 1e-12  # A ratio to a smaller time says nothing, and may overflow.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def describe_placement(placement: Placement, trainable: bool, nproc: int) -> str:
    p = placement
    parts = {"weights": p.weights, "gradients": p.grads, "state": p.state} if trainable else {"weights": p.weights}
    by_tier = {tier: " + ".join(name for name in parts if parts[name] == tier) for tier in ("host", "disk")}
    away = [f"{names} on the {tier}" for tier, names in by_tier.items() if names]
    words = [] if trainable else ["frozen"]
    if nproc > 1:
        words.append(f"ZeRO-{p.zero}")
    words += away or ["on the device"]
    if trainable and away:
        words.append("updated by the CPU" if p.update == "host" else "updated on the device")
    if trainable and p.defers_moments:
        words.append("moments deferred")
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


def headline(plan: PlanData) -> str:
    numel = {m.name: m.numel for local in plan.rank_plans for chunk in local.chunks for m in chunk.members}
    if plan.mesh:
        for split in plan.mesh.splits:
            numel[split.name] *= math.prod(size for size, cut in zip(plan.grid.tensor, split.cuts, strict=True) if cut)
    return f"Plan for {format_count(sum(numel.values()))} parameters on {plan.nproc} x {plan.hardware.name}"


def placement_rows(plan: PlanData) -> list[tuple[str, ...]]:
    chunks, numel = Counter[str](), Counter[str]()
    for chunk in (chunk for local in plan.rank_plans for chunk in local.chunks):
        text = describe_placement(chunk.placement, chunk.trainable, plan.grid.data)
        chunks[text] += 1
        numel[text] += sum(member.numel for member in chunk.members)
    rows = [(text, str(count), format_count(numel[text])) for text, count in chunks.items()]
    return [("Placement", "chunks", "parameters per tensor rank" if plan.grid.rows > 1 else "parameters"), *rows]


def describe_disk(plan: PlanData) -> str:
    """Drives wear with the bytes that are written. A step writes all of the state that is on the disk once."""
    per_rank = max(sum(c.footprint(local.nproc)["disk", "state"] for c in local.chunks) for local in plan.rank_plans)
    return (
        f"Disk: {format_bytes(plan.predicted.disk_bytes)} of {format_bytes(plan.disk_budget_bytes)}, "
        f"with {format_bytes(per_rank * plan.ranks_per_host)} written in each step"
    )


def describe_blocks(plan: PlanData) -> str:
    modes = Counter(block.mode for local in plan.rank_plans for block in local.blocks)
    return ", ".join(f"{count} {mode}" for mode, count in modes.items())


def any_number(name: str) -> str:
    """`layers.*.mlp` for `layers.3.mlp`."""
    return re.sub(r"\b\d+\b", "*", name)


def peak_rows(groups: Sequence[PeakTensors]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("from", "size", "count", "each")]
    for group in groups:
        each = f"{group.dtype} {list(group.shape)}" if group.dtype else ""
        rows.append((group.origin, format_bytes(group.size_bytes), str(group.count), each))
    return rows


def describe_tiling(plan: PlanData) -> str:
    heads = [f"{each.name} with its loss" for each in plan.tiled if each.kind == "head"]
    parts = Counter(any_number(each.name) for each in plan.tiled if each.kind == "part")
    named = [*heads, *(f"{name} ({count})" if count > 1 else name for name, count in parts.items())]
    return ", ".join([*named[:8], "..."] if len(named) > 8 else named)


def describe_mesh(mesh: Mesh) -> list[str]:
    schedule = {"gpipe": " under GPipe", "1f1b": " under 1F1B"}[mesh.schedule] if mesh.grid.stages > 1 else ""
    noun = "micro-batches" if mesh.microbatches > 1 else "micro-batch"
    lines = [f"Mesh: {mesh.grid}, {mesh.microbatches} {noun}{schedule}"]
    if mesh.grid.rows > 1:
        kinds, names = Counter(split.kind for split in mesh.splits), [replica.name for replica in mesh.replicas]
        shown = [*names[:3], "..."] if len(names) > 3 else names
        listed = f" ({', '.join(shown)})" if names else ""
        lines.append(f"Weight splits: {kinds['column']} column, {kinds['row']} row, {len(names)} replicated{listed}")
    if mesh.boundaries:
        lines.append(f"Later stages start at: {', '.join(boundary.unit for boundary in mesh.boundaries)}")
    return lines


def summarize(plan: PlanData) -> str:
    predicted = plan.predicted
    step = format_seconds(predicted.step_seconds)
    if plan.accumulation > 1:
        step += f" for {plan.accumulation} {'batches' if plan.mesh else 'micro-batches'}"
    if predicted.step_range_seconds:
        least, most = (format_seconds(pick(predicted.step_range_seconds)) for pick in (min, max))
        step += f" ({least} to {most}, depending on the machine)"
    lines = [
        f"{headline(plan)} ({plan.hardware.source} profile), {plan.precision or 'own dtypes'}, {plan.optimizer.name}",
        *(describe_mesh(plan.mesh) if plan.mesh else ()),
        f"Predicted step: {step}",
        f"Device memory: {format_bytes(predicted.device_bytes)} + {format_bytes(predicted.reserve_bytes)} reserve, "
        f"of {format_bytes(plan.device_budget_bytes)}",
        f"Host memory: {format_bytes(predicted.host_bytes)} of {format_bytes(plan.host_budget_bytes)}",
        *([describe_disk(plan)] if predicted.disk_bytes else []),
        *table(placement_rows(plan)),
    ]
    if blocks := describe_blocks(plan):
        lines.append(f"Activations of blocks: {blocks}")
    if plan.compiled_blocks:
        lines.append(f"Compiled blocks: {len(plan.compiled_blocks)}")
    if plan.tiled:
        lines.append(f"In token tiles: {describe_tiling(plan)}")
    if plan.group_size > 1:
        lines.append(f"Under train_step(), {plan.group_size} micro-batches pass through each block together.")
    if predicted.unclipped_seconds:
        unclipped = format_seconds(predicted.unclipped_seconds)
        lines.append(f"Without clipping, train_step() starts the update during backward, and takes {unclipped}.")
    if plan.candidates:
        lines.append(f"Of {len(plan.candidates)} meshes, {plan.grid} trains the most samples in a second.")
    return printable("\n".join(lines + [f"Note: {note}" for note in plan.notes]))
