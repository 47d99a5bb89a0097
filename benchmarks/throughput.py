"""Compare elixir's training throughput with its peers' on one GPU, and print one Markdown table.

    python benchmarks/throughput.py --prebuild
    python benchmarks/throughput.py --out results.json
    python benchmarks/throughput.py capped:elixir large:twin-flow --out results.json

An existing results file is extended, and a pair that is run again replaces its earlier result.
The speed-up is that of `elixir-step`, `elixir-compiled` or `elixir`: the first of these that ran.
Timings differ between machines, so keep one file for each.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peers
from measure import BASELINES, OURS, PEERS, SYSTEMS, core_count
from workloads import GIB, WORKLOADS

HERE = Path(__file__).resolve().parent
RELEASE = "97b97bd423606dc0f4440677d405a0fd6295531c"

Result = dict[str, Any]

DEFAULT_SYSTEMS = {
    "fits": ("compute", "plain", "plain-compiled", "elixir", "elixir-compiled"),
    "capped": (
        *BASELINES,
        "torchao",
        "fsdp2-offload",
        "zero2-offload",
        "reflow",
        "twin-flow",
        "elixir",
        "elixir-compiled",
        "elixir-unclipped",
    ),
    "streamed": (*BASELINES, "fsdp2-offload", "reflow", "elixir"),
    "large": (*BASELINES, "reflow", "twin-flow", "elixir", "elixir-compiled"),
    "capped-x8": ("compute-recomputed", "elixir"),
    "accumulated": ("release", "elixir-step"),
    "vocab": ("torchao", "elixir-liger", "elixir", "elixir-compiled"),
    "long": ("elixir-compiled",),
    "ragged": ("torchao", "elixir", "elixir-compiled"),
    "desktop": ("elixir",),
    "desktop-roomy": ("release",),
    "desktop-disk": ("elixir",),
    "qlora": ("elixir",),
    "resnet50": ("compute", "plain", "elixir"),
    "tiny": ("compute", "plain", "elixir"),
}

# `capped` and `streamed` differ only in the cap, which the baselines ignore and FSDP2 stays under.
SHARED_RUNS = {
    "streamed:compute": "capped:compute",
    "streamed:compute-recomputed": "capped:compute-recomputed",
    "capped:fsdp2-offload": "streamed:fsdp2-offload",
}

COLUMNS = (
    "Workload",
    "System",
    "s/step",
    "elixir's speed-up",
    "Device GiB (reserved)",
    "Host GiB",
    "First step, s",
    "Lower bound, s",
    "Above bound",
)


def select_pairs(args: argparse.Namespace) -> list[str]:
    pairs = list(args.pairs)
    if args.workloads or args.systems or not pairs:
        for workload in args.workloads or [name for name in WORKLOADS if name not in ("tiny", "long")]:
            systems = DEFAULT_SYSTEMS[workload]
            if args.systems:
                systems = tuple(name for name in args.systems if args.workloads or name in systems)
            pairs += [f"{workload}:{system}" for system in systems]
    return list(dict.fromkeys(SHARED_RUNS.get(pair, pair) for pair in pairs))


def run_pair(pair: str, args: argparse.Namespace) -> Result:
    workload, system = pair.split(":")
    if system != "twin-flow":
        return run_process(pair, [], args.logs / f"{workload}.{system}.log", args)

    splits = peers.TWIN_FLOW_SPLITS.get(workload, (peers.DEFAULT_SPLIT,))
    too_low: list[float] = []
    for split in splits if args.ratio is None else (peers.Split(args.ratio),):
        options = [f"--ratio={split.ratio}", f"--sub-group-numel={split.sub_group_numel}"]
        result = run_process(pair, options, args.logs / f"{workload}.{system}.{split.ratio}.log", args)
        if not result.get("out_of_memory"):
            break
        too_low.append(split.ratio)
        print(f"{pair}: out of memory at ratio {split.ratio}", file=sys.stderr)
    return result | {"out_of_memory_ratios": too_low}


def run_process(pair: str, options: list[str], log: Path, args: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as stream:
        out = Path(scratch, "result.json")
        command = [sys.executable, str(HERE / "measure.py"), *pair.split(":"), f"--out={out}", *options]
        if args.steps:
            command.append(f"--steps={args.steps}")
        if args.profile and pair.split(":")[1] in OURS:
            command.append("--profile")
        if args.hardware:
            command.append(f"--hardware={args.hardware}")
        tree = (args.release or _check_out_release(Path(scratch))) if pair.endswith(":release") else HERE.parent
        command.append(f"--started={time.time()}")
        try:
            process = subprocess.run(
                command, stdout=stream, stderr=stream, env=environment(tree), timeout=args.timeout, check=False
            )
        except subprocess.TimeoutExpired:
            return {"error": f"timed out after {args.timeout:g} s; last output: {_last_line(log)}"}
        if out.exists():
            return json.loads(out.read_text())
    return {"error": f"exit status {process.returncode}; last output: {_last_line(log)}"}


def _check_out_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parent, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def environment(tree: Path) -> dict[str, str]:
    threads = str(core_count())
    # The packages of `tree` come first, so that they are measured and not an installed copy.
    paths = [str(tree.resolve() / folder) for folder in ("planner", "runtime", "profiles")]
    return os.environ | {
        # Images and launchers often set these to 1, which would starve every CPU optimizer.
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
    }


def _last_line(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines()
    return lines[-1] if lines else "none"


def load(path: Path) -> dict[str, Result]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, results: dict[str, Result]) -> None:
    # Renamed into place, so that an interrupted write cannot lose the earlier runs.
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(results, indent=2) + "\n")
    partial.replace(path)


def table(results: dict[str, Result]) -> str:
    rows = [list(COLUMNS), ["---"] * 2 + ["---:"] * (len(COLUMNS) - 2)]
    for workload in WORKLOADS:
        pairs = {system: f"{workload}:{system}" for system in SYSTEMS}
        if not any(pair in results for pair in pairs.values()):
            continue
        ours = (results.get(pairs[system]) for system in ("elixir-step", "elixir-compiled", "elixir"))
        elixir = next(filter(None, ours), {})
        for system, pair in pairs.items():
            if result := results.get(SHARED_RUNS.get(pair, pair)):
                cells = [workload, *_cells(system, result, elixir)]
                rows.append(cells + [""] * (len(COLUMNS) - len(cells)))
    machines = dict.fromkeys(_describe(run["machine"]) for run in results.values() if "machine" in run)
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *machines])


def _cells(system: str, result: Result, elixir: Result) -> list[str]:
    name = f"{system} (ratio {result['ratio']})" if "ratio" in result else system
    if "error" in result:
        return [name, "failed: " + result["error"][:160].replace("|", "\\|")]
    seconds = result["step_seconds"]
    speed_up = device = ""
    if system in (*PEERS, "release", "elixir-liger", "elixir") and result is not elixir and "step_seconds" in elixir:
        speed_up = f"{seconds / elixir['step_seconds']:.2f}x"
        if result["steps"] != elixir["steps"]:
            speed_up += " (step counts differ)"
    if result["device_allocated_bytes"] is not None:
        device = f"{result['device_allocated_bytes'] / GIB:.1f} ({result['device_reserved_bytes'] / GIB:.1f})"
    host, first_step = f"{result['host_bytes'] / GIB:.1f}", f"{result['first_step_seconds']:.0f}"
    cells = [name, f"{seconds:.3f}", speed_up, device, host, first_step]
    if bound := result.get("bound_seconds"):
        cells += [f"{bound:.3f}", f"{seconds / bound - 1:+.0%}"]
    return cells


def _describe(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['gpu']}, {machine['cores']} cores, {machine['ram_bytes'] / GIB:.0f} GiB; {versions}."


def _pair(text: str) -> str:
    workload, _, system = text.partition(":")
    if workload not in WORKLOADS or system not in SYSTEMS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not WORKLOAD:SYSTEM; workloads: {', '.join(WORKLOADS)}; systems: {', '.join(SYSTEMS)}"
        )
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("pairs", nargs="*", type=_pair, metavar="WORKLOAD:SYSTEM", help="runs to make, in this order")
    add("--workloads", nargs="+", choices=WORKLOADS, help="default: all but tiny and long")
    add("--systems", nargs="+", choices=SYSTEMS, help="default: those that suit each workload")
    add("--steps", type=int, help="timed steps for every system (default: the workload's own)")
    add("--hardware", metavar="NAME_OR_PATH", help="hardware profile for elixir's search")
    add("--profile", action="store_true", help="also record a timeline of elixir's steps, for timeline.py")
    add("--release", type=Path, metavar="FOLDER", help="a checkout for the system `release` (default: from git)")
    add("--ratio", type=float, help="Twin-Flow's offload ratio (default: the lowest that fits)")
    add("--out", type=Path, default=Path("results.json"), help="written after every run")
    add("--logs", type=Path, help="folder for each run's output (default: beside --out)")
    add("--timeout", type=float, default=300, help="seconds for each run (default: 300)")
    add("--prebuild", action="store_true", help="only compile DeepSpeed's operators")
    add("--table", action="store_true", help="only print the table of --out")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.release and not (args.release / "runtime" / "elixir_runtime").is_dir():
        parser.error(f"--release must be a checkout of this project, and {args.release} is not")
    args.logs = args.logs or args.out.with_name(f"{args.out.stem}-logs")
    return args


def main() -> int:
    args = parse_arguments()
    if args.prebuild:
        peers.prebuild()
        return 0

    results = load(args.out)
    pairs = [] if args.table else select_pairs(args)
    for pair in pairs:
        for folder in (args.out.parent, args.logs):
            folder.mkdir(parents=True, exist_ok=True)
        started = time.perf_counter()
        result = results[pair] = run_pair(pair, args)
        save(args.out, results)
        outcome = result.get("error") or f"{result['step_seconds']:.3f} s/step"
        print(f"{pair}: {outcome} (took {time.perf_counter() - started:.0f} s)", file=sys.stderr)
    print(table(results))
    return int(any("error" in results[pair] for pair in pairs))


if __name__ == "__main__":
    sys.exit(main())
