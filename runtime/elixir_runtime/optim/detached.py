"""What copying or pickling an `ElixirOptimizer` gives, as happens to anything that refers to one."""

from typing import Any

from torch.optim import Optimizer

from elixir_planner.errors import ElixirError


def _refusal() -> ElixirError:
    return ElixirError(
        "this is a copy of an ElixirOptimizer, which has the groups' options but no parameters or state. "
        "Use the original. To carry its state over, use its state_dict(), or save_checkpoint()"
    )


class DetachedOptimizer(Optimizer):
    """Has `defaults`, and `param_groups` without their parameters, which is all that a scheduler needs."""

    def __init__(self) -> None:
        self.__setstate__({"defaults": {}, "param_groups": []})

    def __getstate__(self) -> dict[str, Any]:
        return detached_state(self)

    @property
    def state(self) -> Any:  # type: ignore[override]
        raise _refusal()

    def step(self, closure: Any = None) -> Any:
        raise _refusal()

    def state_dict(self) -> dict[str, Any]:
        raise _refusal()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise _refusal()


def detached_state(optimizer: Optimizer) -> dict[str, Any]:
    groups = [{**group, "params": []} for group in optimizer.param_groups]
    return {"defaults": dict(optimizer.defaults), "param_groups": groups}
