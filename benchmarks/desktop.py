"""Check one of the three claims for a small machine on a GPU, and print each condition with its figures.

    python benchmarks/desktop.py 8bit     # 8B with 8-bit AdamW in 56 GiB of RAM, beside the last release in 120 GiB.
    python benchmarks/desktop.py disk     # 8B with fp32 AdamW in 56 GiB of RAM and 48 GiB in ELIXIR_DISK_DIR.
    python benchmarks/desktop.py qlora    # LoRA on a 4-bit base of 33B in 12 GiB of GPU memory.

The exit status is 1 if a condition fails. With --toy, a tiny model checks on a CPU that the runs work. Its
figures mean nothing, so only a run that fails sets the status.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import throughput
from throughput import Result
from workloads import GIB, WORKLOADS

HOST_BYTES = 56 * GIB
Condition = tuple[bool, str]


class RunFailed(Exception):
    pass


def run(pair: str, args: argparse.Namespace) -> Result:
    log = args.logs / f"{pair.replace(':', '.')}.log"
    result = throughput.run_process(pair, ["--toy"] if args.toy else [], log, args)
    throughput.save(args.logs / "results.json", throughput.load(args.logs / "results.json") | {pair: result})
    if "error" in result:
        raise RunFailed(f"{pair} failed: {result['error']}. See {log}")
    return result


def trains_within(result: Result, workload: str, host_bytes: int | None = None) -> Iterator[Condition]:
    losses = result["first_loss"], result["last_loss"]
    yield all(map(math.isfinite, losses)), f"the loss is finite: {losses[0]:.3f}, then {losses[1]:.3f}"
    reserved_bytes, cap_bytes = result["device_reserved_bytes"] or 0, WORKLOADS[workload].cap_bytes
    yield reserved_bytes <= cap_bytes, f"the GPU holds {reserved_bytes / GIB:.1f} GiB, of {cap_bytes / GIB:.0f}"
    if host_bytes is not None:
        peak_bytes = result["host_bytes"]
        yield peak_bytes <= host_bytes, f"the process peaks at {peak_bytes / GIB:.1f} GiB, of {host_bytes / GIB:.0f}"


def with_8bit_state(args: argparse.Namespace) -> Iterator[Condition]:
    ours = run("desktop:elixir", args)
    yield from trains_within(ours, "desktop", HOST_BYTES)
    seconds, released = ours["step_seconds"], run("desktop-roomy:release", args)["step_seconds"]
    yield seconds <= released, f"a step takes {seconds:.3f} s, and the release's in 120 GiB takes {released:.3f} s"


def with_a_disk(args: argparse.Namespace) -> Iterator[Condition]:
    if args.hardware is None:  # The quick calibration of a search writes too little to see a drive's lasting rate.
        args.hardware = str(args.logs.resolve() / "profile.json")
        command = [sys.executable, "-m", "elixir_runtime.cli.calibrate", *["--quick"] * args.toy, args.hardware]
        subprocess.run(command, env=throughput.environment(throughput.HERE.parent), check=True)
    ours = run("desktop-disk:elixir", args)
    seconds, state_bytes, rate = ours["step_seconds"], ours["disk_bytes"], ours["disk_duplex_bandwidth"]
    if not state_bytes or not rate:
        raise RunFailed("the plan has no disk, or the profile has no rate for it. Set ELIXIR_DISK_DIR to a real disk")
    yield from trains_within(ours, "desktop-disk", HOST_BYTES)
    allowed, predicted = state_bytes / rate, ours["predicted_step_seconds"]
    yield (
        seconds <= 1.25 * allowed,
        f"a step takes {seconds:.2f} s, against {allowed:.2f} s for {state_bytes / 1e9:.3g} GB "
        f"at {rate / 1e9:.2f} GB/s each way (at most 1.25 times that)",
    )
    yield abs(seconds / predicted - 1) <= 0.15, f"the prediction was {predicted:.2f} s (within 15%)"
    read_bytes, written_bytes = ours["storage_read_bytes"], ours["storage_written_bytes"]
    yield (
        min(read_bytes, written_bytes) >= 0.99 * state_bytes,
        f"Linux counts {read_bytes / 1e9:.3g} GB read from storage and {written_bytes / 1e9:.3g} GB written in a step, "
        "so the page cache does not stand in",
    )


def with_a_quantised_base(args: argparse.Namespace) -> Iterator[Condition]:
    ours = run("qlora:elixir", args)
    yield from trains_within(ours, "qlora")
    print(f"      a step takes {ours['step_seconds']:.2f} s, and {ours['predicted_step_seconds']:.2f} s was predicted")


CLAIMS = {"8bit": with_8bit_state, "disk": with_a_disk, "qlora": with_a_quantised_base}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("claim", choices=CLAIMS)
    add("--toy", action="store_true", help="a tiny model, with the budgets scaled down")
    add("--steps", type=int, help="timed steps (default: the workload's own)")
    add("--hardware", metavar="PATH", help="a profile from `elixir-plan calibrate` (default: measure one)")
    add("--release", type=Path, metavar="FOLDER", help="a checkout of the last release (default: from git)")
    add("--logs", type=Path, default=Path("desktop-logs"), help="folder for each run's output, and results.json")
    add("--timeout", type=float, default=900, help="seconds for each run (default: 900)")
    parser.set_defaults(profile=False)
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    all_hold = True
    try:
        for holds, text in CLAIMS[args.claim](args):
            print(f"{'holds' if holds else 'FAILS'} {text}", flush=True)
            all_hold &= holds
    except RunFailed as failure:
        print(failure, file=sys.stderr)
        return 1
    return int(not (all_hold or args.toy))


if __name__ == "__main__":
    sys.exit(main())
