"""Plans each mesh that the options allow, and keeps the one that trains the most samples in a second.

For one mesh, it chooses the tensor splits and the pipeline's partition, traces one rank of each stage, and runs the
data-parallel search on that trace. A mesh is dropped as soon as a lower bound on its time shows that it cannot win.
"""

import functools
import math
from dataclasses import replace

from elixir_planner.cost.other_hosts import with_step_range
from elixir_planner.errors import ElixirError, InfeasibleError
from elixir_planner.modeling.input_casts import InputCasts
from elixir_planner.modeling.microbatch import microbatches_of
from elixir_planner.modeling.quantized.packing import quantized_layers
from elixir_planner.modeling.step import cast_dtype
from elixir_planner.modeling.weights import weights_of
from elixir_planner.plan import Plan
from elixir_planner.plan.mesh import Candidate, Grid, Mesh, Replica, WeightSplit
from elixir_planner.solver.budget import Budget
from elixir_planner.solver.config import SearchConfig
from elixir_planner.solver.driver import best_plan
from elixir_planner.solver.early_updates import with_early_updates
from elixir_planner.solver.tiling import TilingSearch, is_short_of_memory
from elixir_planner.tracing.op_cost import seconds_of
from elixir_planner.utils.log import log_time, logger
from elixir_planner.utils.pytree import tensors_in

from .cost import MeshCostModel
from .dataflow import record_dataflow
from .local_trace import LocalTrace, trace_local
from .observe import Step
from .pp_partition import Partition, Partitioner
from .tp_plan import choose_splits, match_overrides

_Layout = tuple[tuple[WeightSplit, ...], tuple[Replica, ...]]


class _Slower(Exception):
    """A mesh cannot beat the best so far. Its step takes at least `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class MeshSearch:
    """The search for one config. It keeps its traces, so `best_plan` is quick for another rank count or budget."""

    def __init__(self, config: SearchConfig) -> None:
        self.config = config
        self._tiling = TilingSearch(config)
        self._overrides = config.mesh.overrides
        self._layouts: dict[tuple[int, int], _Layout] = {(1, 1): ((), ())}
        self._traces: dict[object, LocalTrace] = {}

    @functools.cached_property
    def _step(self) -> Step:
        config = self.config
        weights_of(config.model, None)
        if quantized_layers(config.model):
            raise ElixirError("a quantised model cannot have a mesh. Leave out tensor=, pipeline= and microbatches=")
        inp = microbatches_of(config.inp, config.mesh.microbatches)[0]
        casts = InputCasts(config.precision)
        if any(cast_dtype(tensor, config.precision).itemsize < tensor.element_size() for tensor in tensors_in(inp)):
            casts = config.trace.input_casts
        return Step(config.model, inp, config.step_fn, config.precision, config.hardware.traced_capability, casts)

    @functools.cached_property
    def _partitioner(self) -> Partitioner:
        with log_time("recording the dataflow"):
            return Partitioner(self.config.model, record_dataflow(self._step), self.config.hardware)

    def best_plan(self, nproc: int, budget: Budget, use_ilp: bool) -> Plan:
        plan = replace(self._fastest(nproc, budget, use_ilp), train_step=self.config.train_step)
        return with_step_range(with_early_updates(plan) if plan.train_step and plan.mesh is None else plan)

    def _fastest(self, nproc: int, budget: Budget, use_ilp: bool) -> Plan:
        config = self.config
        grids = config.mesh.grids(nproc, config.ranks_per_host(nproc))
        if self._overrides or not config.mesh.is_plain:
            match_overrides(self._step.model, self._overrides)
        if len(grids) == 1:
            return self._plan(grids[0], budget, use_ilp)
        plan, grid, candidates = self._compare(grids, budget)
        if use_ilp:
            plan = min(self._plan(grid, budget, True), plan, key=lambda each: each.predicted.step_seconds)
        chosen = Candidate(grid, "simulated", plan.predicted.step_seconds)
        return replace(plan, candidates=tuple(chosen if each.grid == grid else each for each in candidates))

    def _compare(self, grids: list[Grid], budget: Budget) -> tuple[Plan, Grid, list[Candidate]]:
        """Plan the meshes with the greedy solver, the one with the lowest bound first.

        Each data rank has a batch of its own, so meshes are compared by step time divided by data ranks. A bound is
        rough at first: it leaves out the tensor collectives, which need another trace. They are added when the mesh
        first comes up.
        """
        bounds = {grid: self._bound(grid, budget, (1, 1)) for grid in grids}
        rough = {grid for grid in grids if grid.tensor != (1, 1)}
        best, least = None, math.inf
        found: dict[Grid, Candidate] = {}
        refusals: list[ElixirError] = []
        while bounds:
            grid = min(bounds, key=lambda grid: (float(f"{bounds[grid] / grid.data:.6g}"), -grid.data))
            bound = bounds.pop(grid)
            try:
                if bound >= least * grid.data:
                    raise _Slower(bound)
                if grid in rough:
                    rough.remove(grid)
                    bounds[grid] = self._bound(grid, budget, grid.tensor)
                    continue
                plan = self._plan(grid, budget, False, least * grid.data)
            except _Slower as slower:
                found[grid] = Candidate(grid, "bounded", slower.seconds)
            except ElixirError as error:
                found[grid] = Candidate(
                    grid, "does not fit" if isinstance(error, InfeasibleError) else "cannot be made"
                )
                refusals.append(error.with_traceback(None))
            else:
                found[grid] = Candidate(grid, "simulated", plan.predicted.step_seconds)
                if plan.predicted.step_seconds < least * grid.data:
                    best, least = (plan, grid), plan.predicted.step_seconds / grid.data
            logger.info("mesh of %s: %s", grid, found[grid].verdict)
        if best is None:
            raise min(refusals, key=lambda error: getattr(error, "min_device_bytes", math.inf))
        return *best, [found[grid] for grid in grids]

    def _bound(self, grid: Grid, budget: Budget, tensor: tuple[int, int]) -> float:
        """A lower bound on the step time, from a trace that is split over `tensor` and has no pipeline.

        It assumes perfectly even stages, and that one micro-batch's compute hides the data ranks' traffic.
        """
        config, count = self.config, self.config.mesh.microbatches
        mesh, local = self._trace(Grid(1, grid.nproc // math.prod(tensor), *tensor), None, 0)
        MeshCostModel(config, mesh, budget).add_waits(local)
        parts = grid.stages * math.prod(grid.tensor) / math.prod(tensor)
        compute = sum(seconds_of(op, config.hardware) for op in local.trace.ops) / parts
        trained_bytes = int(sum(weight.size_bytes for weight in local.trace.weights if weight.trainable) / parts)
        network = 2 * MeshCostModel(config, Mesh(grid), budget).cluster("data").collective_seconds(trained_bytes)
        return config.accumulation * (count + grid.stages - 1) * compute + max(network - compute, 0.0)

    def _trace(self, grid: Grid, partition: Partition | None, stage: int) -> tuple[Mesh, LocalTrace]:
        mesh, key = self._mesh(grid, partition), (grid.tensor, partition, stage)
        if key not in self._traces:
            self._traces[key] = trace_local(self._step, mesh, partition, stage)
        return mesh, self._traces[key]

    def _mesh(self, grid: Grid, partition: Partition | None) -> Mesh:
        options = self.config.mesh
        if grid.tensor not in self._layouts:
            self._layouts[grid.tensor] = choose_splits(self._step, grid.tensor, self._overrides)
        cuts = (partition.units, partition.boundaries) if partition else ((), ())
        return Mesh(grid, options.microbatches, options.schedule_for(grid.stages), *self._layouts[grid.tensor], *cuts)

    def _plan(self, grid: Grid, budget: Budget, use_ilp: bool, limit_seconds: float = math.inf) -> Plan:
        """Plan one mesh. A second partition is tried only if the first is short of memory."""
        config = self.config
        if grid.data == grid.nproc and config.mesh.microbatches == 1:
            return self._tiling.best_plan(grid.nproc, budget, use_ilp)
        if grid.data < grid.nproc and config.optimizer.scratch_bytes:
            raise ElixirError(
                f"{config.optimizer.name} needs whole parameters, which no rank of a mesh of {grid} has. "
                "Search without tensor= and pipeline=, or use an element-wise optimizer such as AdamW"
            )
        partitions: list[Partition | None] = [None]
        if grid.stages > 1:
            uncut = Mesh(grid, config.mesh.microbatches, config.mesh.schedule_for(grid.stages))
            in_flight = [uncut.in_flight(stage) for stage in range(grid.stages)]
            partitions = [*self._partitioner.partitions(in_flight, 1 / math.prod(grid.tensor))]
        plans, refusals = list[Plan](), list[Exception]()
        for partition in partitions:
            try:
                plans.append(self._plan_stages(grid, partition, budget, use_ilp, limit_seconds))
            except (InfeasibleError, _Slower) as refusal:
                refusals.append(refusal)
                continue
            if not any(map(is_short_of_memory, plans[-1].local_plans)):
                break
        if not plans:
            raise min(refusals, key=lambda refusal: getattr(refusal, "min_device_bytes", 0))
        return min(plans, key=lambda plan: plan.predicted.step_seconds)

    def _plan_stages(
        self, grid: Grid, partition: Partition | None, budget: Budget, use_ilp: bool, limit: float
    ) -> Plan:
        """Plan each pipeline stage, and give up once the step must take `limit` seconds or more.

        The first stage has the most activations and the last has the loss. They are the likeliest to show that a mesh
        loses, so they go first.
        """
        config, plans, refusals = self.config, dict[int, Plan](), dict[int, InfeasibleError]()
        for stage in dict.fromkeys((0, *reversed(range(grid.stages)))):
            mesh, local = self._trace(grid, partition, stage)
            cost_model = MeshCostModel(config, mesh, budget)
            workload, time_limit = cost_model.workload(local, stage), config.time_limit / grid.stages
            try:
                plans[stage] = best_plan(
                    workload, cost_model.local_budget, config.zero, use_ilp and not refusals, time_limit
                )
            except InfeasibleError as refusal:
                refusals[stage] = refusal
                if limit < math.inf:  # Another mesh fits, so nobody will ask how much this one needs.
                    break
                continue
            if limit < math.inf and (seconds := cost_model.pipeline_seconds([*plans.values()])) >= limit:
                raise _Slower(seconds)
        if refusals:
            stage = max(refusals, key=lambda stage: refusals[stage].min_device_bytes)
            where = f"on a mesh of {grid}, for stage {stage}" if grid.stages > 1 else f"on a mesh of {grid}"
            hint = "\n- more microbatches, a larger mesh, or schedule='1f1b'"
            text = f"{where}, with host memory counted per rank, {refusals[stage]}{hint}"
            needs = [refusal.min_host_bytes for refusal in refusals.values()]
            host_bytes = (
                None if None in needs else max(filter(None, needs), default=0) * config.ranks_per_host(grid.nproc)
            )
            fits_host = all(refusal.fits_host for refusal in refusals.values())
            raise InfeasibleError(text, refusals[stage].min_device_bytes, fits_host, host_bytes)
        return cost_model.plan([plans[stage] for stage in range(grid.stages)])
