"""The entry points: they read the options, trace the model and hand over to the solvers."""

import numbers
from typing import Any, get_args

import torch
from torch import nn
from torch.optim import Optimizer

from . import optimizers
from .budgets import HardwareLike, Size, ranks_per_host, resolve_budget, resolve_hardware
from .costs import Cluster
from .errors import ElixirError
from .job import Budget, Job
from .placement import Placement
from .plan import MAX_NPROC, Mode, Plan
from .problem import Problem
from .solve import best_plan, fit, layouts, pinned
from .step import StepFn
from .tracing.tracer import trace_step, untraced
from .units import parse_choice, parse_count

_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "half": "fp16"}
_PRECISIONS |= {"fp32": "fp32", "float32": "fp32"}
OptimizerLike = str | type[Optimizer] | Optimizer


def prepare(
    model: nn.Module,
    inp: Any,
    nproc: int = 1,
    *,
    step_fn: StepFn | None = None,
    optimizer: OptimizerLike = "adamw",
    precision: str | torch.dtype | None = None,
    device_memory: Size = None,
    host_memory: Size = None,
    hardware: HardwareLike = None,
    accumulation: int = 1,
    modes: tuple[Mode, ...] = get_args(Mode),
) -> tuple[Job, Budget]:
    """Check every option first, since tracing takes the time."""
    nproc = parse_count(nproc, "nproc", 1, MAX_NPROC)
    accumulation = parse_count(accumulation, "accumulation", 1, 2**20)
    name = None if precision is None else parse_choice(precision, "precision", _PRECISIONS)
    if step_fn is not None and not callable(step_fn):
        raise ElixirError(f"step_fn must be a function of (model, inp), not {type(step_fn).__name__}")
    spec, profile, notes = optimizers.describe(optimizer), resolve_hardware(hardware), list[str]()
    budget = resolve_budget(profile, hardware is None, nproc, device_memory, host_memory, notes)
    if inp is None and step_fn is None:
        trace = untraced(model, name)
    else:
        trace = trace_step(model, inp, step_fn, name, gpu=profile.kind == "cuda")
    trace.notes += notes
    cluster = Cluster(profile, nproc, ranks_per_host(profile, nproc), spec.state_slots)
    return Job(trace, cluster, spec, name, accumulation, modes), budget


def search(
    model: nn.Module,
    inp: Any,
    nproc: int = 1,
    *,
    step_fn: StepFn | None = None,
    optimizer: OptimizerLike = "adamw",
    precision: str | torch.dtype | None = None,
    device_memory: Size = None,
    host_memory: Size = None,
    hardware: HardwareLike = None,
    accumulation: int = 1,
    solver: str = "ilp",
    time_limit: float = 30.0,
    zero: int | None = None,
    recompute: bool | None = None,
    tensor: Any = 1,
    pipeline: Any = 1,
    microbatches: Any = 1,
) -> Plan:
    """Find the fastest plan that trains `model` on `nproc` devices within the memory budgets.

    Args:
        model: Real or on the meta device. It, its buffers and the random generators are left as found.
        inp: One rank's largest batch: a tensor, a tuple or a mapping.
        step_fn: `step_fn(model, inp)` runs forward and backward, or returns the loss.
        optimizer: A name, class or instance. It sizes the state.
        precision: "bf16" or "fp16" cast weights and float inputs. 16-bit weights get fp32 masters.
        device_memory: Per device, in bytes or as "24GiB" or "80%". Default: what is free.
        host_memory: Likewise, per host.
        hardware: A bundled profile's name, a path or a `Hardware`. Default: this machine.
        accumulation: Backward passes per update to tune for. Any number trains correctly.
        solver: "ilp" or "greedy". The first is never worse.
        time_limit: Seconds after which the ILP keeps the best that it has.
        zero: Pins a ZeRO level. Default: chosen chunk by chunk.
        recompute: False forbids added recomputation.
        tensor, pipeline, microbatches: Only 1 is supported: plans are data-parallel.

    Raises:
        InfeasibleError: No plan fits. It tells the least budget that would.
    """
    for option, value in (("tensor", tensor), ("pipeline", pipeline), ("microbatches", microbatches)):
        if value != 1:
            raise ElixirError(
                f"{option}={value!r} is not supported: plans are data-parallel. Leave it out; "
                "to split a batch, pass a smaller one with accumulation="
            )
    use_ilp = parse_choice(solver, "solver", {"ilp": True, "greedy": False})
    zero = None if zero is None else parse_count(zero, "zero", 0, 3)
    if not isinstance(time_limit, numbers.Real) or not time_limit >= 0:
        raise ElixirError(f"time_limit must be a number of seconds, not {time_limit!r}")
    if recompute not in (None, True, False):
        raise ElixirError(f"recompute must be True, False or None, not {recompute!r}")
    if inp is None and step_fn is None:
        raise ElixirError("search needs a sample batch as inp, to know the size of the activations")
    job, budget = prepare(
        model,
        inp,
        nproc,
        step_fn=step_fn,
        optimizer=optimizer,
        precision=precision,
        device_memory=device_memory,
        host_memory=host_memory,
        hardware=hardware,
        accumulation=accumulation,
        modes=get_args(Mode) if recompute in (None, True) else ("keep", "offload"),
    )
    return best_plan(job, budget, zero, use_ilp, time_limit)


def simple_search(
    model: nn.Module,
    nproc: int = 1,
    *,
    shard_device: torch.device | str | None = None,
    prefetch: bool = False,
    verbose: bool = False,
    inp: Any = None,
    step_fn: StepFn | None = None,
    optimizer: OptimizerLike = "adamw",
    precision: str | torch.dtype | None = None,
    hardware: HardwareLike = None,
) -> Plan:
    """The hand-placed baseline: ZeRO level 3 in even chunks, with every shard on `shard_device`.

    Shards go to the host if `shard_device` is "host", or is the CPU while the plan is for a GPU. Without `inp`,
    weights are taken to be used in the order of their registration.
    """
    where = "device" if shard_device is None else str(shard_device).partition(":")[0]
    where = parse_choice(where, "shard_device", {name: name for name in ("device", "cuda", "host", "cpu")})
    job, budget = prepare(
        model,
        inp,
        nproc,
        step_fn=step_fn,
        optimizer=optimizer,
        precision=precision,
        hardware=hardware,
        modes=("keep",),
    )
    on_host = where == "host" or (where == "cpu" and job.cluster.hardware.kind == "cuda")
    placement = Placement(3, "host", "host", "host", "host") if on_host else Placement(3)
    _, problem, choice = fit([Problem(job, next(layouts(job)), int(prefetch), pinned(placement))], budget, 3)
    plan = problem.plan(choice, budget)
    if verbose:
        print(plan)
    return plan
