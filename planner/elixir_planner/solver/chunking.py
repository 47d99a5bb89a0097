"""Cuts the weights into chunks, and then the step into segments.

A chunk is a flat buffer of weights that are first used at about the same time. A segment is a stretch of the step
that needs the same chunks throughout, and is made of one or more operator ranges.
"""

from collections import Counter, defaultdict

from elixir_planner.modeling.weights import Weight
from elixir_planner.plan.schema import Chunk, Member, Phase
from elixir_planner.plan.storage import Storage
from elixir_planner.tracing.ir import Trace
from elixir_planner.utils.dtypes import dtype_name
from elixir_planner.utils.units import round_up

from .op_ranges import OpRange
from .workload import TracedWorkload


def cut_chunks(workload: TracedWorkload, target_bytes: int) -> list[Chunk]:
    """Fill chunks in first-use order, per dtype, trainability and storage.

    Weights first used in one range stay together unless they are a large fraction of the model, since a segment
    needs them all at once anyway. Chunks differ in size, and none is padded beyond its alignment.
    """
    weights, nproc = workload.trace.weights, workload.cluster.nproc
    storages = [workload.optimizer.storage_of(weight) for weight in weights]
    groups: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    placed: set[int] = set()
    total_bytes = sum(weight.size_bytes for weight in weights)
    for op_range in workload.op_ranges:
        fresh: dict[object, list[int]] = defaultdict(list)
        for index in sorted(op_range.uses - placed):
            fresh[weights[index].dtype, weights[index].trainable, storages[index]].append(index)
        placed |= op_range.uses
        for kind, indices in fresh.items():
            sizes = [weights[index].size_bytes for index in indices]
            together = sum(sizes) <= max(2 * target_bytes, total_bytes // 12)
            for unit, size in (
                [(indices, sum(sizes))] if together else [([i], s) for i, s in zip(indices, sizes, strict=True)]
            ):
                members, filled = filling.get(kind, ([], 0))
                # A sliver, such as a final norm, is not worth a chunk of its own.
                if not members or (filled + size > target_bytes and min(filled, size) * 64 > target_bytes):
                    groups.append(members := [])
                    filled = 0
                members.extend(unit)
                filling[kind] = members, filled + size
    return [_chunk([weights[index] for index in group], storages[group[0]], nproc) for group in groups]


def _chunk(weights: list[Weight], storage: Storage, nproc: int) -> Chunk:
    members, end = [], 0
    for weight in weights:
        members.append(Member(weight.name, weight.shape, end))
        end = round_up(end + members[-1].numel, storage.align_numel)
    numel = round_up(max(end, 1), nproc * storage.align_numel)
    return Chunk(dtype_name(weights[0].dtype), weights[0].trainable, numel, tuple(members), storage=storage)


def cut_segments(
    trace: Trace, op_ranges: list[OpRange], chunks: list[Chunk]
) -> list[tuple[Phase, bool, list[OpRange]]]:
    """Merge neighbouring ranges that need the same chunks, and passes that need none into their neighbours.

    A segment keeps the block of its first range, if the pass comes to that block only once.
    """
    stays = Counter((op_range.pass_index, op_range.block) for op_range in op_ranges)
    chunk_of = {member.name: index for index, chunk in enumerate(chunks) for member in chunk.members}
    passes: dict[int, list[OpRange]] = defaultdict(list)
    last: OpRange | None = None
    leading = OpRange(0, None, 0)
    for op_range in op_ranges:
        uses = {chunk_of[trace.weights[index].name] for index in op_range.uses}
        grads = {chunk_of[trace.weights[index].name] for index in op_range.grads}
        if uses or grads:
            if last is None or last.pass_index != op_range.pass_index or uses | grads != last.uses | last.grads:
                block = op_range.block if stays[op_range.pass_index, op_range.block] == 1 else None
                passes[op_range.pass_index].append(last := OpRange(op_range.pass_index, block, op_range.start))
            last.uses |= uses
            last.grads |= grads
            for (block, index), seconds in op_range.replays.items():
                last.replays[block, chunk_of[trace.weights[index].name]] += seconds
        (last or leading).absorb(op_range)
    next(iter(passes.values()))[0].absorb(leading)
    return [(*trace.passes[index], segments) for index, segments in passes.items()]
