"""Chooses the chunks whose update `train_step` starts during backward, when the step does not clip.

Backward finishes the last layers first, and the next forward pass needs the first layers first. So the chunks that
backward finishes first are updated early, as many as the simulator finds best, and the others in their usual order.
"""

from dataclasses import replace

from elixir_planner.cost.simulator import Stopwatch, step_costs_of, step_seconds
from elixir_planner.plan import Plan
from elixir_planner.plan.schema import Action, Pass

_MAX_TRIALS = 32
_MIN_GAIN = 0.01


def _candidates(plan: Plan) -> list[tuple[int, int]]:
    """The chunks that can gain, each after the position of its last action."""
    actions = plan.passes[-1].actions
    last = {action.index: position for position, action in enumerate(actions) if action.kind != "compute"}
    reduced = {action.index for action in actions if action.kind == "reduce"}
    chunks = {index: plan.chunks[index] for index in reduced}
    return sorted((last[i], i) for i, c in chunks.items() if c.placement.offloads and not c.storage.whole_step)


def _with_updates(backward: Pass, chosen: list[tuple[int, int]]) -> Pass:
    actions = list(backward.actions)
    for position, index in reversed(chosen):
        actions.insert(position + 1, Action("update", index))
    return replace(backward, actions=tuple(actions))


def with_early_updates(plan: Plan) -> Plan:
    """fp16 has none, since an overflow anywhere must stop the whole update."""
    candidates = _candidates(plan)
    if not candidates or any(chunk.trainable and chunk.dtype == "float16" for chunk in plan.chunks):
        return plan
    work = step_costs_of(plan, updates_early=True)
    stride = -(-len(candidates) // _MAX_TRIALS)
    counts = range(len(candidates), 0, -stride)
    trials = [(*plan.passes[:-1], _with_updates(plan.passes[-1], candidates[:count])) for count in counts]
    times = [float(step_seconds(replace(work, passes=passes), Stopwatch())) for passes in trials]
    if min(times) > (1 - _MIN_GAIN) * plan.predicted.step_seconds:
        return plan
    passes = trials[times.index(min(times))]
    return replace(plan, passes=passes, predicted=replace(plan.predicted, unclipped_seconds=min(times)))
