"""Draws the results of `throughput.py`: python benchmarks/chart.py results.json docs/throughput.png"""

from __future__ import annotations

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from measure import PEERS
from throughput import SHARED_RUNS, Result, load
from workloads import GIB, WORKLOADS

_SHOWN = ("fits", "capped", "streamed", "large")
_OURS, _THEIRS = "#1f6fb2", "#b4b9c0"


def draw(results: dict[str, Result]) -> Figure:
    """One panel for each workload, with its own scale: bars for the systems, and a line for the lower bound."""
    panels = {}
    for workload in _SHOWN:
        pairs = {system: f"{workload}:{system}" for system in ("elixir", *PEERS)}
        runs = {system: results.get(SHARED_RUNS.get(pair, pair), {}) for system, pair in pairs.items()}
        if "step_seconds" in runs["elixir"]:
            panels[workload] = {system: run for system, run in runs.items() if "step_seconds" in run}
    if not panels:
        raise SystemExit(f"the results have no run of elixir on {', '.join(_SHOWN)}. Run throughput.py first")
    heights = [len(runs) for runs in panels.values()]
    figure = Figure(figsize=(7.5, 0.3 * sum(heights) + 0.6 * len(panels) + 0.4), layout="constrained")
    rows = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (workload, runs) in zip(rows, panels.items(), strict=True):
        names = sorted(runs, key=lambda system: runs[system]["step_seconds"])
        seconds, ours = [runs[name]["step_seconds"] for name in names], runs["elixir"]
        bars = axes.barh(names, seconds, color=[_OURS if name == "elixir" else _THEIRS for name in names])
        axes.bar_label(bars, [f"{each:.3f} s ({each / ours['step_seconds']:.2f}x)" for each in seconds], padding=4)
        axes.axvline(ours["bound_seconds"], color="black", linestyle=":", linewidth=1.2)
        axes.set_title(f"{workload}, {WORKLOADS[workload].cap_bytes // GIB} GiB", loc="left", fontweight="bold")
        axes.set(xlim=(0, 1.3 * max(seconds)), xticks=[])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    rows[-1].set_xlabel("Seconds per step, each panel to its own scale. Dotted: the lower bound.")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    draw(load(args.results)).savefig(args.picture, dpi=120)
