"""Where the time of a real step goes, for the runs of a results file that have a timeline.

    python benchmarks/throughput.py capped:elixir-compiled --profile --out results.json
    python benchmarks/timeline.py results.json

torch's profiler records the GPU's kernels and copies. It does not record the host's operators, since that would slow
them down. The CPU's update is timed where it is called.
"""

from __future__ import annotations

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

STEPS = 4
_TICK_NS = 5_000
_COPIES = {"Memcpy HtoD": "upload", "Memcpy DtoH": "download"}

Timeline = dict[str, list[tuple[int, int]]]  # For each kind of work, when it ran, in ticks.


def record(train: Callable[[], object]) -> Timeline:
    from elixir_runtime.optim.step_fn import Rule
    from elixir_runtime.optim.updater import Updater

    spans = defaultdict(list)

    def timed(owner: type, name: str, kind_of: Callable[..., str | None]) -> Any:
        method = getattr(owner, name)

        def call(*args: Any) -> None:
            started = time.time_ns()
            method(*args)
            if kind := kind_of(*args):
                spans[kind].append((started, time.time_ns()))

        return mock.patch.object(owner, name, call)

    activity = torch.profiler.ProfilerActivity
    with (
        timed(Rule, "apply", lambda _, operands, *__: "update" if operands.weights.is_cpu else None),
        timed(Rule, "apply_part", lambda *args: "moments" if args[-1].name == "MOMENTS" else "update"),
        timed(Updater, "update", lambda *_: "step"),
        torch.profiler.profile(activities=[activity.CUDA if torch.cuda.is_available() else activity.CPU]) as profile,
    ):
        train()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            spans[_COPIES.get(event.name()[:11], "compute")].append((event.start_ns(), event.end_ns()))
    origin = min(start for own in spans.values() for start, _ in own)
    return {kind: _in_ticks(own, origin) for kind, own in spans.items()}


def _in_ticks(spans: list[tuple[int, int]], origin: int) -> list[tuple[int, int]]:
    """Those that touch become one."""
    merged: list[tuple[int, int]] = []
    for span in sorted(spans):
        start, stop = ((moment - origin) // _TICK_NS for moment in span)
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    return merged


def seconds_of(timeline: Timeline) -> dict[str, float]:
    """For the last whole step. Each moment at which the GPU runs no kernel is put down to one cause.

    In the earlier ones the profiler is starting, and the host has a lead that it does not keep.
    """
    first, last = timeline["step"][-2][0], timeline["step"][-1][0]
    busy = defaultdict(lambda: np.zeros(last, dtype=bool))
    for kind, spans in timeline.items():
        for start, stop in spans:
            busy[kind][start:stop] = True
    idle, copying = ~busy["compute"], busy["upload"] | busy["download"]
    masks = {
        "Step": idle | ~idle,
        "Kernels": busy["compute"],
        "Idle in the CPU's update": idle & busy["update"],
        "Idle in a copy": idle & ~busy["update"] & copying,
        "Idle otherwise": idle & ~busy["update"] & ~copying,
        "CPU: update": busy["update"],
        "CPU: deferred moments": busy["moments"],
        "Uploads": busy["upload"],
        "Downloads": busy["download"],
    }
    return {name: mask[first:].sum() * _TICK_NS / 1e9 for name, mask in masks.items()}


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    rows = {pair: seconds_of(result["timeline"]) for pair, result in results.items() if result.get("timeline")}
    if not rows:
        sys.exit(f"{sys.argv[1]} has no timeline. Run throughput.py with --profile")
    names = list(next(iter(rows.values())))
    print(f"| Run | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for pair, seconds in rows.items():
        print(f"| {pair} | {' | '.join(f'{value:.3f}' for value in seconds.values())} |")


if __name__ == "__main__":
    main()
