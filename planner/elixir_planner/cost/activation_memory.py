"""Predicts how much memory the activations take over a step, under any choice of the blocks' modes.

The step is cut into intervals wherever it passes from one block to another, and the curve has the peak of each
interval. The curve is a base plus one term for each block, which depends only on that block's mode. Being a sum, it
fits into a linear program.

A storage that only one block keeps for backward belongs to that block's term. Any other is counted in the base, for
as long as some mode might keep it.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from elixir_planner.plan.placement import MIN_OFFLOAD_BYTES
from elixir_planner.plan.schema import Mode
from elixir_planner.tracing.ir import FOREVER, Save, Storage, Trace

from .group_memory import Group, OtherMicroBatches
from .spans import Span, curve_of

_MAX_NOTES = 4


@dataclass
class Run:
    """One forward call of a block, with what it saved."""

    block: str
    call: int
    saves: list[Save] = field(default_factory=list)

    @property
    def needed(self) -> int:
        """The tick at which backward first asks for something that was saved."""
        return min(min(save.unpacked, save.released) for save in self.saves)

    @property
    def released(self) -> int:
        return max(save.released for save in self.saves)


@dataclass
class ModeCost:
    """`steps` maps an interval to the change in this term's bytes from the interval before."""

    steps: dict[int, int]
    moved_bytes: dict[int, int]  # Per call: what goes to the host and comes back.
    spans: list[Span]


@dataclass
class Activations:
    base: list[int]
    modes: dict[str, dict[Mode, ModeCost]]
    runs: list[Run]
    obstacles: dict[str, str]  # Why a block is not offered recomputation.
    spans: list[Span]  # Those of the base.
    ticks: int

    def curve(self, chosen: Mapping[str, Mode]) -> list[int]:
        steps = np.zeros(len(self.base), dtype=np.int64)
        for block, costs in self.modes.items():
            for interval, change in costs[chosen[block]].steps.items():
                steps[interval] += change
        return [int(value) for value in np.cumsum(steps) + self.base]

    def at_peak(self, chosen: Mapping[str, Mode]) -> list[Span]:
        spans = self.spans + [span for block, costs in self.modes.items() for span in costs[chosen[block]].spans]
        tick = int(curve_of(spans, self.ticks).argmax())
        return [span for span in spans if span.start <= tick < span.stop and span.size_bytes]

    def notes(self) -> list[str]:
        blocks: dict[str, list[str]] = defaultdict(list)
        for block, obstacle in self.obstacles.items():
            blocks[obstacle].append(block)
        notes = []
        for obstacle, (first, *others) in list(blocks.items())[:_MAX_NOTES]:
            likewise = f" The same goes for {len(others)} more." if others else ""
            notes.append(f"{first} is never recomputed: {obstacle}.{likewise}")
        return notes


def _runs(trace: Trace, owners: list[str | None]) -> tuple[list[Run], list[Save]]:
    """The block calls in order, and the saves made outside them or by the model's own recomputation."""
    runs: list[Run] = []
    run_of: dict[int, Run] = {}
    for index, call in enumerate(trace.calls):
        if (block := owners[index]) is not None and not call.in_backward:
            if call.parent not in run_of:
                runs.append(Run(block, index))
            run_of[index] = run_of.get(call.parent, runs[-1])
    others: list[Save] = []
    for save in trace.saves:
        (run_of[save.call].saves if save.call in run_of else others).append(save)
    return runs, others


class _Terms:
    """Lists the spans of one block call under each mode."""

    def __init__(self, trace: Trace, run: Run, following: Run | None, exclusive: set[int]) -> None:
        self.storages, self.run, self.call, self.exclusive = (
            trace.storages,
            run,
            trace.calls[run.call],
            exclusive,
        )
        self.held: dict[int, int] = {}
        for save in run.saves:
            self.held[save.storage] = max(self.held.get(save.storage, 0), save.released)
        # An offloaded tensor leaves while the next block runs, and returns during that block's backward.
        self.left = trace.calls[following.call].stop if following else run.needed
        self.returned = min(following.needed, run.needed) if following and following.saves else run.needed
        self.made = self._born_between(self.call.start, max(save.packed for save in run.saves))

    def _born_between(self, start: int, stop: int) -> list[tuple[int, Storage]]:
        first = bisect.bisect_left(self.storages, start, key=lambda storage: storage.born)
        last = bisect.bisect_right(self.storages, stop, key=lambda storage: storage.born)
        return [(number, self.storages[number]) for number in range(first, last)]

    def _hold(self, until: Mapping[int, int]) -> list[Span]:
        mine = ((number, self.storages[number]) for number in until if number in self.exclusive)
        return [Span(storage.died, until[number], storage.size_bytes, number) for number, storage in mine]

    def _move(self, until: Mapping[int, int]) -> tuple[list[Span], int]:
        sizes = {n: self.storages[n].size_bytes for n in until if self.storages[n].size_bytes >= MIN_OFFLOAD_BYTES}
        spans = self._hold({n: min(self.left, tick) if n in sizes else tick for n, tick in until.items()})
        spans += [Span(self.returned, until[number], size, number) for number, size in sizes.items()]
        return spans, sum(sizes.values())

    def _replay(self) -> list[Span]:
        """The second forward: its peak at the moment that it runs, then what it saved."""
        start, needed = self.call.start, self.run.needed
        lives = [Span(s.born - start, max(s.died, self.held.get(n, 0)) - start, s.size_bytes, n) for n, s in self.made]
        peak = int(curve_of(lives, self.call.stop - start + 1).max(initial=0))
        kept = [Span(needed, self.held[n], storage.size_bytes, n) for n, storage in self.made if n in self.held]
        transient_bytes = max(peak - sum(span.size_bytes for span in kept), 0)
        transient = Span(needed, needed + 1, transient_bytes, "temporaries of a recomputation")
        return [*kept, transient, Span(start, self.run.released, 2 * self.call.buffer_bytes, "copies of buffers")]

    def spans(self, mode: Mode) -> tuple[list[Span], int]:
        if mode == "keep":
            return self._hold(self.held), 0
        if mode == "offload":
            return self._move(self.held)
        inputs = dict.fromkeys(self.call.inputs, self.run.released)
        spans, moved = self._move(inputs) if mode == "recompute+offload" else (self._hold(inputs), 0)
        others = {number: self.run.released for number in self.call.reachable if number not in inputs}
        return spans + self._hold(others) + self._replay(), moved


class _Spans:
    """Those of one micro-batch: the `base`, and for each block the `terms` of its calls."""

    def __init__(self, trace: Trace, owners: list[str | None], has_modes: bool) -> None:
        self.runs, others = _runs(trace, owners)
        keepers: dict[int, set[str | None]] = defaultdict(set)
        until: dict[int, int] = defaultdict(int)
        claims: list[tuple[str | None, int, int]] = [(None, save.storage, save.released) for save in others]
        for run in filter(lambda run: run.saves, self.runs):
            claims += [(run.block, save.storage, save.released) for save in run.saves]
            if has_modes:
                claims += [(run.block, n, run.released) for n in trace.calls[run.call].reachable]
        for keeper, number, tick in claims:
            keepers[number].add(keeper)
            until[number] = max(until[number], tick)
        exclusive = {n for n, blocks in keepers.items() if len(blocks) == 1 and None not in blocks}
        self.base = [
            Span(s.born, s.died if n in exclusive else max(s.died, until[n]), s.size_bytes, n)
            for n, s in enumerate(trace.storages)
        ]
        for tick, op in enumerate(trace.ops):
            if op.workspace_bytes:
                self.base.append(Span(tick, tick + 1, op.workspace_bytes, f"workspace of {op.name}"))
        self.base.append(Span(0, trace.backward_start, trace.last_output_bytes, "the output of the step before"))
        self.terms: dict[str, list[_Terms]] = defaultdict(list)
        for position, run in enumerate(self.runs):
            if run.saves:
                following = self.runs[position + 1] if position + 1 < len(self.runs) else None
                self.terms[run.block].append(_Terms(trace, run, following, exclusive))


def model_activations(
    trace: Trace, owners: list[str | None], allowed: tuple[Mode, ...], group: Group | None = None
) -> Activations:
    """Work out the base, and each block's term under each `allowed` mode that is possible and saves memory.

    `owners` has the block of each call, from `find_blocks`.
    """
    ticks, spans = max(len(trace.ops), 1), _Spans(trace, owners, len(allowed) > 1)
    keys = [(owners[op.call], op.pass_index) for op in trace.ops] or [(None, 0)]
    starts = [tick for tick, key in enumerate(keys) if tick == 0 or key != keys[tick - 1]]
    interval_blocks = np.array([keys[tick][0] for tick in starts], dtype=object)
    others = group and OtherMicroBatches(trace, owners, starts, group)
    other_spans = _Spans(others.trace, owners, len(allowed) > 1) if others else spans
    if others:
        spans.base += others.brief_spans(other_spans.base)
    base = curve_of(spans.base, ticks)
    base_peaks = np.maximum.reduceat(base, starts)

    modes: dict[str, dict[Mode, ModeCost]] = {}
    obstacles: dict[str, str] = {}
    for block, parts in spans.terms.items():
        modes[block], totals, own = {}, dict[Mode, np.ndarray](), interval_blocks == block
        unrepeatable = [part.call for part in parts if part.call.replayable_until < part.run.released]
        if unrepeatable and unrepeatable[0].obstacle and "recompute" in allowed:
            obstacles[block] = unrepeatable[0].obstacle
        is_released = all(part.run.released < FOREVER for part in parts)
        offered: tuple[Mode, ...] = allowed if is_released else ("keep",)
        for mode in offered:
            if "recompute" in mode and unrepeatable:
                continue
            results = [part.spans(mode) for part in parts]
            own_spans = [span for each, _ in results for span in each]
            term = curve_of(own_spans, ticks)
            peaks = np.where(
                own, np.maximum.reduceat(term + base, starts) - base_peaks, np.maximum.reduceat(term, starts)
            )
            if others:
                peaks += others.held_bytes([span for part in other_spans.terms[block] for span in part.spans(mode)[0]])
            # Offer a mode only if it holds less, somewhere, than each simpler one.
            if all((peaks < other).any() for name, other in totals.items() if name in ("keep", *mode.split("+"))):
                totals[mode] = peaks
                changes = np.diff(peaks, prepend=0)
                steps = {int(interval): int(changes[interval]) for interval in np.flatnonzero(changes)}
                moved = {part.run.call: size for part, (_, size) in zip(parts, results, strict=True) if size}
                modes[block][mode] = ModeCost(steps, moved, own_spans)
    if others:
        base_peaks += others.held_bytes(other_spans.base) + others.gradient_bytes()
    return Activations([int(peak) for peak in base_peaks], modes, spans.runs, obstacles, spans.base, ticks)
