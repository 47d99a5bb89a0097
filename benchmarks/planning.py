"""How long a search takes, and what the ILP gains in simulated time. Needs no GPU.

Each search runs in a process of its own, so that its peak memory can be read.
"""

from __future__ import annotations

import multiprocessing
import resource
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from elixir_planner import search
from elixir_planner.api import prepare
from elixir_planner.plan.placement import Placement
from elixir_planner.solver.budget import Budget
from elixir_planner.solver.driver import best_plan, layouts
from elixir_planner.solver.space import Assignment, SearchSpace
from elixir_planner.solver.workload import TracedWorkload
from workloads import GIB, WORKLOADS, Llama


class Case(NamedTuple):
    model: Any
    nproc: int
    device_memory: str


_THIN = Llama(2048, 5632, 16, 16, 16)
CASES = {
    "Llama-7B, 1 GPU": Case(WORKLOADS["large"].model, 1, "76GiB"),
    "Llama-7B, 4 GPUs": Case(WORKLOADS["large"].model, 4, "24GiB"),
    "Llama-3.4B, 1 GPU": Case(WORKLOADS["capped"].model, 1, "24GiB"),
    "Llama-70B, 64 GPUs": Case(Llama(8192, 28672, 80, 64, 8), 64, "76GiB"),
    "16 layers": Case(_THIN, 1, "8GiB"),
    "160 layers": Case(replace(_THIN, layers=160), 1, "76GiB"),
}
_OFFLOADED = Placement(3, "host", "host", "host", "host")
_CACHED = Placement(2, "device", "host", "host", "host")
_UPLOADED = Placement(3)


def elixir_rule_seconds(workload: TracedWorkload, budget: Budget) -> float | None:
    """The rule of the Elixir paper, priced by our simulator.

    Every block is recomputed and every chunk starts on the host. Free memory then goes to keeping chunks gathered or
    to uploading their state, whichever saves more time per byte. It gets the best of our chunk sizes and depths.
    """
    best = None
    for space in (
        SearchSpace(workload, chunks, depth, lambda _: (_OFFLOADED, _CACHED, _UPLOADED))
        for chunks in layouts(workload)
        for depth in (1, 2)
    ):
        modes: Any = {
            block: "recompute" if "recompute" in offered else "keep" for block, offered in space.modes.items()
        }
        count = len(space.chunks)
        start = Assignment((0,) * count, modes)

        def benefit(option: int, space: SearchSpace = space, start: Assignment = start) -> float:
            moved = Assignment((option,) * len(start.options), start.modes)
            extra_bytes = space.memory(moved).device_bytes - space.memory(start).device_bytes
            return (space.seconds(start) - space.seconds(moved)) / max(extra_bytes, 1)

        options = [0] * count
        for option in sorted((1, 2), key=benefit, reverse=True):
            for index in range(count):
                before, options[index] = options[index], max(option, options[index])
                if space.memory(Assignment(tuple(options), modes)).needed_bytes > budget.device_bytes:
                    options[index] = before
        if space.memory(assignment := Assignment(tuple(options), modes)).fits(budget):
            best = min(best or float("inf"), space.seconds(assignment))
    return best


def measure(name: str) -> str:
    case = CASES[name]
    model, batch = case.model.build(torch.device("meta"), torch.bfloat16), case.model.batch(torch.device("cpu"))
    options = {"hardware": "h100", "precision": "bf16", "device_memory": case.device_memory}
    started = time.perf_counter()
    ilp = search(model, batch, case.nproc, **options).predicted.step_seconds
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    workload, budget = prepare(model, batch, case.nproc, **options)
    greedy, rule = (
        best_plan(workload, budget, None, False, 0).predicted.step_seconds,
        elixir_rule_seconds(workload, budget),
    )
    gains = [f"{other / ilp - 1:+.1%}" if other else "does not fit" for other in (greedy, rule)]
    return f"| {name} | {case.device_memory} | {seconds:.1f} | {peak / GIB:.2f} | {ilp:.3f} | {' | '.join(gains)} |"


if __name__ == "__main__":
    print("| Job | Budget | Search, s | Search, GiB | Simulated step, s | Greedy's step | Elixir's rule's step |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for row in pool.imap(measure, CASES):
            print(row, flush=True)
