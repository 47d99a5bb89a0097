"""Finds the places at which a forward pass can be cut into pipeline stages.

A tensor is derived if it depends on weights or on random numbers, so that a later stage cannot compute it for itself.
A boundary can lie before a submodule's call if each derived tensor that is still needed is an argument or a result of
some unit, and if no state that forward edits is needed on both sides.
"""

import bisect
import itertools
from collections import Counter, defaultdict

from elixir_planner.parallel.pp.p2p_buffer import BufferLayout
from elixir_planner.plan.mesh import Boundary, Crossing

from .dataflow import Dataflow, Node, UnitCall


class Units:
    """The outermost calls that a stage runs or skips as a whole, and the boundaries that can lie before them.

    The submodules in `opened` are no units themselves, so that their children can be. `obstacle` says why the last
    place that was refused cannot be a boundary.
    """

    def __init__(self, flow: Dataflow, opened: set[str]) -> None:
        self.flow, self.opened = flow, opened
        derived = self._derived({})
        busy = [0, *itertools.accumulate(self._is_derived(event, derived) for event in range(len(flow.events)))]
        names = {
            unit_call.name for unit_call in flow.unit_calls if busy[unit_call.stop] > busy[unit_call.start]
        } - opened
        inside: set[UnitCall | None] = set()
        self.calls: list[tuple[UnitCall, int]] = []
        counts = Counter[str]()
        for unit_call in flow.unit_calls:
            if unit_call.parent not in inside and unit_call.name in names:
                self.calls.append((unit_call, counts[unit_call.name]))
                counts[unit_call.name] += 1
            if unit_call.parent in inside or unit_call.name in names:
                inside.add(unit_call)
        self.obstacle, self.buffer_layouts = "", dict[int, BufferLayout]()
        self.boundaries = self._boundaries()

    def _is_derived(self, time: int, since: dict[int, int]) -> bool:
        event = self.flow.events[time]
        return bool(event.weights) or any(since.get(node.storage, time) < time for node in event.reads)

    def _derived(self, given: dict[int, list[int]]) -> dict[int, int]:
        """For each storage that a later stage cannot compute for itself, the time from which that is so."""
        since: dict[int, int] = {}
        for time, event in enumerate(self.flow.events):
            storages = given.get(time, [])
            if event.is_random or self._is_derived(time, since):
                storages = storages + [node.storage for node in event.made] + event.written
            for storage in storages:
                since.setdefault(storage, time)
        return since

    def _state_spans(self, edits: dict[int, list[int]], since: dict[int, int]) -> list[tuple[int, float]]:
        """The stretches that one stage must run whole, for each edited tensor that outlives the micro-batch."""
        lasting, uses = {node.storage for node in self.flow.nodes if node.born < 0}, defaultdict(list)
        for time, event in enumerate(self.flow.events):
            for storage in lasting.intersection([*(node.storage for node in event.reads), *event.written]):
                uses[storage].append(time)
        spans: list[tuple[int, float]] = []
        in_units = {time for unit_call, _ in self.calls for time in range(unit_call.start, unit_call.stop)}
        for storage in (storage for storage in uses if edits.get(storage)):
            if storage not in since:
                last = edits[storage][-1]
            elif in_units.issuperset(edits[storage]):
                last = uses[storage][-1]
            else:  # Later stages repeat an edit between units, and cannot compute this one for themselves.
                last = len(self.flow.events)
            spans.append((uses[storage][0], last))
        for weight in self.flow.edited_weights:
            times = [time for time, event in enumerate(self.flow.events) if weight in event.weights]
            if times:
                spans.append((times[0], times[-1]))
        return spans + self.flow.assignments

    def _boundaries(self) -> dict[int, Boundary]:
        """By the time at which they lie. Each crossing tensor goes by its first name after its last edit."""
        skipped: dict[int, list[int]] = defaultdict(list)
        names, edits = defaultdict(list), defaultdict(list)
        for unit_call, call in self.calls:
            for time in range(unit_call.start, unit_call.stop):
                skipped[time] += self.flow.events[time].written
            skipped[unit_call.stop - 1] += [n.storage for n in unit_call.outputs if n and n not in unit_call.inputs]
            if unit_call.is_reentrant:
                continue
            # A checkpoint has saved its inputs by the time that a stage could replace them.
            if not unit_call.checkpoint:
                for position, node in enumerate(unit_call.inputs):
                    names[node].append((unit_call.start, Crossing(unit_call.name, call, "input", position)))
            for position, node in enumerate(unit_call.outputs):
                names[node].append((unit_call.stop, Crossing(unit_call.name, call, "output", position)))
        for time, event in enumerate(self.flow.events):
            for storage in event.written:
                edits[storage].append(time)
        since, starts = self._derived(skipped), [unit_call.start for unit_call, _ in self.calls]
        live: dict[int, list[Node]] = defaultdict(list)
        for node in (node for node in self.flow.nodes if node.storage in since):
            first = bisect.bisect_right(starts, max(node.born, since[node.storage]))
            for number in range(first, bisect.bisect_right(starts, node.last_read)):
                live[number].append(node)
        found, spans = {}, self._state_spans(edits, since)
        for number, ((before, _), (unit_call, call)) in enumerate(itertools.pairwise(self.calls), 1):
            crossings = []
            for node in live[number]:
                edited = max((time for time in edits[node.storage] if time < unit_call.start), default=-1)
                crossings += [name for time, name in names[node] if edited < time <= unit_call.start][:1]
            shared = Counter(node.storage for node in live[number])
            if unit_call.is_reentrant:
                self.obstacle = f"{unit_call.name} runs in a reentrant checkpoint, where use_reentrant=False is needed"
            elif unit_call.checkpoint and unit_call.checkpoint is before.checkpoint:
                self.obstacle = f"one checkpoint holds both {before.name} and {unit_call.name}"
            elif any(first < unit_call.start <= last for first, last in spans):
                self.obstacle = (
                    "a buffer, attribute, weight or input that forward edits is needed on both sides of "
                    f"{unit_call.name}"
                )
            elif len(crossings) < len(live[number]) or any(n > 1 and edits[s] for s, n in shared.items()):
                self.obstacle = (
                    f"a tensor that is made before {unit_call.name} and used after is no submodule's argument or result"
                )
            elif unit_call.stop > unit_call.start:
                size_bytes = sum(node.size_bytes for node in live[number])
                found[unit_call.start] = Boundary(unit_call.name, call, tuple(crossings), size_bytes)
                self.buffer_layouts[unit_call.start] = [node.entry for node in live[number]]
        return found
