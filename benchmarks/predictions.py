"""Predicted beside measured memory and time, each job under a hard cap at its plan's budget.

python benchmarks/predictions.py plan --hardware h100   # Needs no GPU.
python benchmarks/predictions.py run                    # Searches here for any job that has no saved plan.
"""

from __future__ import annotations

import argparse
import gc
import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from elixir_planner import InfeasibleError, Plan, search
from elixir_planner.modeling.step import loss_of
from elixir_runtime import ElixirModule, ElixirOptimizer
from jobs import JOBS, Built, Job
from workloads import GIB, LEARNING_RATE, MAX_NORM

_WINDOW_SECONDS = 1.0
_WARM_UP_STEPS = 3  # The first compiles, and recomputation is checked in most of the first few.


def make_plan(job: Job, built: Built, hardware: str | None) -> Plan:
    options: dict[str, Any] = {"precision": "bf16", "hardware": hardware, "compile": job.compile}
    options |= {"accumulation": job.accumulation, "train_step": job.accumulation > 1}
    try:
        return search(*built, device_memory=1 if job.budget == "least" else job.budget, **options)
    except InfeasibleError as error:
        if job.budget != "least":
            raise
        return search(*built, device_memory=error.min_device_bytes, **options)


def measure(built: Built, plan: Plan) -> dict[str, float]:
    torch.cuda.set_per_process_memory_fraction(plan.device_budget_bytes / torch.cuda.mem_get_info()[1])
    model = ElixirModule(built[0], plan)
    try:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = ElixirOptimizer(model, torch.optim.AdamW(trained, lr=LEARNING_RATE), max_norm=MAX_NORM)
        batch = {key: value.cuda() for key, value in built[1].items()}

        def step() -> torch.cuda.Event:
            event = torch.cuda.Event(enable_timing=True)
            if plan.train_step:
                model.train_step([batch] * plan.accumulation, optimizer)
                event.record()
                return event
            output = model(**batch)
            loss_of(output).backward()
            event.record()
            del output
            optimizer.step()
            optimizer.zero_grad()
            return event

        # From one point of a step to that of another: whole steps, each with its overlapped update.
        steps = max(3, int(_WINDOW_SECONDS / plan.predicted.step_seconds))
        for _ in range(_WARM_UP_STEPS):
            step()
        gc.collect()  # A full collection comes once in dozens of steps, and would swamp a window this short.
        events = [step() for _ in range(steps + 1)]
        model.synchronize()
        stats = model.memory_stats()
        return {
            # The median, since one of so few steps may check its recomputation, as only ten of the first 1,000 do.
            "seconds": statistics.median(start.elapsed_time(stop) for start, stop in pairwise(events)) / 1000,
            "device_bytes": torch.cuda.max_memory_allocated(),
            "retries": torch.cuda.memory_stats()["num_alloc_retries"],
            "misses": stats["misses"] + stats["late_reductions"],
        }
    finally:
        model.close()


def table(results: dict[str, dict[str, Any]]) -> str:
    rows = [
        "| Job | Fitted on | Budget GiB | Peak GiB: predicted, measured | Error | Step s: predicted, measured | Error |"
    ]
    rows.append("|---|---|--:|--:|--:|--:|--:|")
    errors = []
    for name, r in results.items():
        start = f"| {name} | {'yes' if JOBS[name].fitted else 'no'} | {r['budget'] / GIB:.2f} |"
        if "failure" in r:
            rows.append(f"{start} failed: {r['failure']} | | | |")
            continue
        memory, seconds = r["predicted_bytes"] / r["device_bytes"] - 1, r["predicted_seconds"] / r["seconds"] - 1
        errors.append((abs(memory), abs(seconds)))
        rows.append(
            f"{start} {r['predicted_bytes'] / GIB:.2f}, {r['device_bytes'] / GIB:.2f} | {memory:+.1%} | "
            f"{r['predicted_seconds']:.3f}, {r['seconds']:.3f} | {seconds:+.1%} |"
        )
    for label, combine in (("mean", lambda values: sum(values) / len(values)), ("worst", max)) if errors else ():
        memory, seconds = map(combine, zip(*errors, strict=True))
        rows.append(f"| **{label}** | | | | {memory:.1%} | | {seconds:.1%} |")
    return "\n".join(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["plan", "run"])
    parser.add_argument("jobs", nargs="*", help=f"default: {' '.join(JOBS)}")
    parser.add_argument("--hardware", help="default: this machine")
    parser.add_argument("--plans", type=Path, default=Path("results-plans"), help="the folder of saved plans")
    args = parser.parse_intermixed_args()
    results: dict[str, dict[str, Any]] = {}
    for name in args.jobs or JOBS:
        started, built, path = time.perf_counter(), JOBS[name].build(), args.plans / f"{name}.json"
        plan = (
            Plan.load(path) if args.action == "run" and path.exists() else make_plan(JOBS[name], built, args.hardware)
        )
        if args.action == "plan":
            plan.save(path)
            print(f"{name} ({time.perf_counter() - started:.0f} s)\n{plan}\n", flush=True)
            continue
        result = results[name] = {"budget": plan.device_budget_bytes}
        result.update(predicted_bytes=plan.predicted.device_bytes, predicted_seconds=plan.predicted.step_seconds)
        try:
            result.update(measure(built, plan))
        except Exception as error:  # One job's failure is a result, and must not hide the others.
            result["failure"] = f"{type(error).__name__}: {str(error).splitlines()[0][:300]}"
        print(name, json.dumps(result), f"({time.perf_counter() - started:.0f} s)", file=sys.stderr, flush=True)
        del built
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
    if results:
        print(table(results))
    return int(any("failure" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
