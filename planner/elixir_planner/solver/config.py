"""The arguments of `search`, read and checked. That comes first, since tracing takes the time."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any, get_args

from elixir_planner.cost.chunk_cost import Cluster
from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe.describe import describe
from elixir_planner.plan.limits import MAX_ACCUMULATION, MAX_NPROC
from elixir_planner.plan.schema import Mode
from elixir_planner.tracing.ir import Trace
from elixir_planner.tracing.tracer import trace_step, untraced
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.units import parse_choice, parse_count

from .budget import Budget, Size, ranks_per_host, resolve_budget, resolve_hardware
from .mesh_config import read_mesh_options
from .workload import TracedWorkload

_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "half": "fp16"}
_PRECISIONS |= {"fp32": "fp32", "float32": "fp32"}


class SearchConfig:
    def __init__(self, given: Mapping[str, Any]) -> None:
        """`given` has every parameter of `search`."""
        self.model, self.inp, self.step_fn = given["model"], given["inp"], given["step_fn"]
        self.input_shapes = tuple(tuple(tensor.shape) for tensor in tensors_in(self.inp))
        self.nproc = parse_count(given["nproc"], "nproc", 1, MAX_NPROC)
        self.mesh = read_mesh_options(given)
        most = MAX_ACCUMULATION // self.mesh.microbatches
        self.accumulation = parse_count(given["accumulation"], "accumulation", 1, most)
        precision, zero, recompute = given["precision"], given["zero"], given["recompute"]
        self.precision = None if precision is None else parse_choice(precision, "precision", _PRECISIONS)
        self.zero = None if zero is None else parse_count(zero, "zero", 0, 3)
        self.use_ilp = parse_choice(given["solver"], "solver", {"ilp": True, "greedy": False})
        self.time_limit: float = given["time_limit"]
        if not isinstance(given["time_limit"], numbers.Real) or not self.time_limit >= 0:
            raise ElixirError(f"time_limit must be a number of seconds, not {self.time_limit!r}")
        if recompute not in (None, True, False):
            raise ElixirError(f"recompute must be True, False or None, not {recompute!r}")
        self.modes: tuple[Mode, ...] = get_args(Mode) if recompute in (None, True) else ("keep", "offload")
        if self.step_fn is not None and not callable(self.step_fn):
            raise ElixirError(f"step_fn must be a function of (model, inp), not {type(self.step_fn).__name__}")
        self.optimizer, self.hardware = describe(given["optimizer"]), resolve_hardware(given["hardware"])
        self._is_local, self._host_memory, self.notes = given["hardware"] is None, given["host_memory"], list[str]()
        self.budget = self.budget_for(self.nproc, given["device_memory"], self.notes)

    def budget_for(self, nproc: int, device_memory: Size, notes: list[str] | None = None) -> Budget:
        notes = [] if notes is None else notes
        return resolve_budget(self.hardware, self._is_local, nproc, device_memory, self._host_memory, notes)

    @functools.cached_property
    def trace(self) -> Trace:
        """Of the whole model on the whole batch."""
        if self.inp is None and self.step_fn is None:
            trace = untraced(self.model, self.precision)
        else:
            trace = trace_step(self.model, self.inp, self.step_fn, self.precision, gpu=self.hardware.kind == "cuda")
        trace.notes += self.notes
        return trace

    def workload(self, nproc: int) -> TracedWorkload:
        """With no mesh: every rank is data-parallel."""
        cluster = Cluster(self.hardware, nproc, ranks_per_host(self.hardware, nproc), self.optimizer.state_slots)
        return TracedWorkload(self.trace, cluster, self.optimizer, self.precision, self.accumulation, self.modes)
