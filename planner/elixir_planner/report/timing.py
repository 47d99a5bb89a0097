"""Where a step's time goes, read from the simulator's resources."""

import bisect
import itertools
from dataclasses import dataclass

from elixir_planner.cost.simulator import Span, Stopwatch, simulate, step_costs_of, step_seconds
from elixir_planner.plan import Plan

RESOURCES = {
    "compute": "device compute",
    "launch": "the host's launch rate",
    "upload": "uploads",
    "download": "downloads",
    "network": "collectives",
    "cpu": "the CPU's update",
    "shared": "host memory and link",
}
_NOTABLE_WAIT = 0.15  # A device that waits for less of the step than this is bound by its own compute.


@dataclass(frozen=True)
class Timing:
    """Seconds of one whole step, with all its micro-batches. `spans` are the first micro-batch's."""

    step_seconds: float
    busy_seconds: dict[str, float]
    update_seconds: float  # The part of compute that is the optimizer's.
    awaited: str | None  # The resource that works longest while the device stands still.
    spans: list[Span]

    @property
    def waiting_seconds(self) -> float:
        return max(self.step_seconds - self.busy_seconds["compute"], 0.0)

    @property
    def bottleneck(self) -> str:
        if self.awaited and self.waiting_seconds > _NOTABLE_WAIT * self.step_seconds:
            return self.awaited
        return "compute"


def timing_of(plan: Plan) -> Timing:
    work, watch = step_costs_of(plan), Stopwatch(keep=True)
    seconds, first = simulate(plan)
    step_seconds(work, watch)  # Replays the first micro-batch, then one that stands for all the others.
    busy, exposed = dict.fromkeys(RESOURCES, 0.0), dict.fromkeys(RESOURCES, 0.0)
    for spans, repeats in ((first, 1), (watch.spans[len(first) :], plan.accumulation - 1)):
        computing = _Computing(spans)
        for span in spans:
            busy[span.resource] += repeats * (span.stop - span.start)
            hidden = computing.until(span.stop) - computing.until(span.start)
            exposed[span.resource] += repeats * (span.stop - span.start - hidden)
    # The shared path also carries the others' work, so it is blamed only where none of them explains the wait.
    exposed["shared"] *= 0.9
    awaited = max(exposed, key=exposed.__getitem__)
    return Timing(
        step_seconds=seconds,
        busy_seconds=busy,
        update_seconds=sum(span.stop - span.start for span in first if span.resource == "compute" and not span.action),
        awaited=awaited if awaited != "compute" and exposed[awaited] > 1e-6 * seconds else None,
        spans=first,
    )


class _Computing:
    """How long the device has computed by a given moment."""

    def __init__(self, spans: list[Span]) -> None:
        self.spans = [span for span in spans if span.resource == "compute"]
        self.totals = [0.0, *itertools.accumulate(span.stop - span.start for span in self.spans)]

    def until(self, moment: float) -> float:
        begun = bisect.bisect_right(self.spans, moment, key=lambda span: span.start)
        return self.totals[begun] - max(self.spans[begun - 1].stop - moment, 0.0) if begun else 0.0
