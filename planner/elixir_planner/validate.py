"""Checks that a plan is safe to run, whether a search made it or a person edited it."""

from .errors import ElixirError
from .placement import ALIGN_BYTES, ALIGN_NUMEL, STAGING_LANES, dtype_named
from .plan import MAX_CHUNKS, MAX_NPROC, Action, Chunk, Pass, Plan
from .units import format_bytes


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ElixirError(f"the plan is inconsistent: {problem}")


def validate(plan: Plan) -> None:
    _require(1 <= plan.nproc <= MAX_NPROC, f"nproc must be from 1 to {MAX_NPROC:,}, not {plan.nproc}")
    _require(1 <= plan.ranks_per_host <= plan.nproc, "ranks_per_host must be from 1 to nproc")
    _require(len(plan.chunks) <= MAX_CHUNKS, f"it has more than the limit of {MAX_CHUNKS:,} chunks")
    _require(plan.accumulation >= 1, "accumulation must be at least 1")
    _require(plan.tile_numel and plan.tile_numel % ALIGN_NUMEL == 0, f"tile_numel is no multiple of {ALIGN_NUMEL}")
    names = [member.name for chunk in plan.chunks for member in chunk.members]
    _require(len(set(names)) == len(names), "a parameter is listed twice")
    for index, chunk in enumerate(plan.chunks):
        _check_chunk(plan, index, chunk)
    _check_memory(plan)
    replay = _Replay(plan)
    for each in plan.passes:
        replay.run(each)
    _require(not replay.weights, "a fetched chunk is never released")
    _require(len(replay.fetched) == len(plan.chunks), "a chunk is never fetched")


def _check_chunk(plan: Plan, index: int, chunk: Chunk) -> None:
    dtype = dtype_named(chunk.dtype)
    _require(chunk.members, f"chunk {index} is empty")
    _require(dtype.is_floating_point or dtype.is_complex or not chunk.trainable, f"chunk {index} trains integers")
    _require(
        chunk.numel and chunk.numel % (plan.nproc * ALIGN_NUMEL) == 0,
        f"chunk {index} does not split into nproc={plan.nproc} aligned shards",
    )
    end = 0
    for member in chunk.members:
        _require(member.offset >= end and member.offset % ALIGN_NUMEL == 0, f"{member.name} is misplaced")
        end = member.offset + member.numel
    _require(end <= chunk.numel, f"chunk {index} is too small for its parameters")
    staged = chunk.footprint(plan.nproc, plan.optimizer.state_slots).staged_element_bytes
    _require(staged * plan.tile_numel * STAGING_LANES <= plan.staging_bytes, f"chunk {index} needs more staging")


def _check_memory(plan: Plan) -> None:
    prints = [chunk.footprint(plan.nproc, plan.optimizer.state_slots) for chunk in plan.chunks]
    device = sum(each.device_bytes for each in prints) + plan.buffer_bytes + plan.staging_bytes
    device += plan.weight_cache_bytes + plan.grad_cache_bytes + max(plan.predicted.activation_bytes, default=0)
    host = sum(each.host_bytes for each in prints) + sum(block.host_bytes for block in plan.blocks)
    _require(device == plan.predicted.device_bytes, f"it needs {format_bytes(device)} per device, not as predicted")
    _require(host * plan.ranks_per_host <= plan.predicted.host_bytes, "it needs more host memory than predicted")
    _require(device + plan.predicted.reserve_bytes <= plan.device_budget_bytes, "it exceeds its device budget")
    _require(plan.predicted.host_bytes <= plan.host_budget_bytes, "it exceeds its host budget")


class _Replay:
    """Follows which chunks are present, and where, through the schedule."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.weights: dict[int, range] = {}
        self.grads: dict[int, range] = {}
        self.fetched: set[int] = set()

    def run(self, each: Pass) -> None:
        computed = [action.index for action in each.actions if action.kind == "compute"]
        _require(computed == list(range(len(each.stages))), "the stages are not computed once each, in order")
        for action in each.actions:
            if action.kind == "compute":
                stage = each.stages[action.index]
                _require(self.weights.keys() >= set(stage.uses), f"stage {action.index} uses an absent chunk")
                _require(self.grads.keys() >= set(stage.grads), f"stage {action.index} has no gradient buffer")
            else:
                _require(action.index < len(self.plan.chunks), f"there is no chunk {action.index}")
                self._move(action, each)
        _require(not self.grads, "a gradient is never reduced")

    def _move(self, action: Action, each: Pass) -> None:
        plan, chunk = self.plan, self.plan.chunks[action.index]
        if action.kind == "fetch":
            self.fetched.add(action.index)
            self._place(action, self.weights, chunk.placement.caches_weights(plan.nproc), plan.weight_cache_bytes)
        elif action.kind == "open":
            _require(
                chunk.trainable and each.phase == "backward",
                f"chunk {action.index} can have no gradient here",
            )
            self._place(action, self.grads, chunk.placement.caches_grads(plan.nproc), plan.grad_cache_bytes)
        else:
            present = self.weights if action.kind == "release" else self.grads
            _require(present.pop(action.index, None) is not None, f"{action.kind} of absent chunk {action.index}")

    def _place(self, action: Action, present: dict[int, range], cached: bool, cache_bytes: int) -> None:
        what = f"the {action.kind} of chunk {action.index}"
        _require(action.index not in present, f"{what} is repeated")
        span = range(0)
        if cached:
            span = range(action.offset_bytes, action.offset_bytes + self.plan.chunks[action.index].size_bytes)
            _require(span.start % ALIGN_BYTES == 0 and span.stop <= cache_bytes, f"{what} does not fit its cache")
            clash = any(span.start < other.stop and other.start < span.stop for other in present.values())
            _require(not clash, f"{what} overwrites a chunk in use")
        present[action.index] = span
