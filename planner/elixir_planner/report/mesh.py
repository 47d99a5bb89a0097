"""What the explanation of a plan says of its mesh: the stages, the splits, and the other meshes."""

import re
from collections import Counter

from elixir_planner.plan import Plan
from elixir_planner.plan.mesh import Mesh
from elixir_planner.plan.summary import describe_blocks, describe_mesh, format_count
from elixir_planner.utils.units import format_bytes, format_seconds

from .section import Section, format_percent


def slowest_stage(plan: Plan) -> tuple[Plan, str]:
    """The local plan that sets the pace, and what to add to the titles of its details."""
    seconds = [local.predicted.step_seconds for local in plan.rank_plans]
    stage = seconds.index(max(seconds))
    whose = f": a rank of stage {stage}, the slowest" if plan.grid.stages > 1 else ": one rank" if plan.mesh else ""
    return plan.rank_plans[stage], whose


def mesh_sections(plan: Plan) -> list[Section]:
    sections = []
    if plan.mesh:
        sections.append(_stages(plan, plan.mesh))
        if plan.grid.rows > 1:
            sections.append(_splits(plan.mesh))
    if plan.candidates:
        sections.append(_candidates(plan))
    return sections


def _stages(plan: Plan, mesh: Mesh) -> Section:
    sentences, step = [f"{describe_mesh(mesh)[0].removeprefix('Mesh: ')}."], plan.predicted.step_seconds
    if mesh.boundaries:
        sentences.append(
            f"Filling and draining the pipeline takes {format_seconds(mesh.bubble_seconds)}, "
            f"{format_percent(mesh.bubble_seconds, step)} of the step. More micro-batches would shorten it."
        )
    if mesh.tie_seconds:
        sentences.append(f"Adding up the gradients of tied weights takes {format_seconds(mesh.tie_seconds)}.")
    rows = [("stage, for one rank", "parameters", "device", "host", "busy", "in flight", "receives", "blocks")]
    for stage, (local, entry) in enumerate(zip(plan.local_plans, (None, *mesh.boundaries), strict=True)):
        predicted = local.predicted
        rows.append(
            (
                f"{stage}, from {entry.unit if entry else 'the start'}",
                format_count(sum(member.numel for chunk in local.chunks for member in chunk.members)),
                format_bytes(predicted.device_bytes),
                format_bytes(predicted.host_bytes),
                format_seconds(predicted.step_seconds),
                str(mesh.in_flight(stage)),
                format_bytes(entry.size_bytes) if entry else "-",
                describe_blocks(local) or "-",
            )
        )
    return Section("Mesh", sentences, rows, text_columns=1)


def _splits(mesh: Mesh) -> Section:
    """The same weight of every block makes one row."""
    described = [(replica.name, f"replicated: {replica.reason}") for replica in mesh.replicas]
    for split in (split for split in mesh.splits if split.kind != "bias"):
        groups = max(cut.groups for cut in split.cuts if cut)
        words: list[str] = [split.kind]
        if groups > 1:
            words.append(f"in {groups} fused parts")
        if split.gathers:
            words.append("result gathered")
        described.append((split.name, ", ".join(words)))
    counts = Counter((re.sub(r"(?<=[._])\d+(?=\.)", "*", name, count=1), how) for name, how in described)
    rows = [(pattern, str(count), how) for (pattern, how), count in counts.items()]
    sentence = "A bias is split with its layer's outputs. Other vectors, such as those of norms, are replicated."
    return Section("Tensor splits", [sentence], [("weights", "count", "split"), *rows], text_columns=1)


def _candidates(plan: Plan) -> Section:
    own = plan.predicted.step_seconds / plan.grid.data
    rows = [("mesh", "step", "samples a second", "")]
    for each in sorted(plan.candidates, key=lambda each: each.step_seconds / max(each.grid.data, 1) or float("inf")):
        if each.step_seconds:
            least, most = ("over ", "under ") if each.verdict == "bounded" else ("", "")
            figures = (
                least + format_seconds(each.step_seconds),
                most + format_percent(own * each.grid.data, each.step_seconds),
            )
            rows.append((str(each.grid), *figures, "this plan" if each.grid == plan.grid else ""))
        else:
            rows.append((str(each.grid), "-", "-", each.verdict))
    sentence = "Each data rank loads one batch. A mesh was simulated only until it could no longer win."
    return Section("Meshes compared", [sentence], rows, text_columns=1)
