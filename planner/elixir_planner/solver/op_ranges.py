"""Groups the traced operators into ranges, and works out what each block's modes would add to them.

An operator range is one stay in a block, or a stretch outside the blocks around one use of weights. Ranges depend
only on the trace. Once the chunks are known, `chunking` merges neighbouring ranges into the plan's segments.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from elixir_planner.cost.activation_memory import Activations
from elixir_planner.plan.hardware import Hardware
from elixir_planner.plan.schema import Mode
from elixir_planner.tracing.ir import Trace
from elixir_planner.tracing.op_cost import launch_seconds_of, seconds_of

# The host's work for a block's mode, in operator launches.
_CHECKPOINT_LAUNCHES = 20.0  # For the block in forward, and twice as much in backward.
_HOOK_LAUNCHES = 1.7  # Likewise, for each tensor that it would have saved.
_RECORD_LAUNCHES, _REWIND_LAUNCHES = 60.0, 20.0  # Noting the block's state in forward, and putting it back in backward.
_MOVE_LAUNCHES = 12.0  # For each offloaded tensor, each way.
_REPLAY_LAUNCHES = 12.0  # For each weight that is used again, if the runtime intercepts its uses.
# In a group, no state is rewound. The figure for each weight includes that work, which for a lent one is most of it.
_GROUP_CHECKPOINT_LAUNCHES, _GROUP_LOAN_LAUNCHES = 10.0, 2.0


@dataclass
class Extra:
    """What a block's mode adds to a range of operators."""

    seconds: float = 0.0
    launch_seconds: float = 0.0
    moved_bytes: int = 0
    stall_seconds: float = 0.0  # The part of `seconds` that is a wait for the transfer.


@dataclass
class OpRange:
    """Consecutive operators, from tick `start`.

    `uses`, `grads` and `replays` hold the numbers of weights. In the merged ranges that `cut_segments` returns, they
    hold the numbers of chunks. `replays` has the host's seconds that arise only if a block is recomputed and the
    runtime also intercepts the uses of a weight.
    """

    pass_index: int
    block: str | None
    start: int
    uses: set[int] = field(default_factory=set)
    grads: set[int] = field(default_factory=set)
    seconds: float = 0.0
    launch_seconds: float = 0.0
    extras: list[tuple[str, Mode, Extra]] = field(default_factory=list)
    replays: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))

    def absorb(self, other: "OpRange") -> None:
        self.seconds += other.seconds
        self.launch_seconds += other.launch_seconds
        self.extras += other.extras


def op_ranges_of(
    trace: Trace, owners: list[str | None], activations: Activations, hardware: Hardware, is_grouped: bool
) -> list[OpRange]:
    """One range for each stay in a block, and outside blocks one for each operator that touches a weight.

    A group's micro-batches take turns only at blocks, so for them all that lies between two blocks is one range.
    """
    op_ranges: list[OpRange] = []
    at: list[OpRange] = []
    borrowed = _borrowed_weights(trace, owners)
    for tick, op in enumerate(trace.ops):
        block, last = owners[op.call], op_ranges[-1] if op_ranges else None
        touches_more = block is None and last and (op.uses or op.grads) and (last.uses or last.grads)
        is_elsewhere = last is None or (last.block, last.pass_index) != (block, op.pass_index)
        if last is None or is_elsewhere or (touches_more and not is_grouped):
            op_ranges.append(last := OpRange(op.pass_index, block, tick))
        # The model's own checkpoint calls a block again in backward.
        if trace.passes[op.pass_index][0] == "forward" or trace.calls[op.call].in_backward:
            last.uses.update(borrowed.get(block, ()))
        last.uses.update(op.uses)
        last.grads.update(op.grads)
        last.seconds += seconds_of(op, hardware)
        last.launch_seconds += launch_seconds_of(op, trace.passes[op.pass_index][0], hardware)
        at.append(last)
    checkpoint_launches = _GROUP_CHECKPOINT_LAUNCHES if is_grouped else _CHECKPOINT_LAUNCHES
    for position, run in enumerate(activations.runs):
        if len(activations.modes.get(run.block, ())) < 2 or not run.saves:
            continue
        call = trace.calls[run.call]
        forward, backward = at[call.start], at[min(run.needed, len(at) - 1)]
        # Recomputation stops as soon as the last saved tensor exists again.
        replayed = trace.ops[call.start : max(save.packed for save in run.saves)]
        weights = {index for op in trace.ops[call.start : call.stop] for index in op.uses}
        backward.uses |= weights | borrowed.get(run.block, set())
        is_lent = is_grouped and run.block in trace.plain_weight_blocks
        replay_launches = _GROUP_LOAN_LAUNCHES if is_lent else _REPLAY_LAUNCHES
        backward.replays.update({(run.block, index): replay_launches * hardware.launch_seconds for index in weights})
        following = activations.runs[position + 1] if position + 1 < len(activations.runs) else None
        cover = at[min(trace.calls[following.call].start, len(at) - 1)].seconds if following else 0.0
        for mode, cost in activations.modes[run.block].items():
            moved = cost.moved_bytes.get(run.call, 0)
            # A transfer hides behind the neighbouring block, whose backward takes about twice its forward.
            out = Extra(max(moved / hardware.download_bandwidth - cover, 0.0), 0.0, moved)
            back = Extra(max(moved / hardware.upload_bandwidth - 2 * cover, 0.0), 0.0, moved)
            out.stall_seconds, back.stall_seconds = out.seconds, back.seconds
            back.seconds += 2 * moved / hardware.memory_bandwidth
            tensors = len(call.inputs) if "recompute" in mode else len(run.saves)
            if moved:
                out.launch_seconds = back.launch_seconds = _MOVE_LAUNCHES * tensors * hardware.launch_seconds
            if "recompute" in mode:
                hooks = (checkpoint_launches + _HOOK_LAUNCHES * len(run.saves)) * hardware.launch_seconds
                out.launch_seconds += hooks
                if not is_grouped:
                    out.launch_seconds += _RECORD_LAUNCHES * hardware.launch_seconds
                    back.launch_seconds += _REWIND_LAUNCHES * hardware.launch_seconds
                back.seconds += sum(seconds_of(op, hardware) for op in replayed)
                back.launch_seconds += 2 * hooks + sum(launch_seconds_of(op, "forward", hardware) for op in replayed)
            forward.extras.append((run.block, mode, out))
            backward.extras.append((run.block, mode, back))
    _adopt_unused(trace, op_ranges)
    return op_ranges


def _borrowed_weights(trace: Trace, owners: list[str | None]) -> dict[str | None, set[int]]:
    """A block with plain weights takes loans of all of them for each call, even of an adapter that is switched off."""
    borrowed: dict[str | None, set[int]] = {block: set() for block in trace.plain_weight_blocks}
    for index, weight in enumerate(trace.weights):
        for holder in accumulate(weight.name.split("."), "{}.{}".format):
            borrowed.get(holder, set()).add(index)
    for op in trace.ops:  # A tied weight has the name of only one of its holders.
        borrowed.get(owners[op.call], set()).update(op.uses)
    return borrowed


def _adopt_unused(trace: Trace, op_ranges: list[OpRange]) -> None:
    """A weight that the trace never saw, or saw no gradient for, is expected where its neighbour is used."""
    visits: dict[int, list[OpRange]] = defaultdict(list)
    for op_range in op_ranges:
        for index in op_range.uses | op_range.grads:
            visits[index].append(op_range)
    if not visits:
        visits[0] = op_ranges[:1]
        op_ranges[0].uses.add(0)
    used = {index for op_range in op_ranges for index in op_range.uses}
    graded = {index for op_range in op_ranges for index in op_range.grads}
    backward = [op_range for op_range in op_ranges if trace.passes[op_range.pass_index][0] == "backward"]
    neighbour = min(visits)
    for index, weight in enumerate(trace.weights):
        neighbour = index if index in visits else neighbour
        if index not in used:
            for op_range in visits[neighbour]:
                op_range.uses.add(index)
        if weight.trainable and index not in graded and backward:
            nearby = [s for s in visits[neighbour] if trace.passes[s.pass_index][0] == "backward"]
            (nearby or backward)[-1].grads.add(index)
