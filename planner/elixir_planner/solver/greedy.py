"""The greedy solver: start with the fastest options, and give up the cheapest device bytes until the plan fits.

Each option of a chunk, and each mode of a block, is a point with a size and a rough time. An item's ladder leads from
its fastest point to ever smaller ones, and each rung has a price in seconds per byte saved. The solver takes the
rungs of all items in the order of their prices.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from elixir_planner.cost.chunk_cost import Costs

from .budget import Budget
from .space import Assignment, SearchSpace


class _Exposure(NamedTuple):
    """How much of the transfers, and of the host's own effort, is assumed to show in the step time."""

    transfers: float
    launches: float


_EXPOSURES = (_Exposure(0.05, 0), _Exposure(0.5, 0), _Exposure(0.05, 1))  # The simulator judges each guess.


class _Point(NamedTuple):
    device_bytes: int
    seconds: float
    host_bytes: int
    value: Any


def _rough_seconds(costs: Costs, accumulation: int, exposure: _Exposure) -> float:
    update = costs.update_compute + max(costs.update_cpu, costs.update_shared)
    first = costs.refresh_upload + costs.refresh_network + costs.reduce_network
    later = costs.fetch_upload + costs.fetch_network
    later += (accumulation - 1) * (2 * later + costs.grad_upload + costs.accumulate_network)
    transfers = first + later + accumulation * costs.grad_download
    launch = costs.update_launch + accumulation * (2 * costs.use_launch + costs.grad_launch)
    return update + exposure.transfers * transfers + exposure.launches * launch


def _points(space: SearchSpace, exposure: _Exposure) -> dict[int | str, list[_Point]]:
    accumulation, cluster = space.workload.accumulation, space.workload.cluster
    points: dict[int | str, list[_Point]] = {}
    for index, options in reversed(list(enumerate(space.options))):  # On a tie, the first layers stay resident.
        points[index] = [
            _Point(o.device_bytes, _rough_seconds(o.costs, accumulation, exposure), o.host_bytes, number)
            for number, o in enumerate(options)
        ]
    added: dict[tuple[str, str], float] = defaultdict(float)
    for block, mode, extra in (entry for op_range in space.workload.op_ranges for entry in op_range.extras):
        exposed = exposure.transfers * cluster.shared_seconds(extra.moved_bytes)
        added[block, mode] += accumulation * (extra.seconds + exposed + exposure.launches * extra.launch_seconds)
    curve = space.workload.activations.curve(dict.fromkeys(space.modes, "keep"))
    peak = curve.index(max(curve))
    for block, modes in space.modes.items():
        points[block] = [
            _Point(
                sum(change for interval, change in cost.steps.items() if interval <= peak),
                added[block, mode],
                space.offloaded_bytes(block, mode),
                mode,
            )
            for mode, cost in modes.items()
        ]
    return points


def _ladder(points: list[_Point]) -> Iterator[tuple[float, _Point]]:
    """From the fastest point down the convex hull, each with its seconds per byte saved."""
    current = min(points, key=lambda point: point.seconds)
    yield -1.0, current
    while smaller := [point for point in points if point.device_bytes < current.device_bytes]:
        prices = [(p.seconds - current.seconds) / (current.device_bytes - p.device_bytes) for p in smaller]
        current = smaller[prices.index(min(prices))]
        yield float(f"{min(prices):.3g}"), current


def _descend(space: SearchSpace, budget: Budget, exposure: _Exposure) -> Assignment | None:
    moves = [(price, item, point) for item, ps in _points(space, exposure).items() for price, point in _ladder(ps)]
    moves.sort(key=lambda move: move[0])
    at = {item: point for price, item, point in moves if price == -1.0}
    pending = itertools.dropwhile(lambda move: move[0] == -1.0, moves)
    while True:
        assignment = Assignment(
            tuple(at[index].value for index in range(len(space.options))),
            {b: at[b].value for b in space.modes},
        )
        memory = space.memory(assignment)
        if memory.needed_bytes <= budget.device_bytes:
            return assignment if memory.fits(budget) else None
        excess = (memory.needed_bytes - budget.device_bytes) / (1 + space.workload.reserve_fraction)
        host_room = (budget.host_bytes - memory.host_bytes) // space.workload.cluster.ranks_per_host
        moved = False
        for _, item, point in pending:
            if point.host_bytes - at[item].host_bytes <= host_room:
                host_room -= point.host_bytes - at[item].host_bytes
                excess -= at[item].device_bytes - point.device_bytes
                at[item], moved = point, True
                if excess <= 0:
                    break
        if not moved:
            return None


def solve_greedy(space: SearchSpace, budget: Budget) -> Assignment | None:
    found = [_descend(space, budget, exposure) for exposure in _EXPOSURES]
    return min((assignment for assignment in found if assignment), key=space.seconds, default=None)
