"""The placements that the search chooses from."""

from elixir_planner.plan.placement import Placement


def candidates(trainable: bool, nproc: int, zero: int | None = None) -> list[Placement]:
    """The placements that the search chooses from, the one that moves least first."""
    if trainable:
        options = [Placement(zero_stage) for zero_stage in range(4)] + [
            Placement(1, state="host"),
            Placement(2, grads="host"),
            Placement(2, grads="host", state="host", update="host"),
            Placement(2, grads="host", state="host"),
            Placement(3, grads="host", state="host", update="host"),
            Placement(3, "host", "host", "host", "host"),
            Placement(3, "host", "host", "host"),
        ]
    else:
        options = [Placement(zero_stage) for zero_stage in range(4)] + [Placement(3, weights="host")]
    if zero is not None:
        return [option for option in options if option.zero == zero]
    # Without a pin, drop levels that differ only in name.
    distinct: dict[object, Placement] = {}
    for option in options:
        zero_stage = option.zero if trainable else option.zero == 3
        distinct.setdefault(
            (zero_stage * (nproc > 1), option.weights, option.grads, option.state, option.update), option
        )
    return list(distinct.values())
