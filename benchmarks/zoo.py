"""Trains small versions of many architectures under their tightest plan, compares with DDP, and prints one table.

python benchmarks/zoo.py [NAME ...] [--nproc 2] [--precision bf16]
python benchmarks/zoo.py --trace        # No training: plan each for an H100, from real and from meta weights.
"""

import argparse
import sys
import traceback

import torch.distributed as dist

from elixir_planner import ElixirError, search
from elixir_planner.cli.model_loader import weights_on_meta
from elixir_planner.utils.units import format_bytes
from elixir_runtime import check, init_distributed, seed_all
from elixir_runtime.cli.launch import is_rank, launch
from elixir_runtime.verify.check import CheckReport
from zoo_models import ZOO

STEPS = 3
PASSED = ("matches", "same plan")
Row = tuple[str, ...]


def train(name: str, precision: str | None = None) -> CheckReport:
    """Every rank starts from other weights, and has other data in every step."""
    seed_all(dist.get_rank())
    model, inp = ZOO[name].build()
    batches = [inp] + [ZOO[name].build()[1] for _ in range(STEPS - 1)]
    return check(model, inp, batches=batches, steps=STEPS, precision=precision, solver="greedy")


def plans_agree(name: str) -> bool:
    """Whether real and meta weights give the same 16-bit plan for a GPU, which need not be here."""
    options = {"hardware": "h100", "precision": ZOO[name].half, "solver": "greedy"}
    seed_all(0)
    model, inp = ZOO[name].build()
    with weights_on_meta():
        meta, _ = ZOO[name].build()
    return search(model, inp, 2, **options) == search(meta, inp, 2, **options)


def _training_row(name: str, precision: str | None) -> Row:
    report = train(name, precision)
    chunks = report.plan.chunks
    return (
        "matches",
        f"{sum(member.numel for chunk in chunks for member in chunk.members):,}",
        format_bytes(report.plan.device_budget_bytes),
        f"{sum(chunk.placement.weights == 'host' for chunk in chunks)}/{len(chunks)}",
        f"{sum(block.mode != 'keep' for block in report.plan.blocks)}/{len(report.plan.blocks)}",
        *(f"{gap:.0e}" if (gap := report.gaps[kind]) else "0" for kind in ("gradient", "weight")),
    )


def _tracing_row(name: str, precision: str | None) -> Row:
    return "same plan" if plans_agree(name) else "OTHER PLAN", ZOO[name].half


def _table(rows: list[Row]) -> str:
    """In Markdown, as docs/zoo.md has it."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], tuple("-" * width for width in widths), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(ZOO)}")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--precision", choices=["bf16", "fp16"])
    parser.add_argument("--trace", action="store_true")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in ZOO]:
        parser.error(f"there is no {unknown[0]} in the zoo")
    if not args.trace and not is_rank():
        return launch(args.nproc, sys.argv)
    if args.trace:
        row_of, columns = _tracing_row, ("Precision",)
    else:
        init_distributed()
        row_of, columns = _training_row, ("Parameters", "Budget", "Chunks", "Blocks", "Gradient", "Weight")
    speaks = args.trace or dist.get_rank() == 0
    rows = []
    for name in args.names or ZOO:
        try:
            row = row_of(name, args.precision)
        except ElixirError:
            traceback.print_exc()
            row = ("FAILS", *[""] * len(columns))
        rows.append((name, ZOO[name].family, ZOO[name].library, *row))
        if speaks:
            print(f"{name}: {row[0]}", file=sys.stderr, flush=True)
    passed = sum(row[3] in PASSED for row in rows)
    if speaks:
        print(_table([("Model", "Family", "From", "Result", *columns), *rows]))
        print(f"{passed} of {len(rows)} pass", flush=True)
    if not args.trace:
        dist.barrier()  # A rank that exits with a failure ends the others, so the table must be out.
        dist.destroy_process_group()
    return int(passed < len(rows))


if __name__ == "__main__":
    sys.exit(main())
