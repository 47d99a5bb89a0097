"""Finds out cheaply, before each real step, what that step will do.

Watching every operator of every group is slow. So all groups take the step together on a few real numbers, and only
the names of torch's calls are followed. Calls that have passed the full checks in this very order need no second
look. At the first call that differs, and before it runs, the trial stops and the full checks are made.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from elixir_planner.utils.torch_compat import no_torch_function

from . import dry_runs
from .copies import Options, StateLayout, options_of
from .watched import Subject, WatchedRun, values_for

_NUMEL = 13
_MAX_TRACES = 32

_Traces = dict[Hashable, Any]  # A prefix tree: each call leads to the calls that have followed it.


class Outcome(NamedTuple):
    """What one step leaves behind, apart from the elements."""

    layouts: list[dict[StateLayout, StateLayout]]  # For each group, from the state before to the state after.
    options: list[Options]  # Those that the step sets in each group, such as a count.
    attributes: Options  # Those that it sets on the optimizer.

    def apply_to(self, optimizer: Optimizer) -> None:
        vars(optimizer).update(self.attributes)
        for group, options in zip(optimizer.param_groups, self.options, strict=True):
            group.update(options)


class _NewCall(BaseException):
    """An `except Exception` in the step must not catch it."""


class _Follower(TorchFunctionMode):
    def __init__(self, traces: _Traces, learns: bool) -> None:
        super().__init__()
        self.position, self._learns = traces, learns

    def see(self, call: Hashable) -> None:
        if call not in self.position:
            if not self._learns:
                raise _NewCall
            self.position[call] = {}
        self.position = self.position[call]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.see((func, len(args)))
        return func(*args, **(kwargs or {}))


class _Weight(torch.Tensor):
    asked: list[str]  # For attributes that tensors do not have.
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        self.asked.append(name)
        raise AttributeError(f"a slice has no attribute {name!r}")


class _FollowedRun(WatchedRun):
    follower: _Follower | None = None  # The runs that repeat a step are not followed.

    def _tensor_for(self, subject: Subject, number: int, positive: bool = False) -> torch.Tensor:
        return values_for(subject, number, positive)[:_NUMEL]

    def _weight_for(self, subject: Subject) -> torch.Tensor:
        weight = self._tensor_for(subject, 0).as_subclass(_Weight)
        weight.asked = []
        return weight.requires_grad_()

    def _watching(self) -> AbstractContextManager[Any]:
        return self.follower or nullcontext()

    def _has_elements(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.shape == (_NUMEL,)


class StepProbe:
    """For one optimizer that is not among torch's element-wise ones."""

    def __init__(self) -> None:
        self._traces: _Traces = {}
        self._looks: dict[Hashable, bool] = {}  # For each ending of a trace, whether the step asks about parameters.

    def next_step(
        self, optimizer: Optimizer, pasts: Sequence[Sequence[StateLayout]], parameters: Callable[[], dry_runs.Layouts]
    ) -> Outcome:
        """Refuses a step that cannot be sharded.

        Args:
            pasts: For each group, the distinct states of its parameters that have a gradient.
            parameters: Gives those parameters, each with its state.
        """
        try:
            with dry_runs.watching(optimizer):
                outcome, ending = self._try(optimizer, pasts, learns=False)
        except _NewCall:
            ending = None
        if ending in self._looks:
            if self._looks[ending]:
                dry_runs.check_next_step(optimizer, parameters())
            return outcome
        looks = False
        for group, layouts in zip(optimizer.param_groups, pasts, strict=True):
            for layout in layouts:
                looks |= dry_runs.dry_run(optimizer, options_of(group), layout)[1]
        if len(self._looks) >= _MAX_TRACES:
            self._traces, self._looks = {}, {}
        with dry_runs.watching(optimizer):
            outcome, ending = self._try(optimizer, pasts, learns=True)
        if looks or outcome.attributes or any(outcome.options):
            dry_runs.check_next_step(optimizer, parameters())
        if ending is not None:
            self._looks[ending] = looks
        return outcome

    def _try(
        self, optimizer: Optimizer, pasts: Sequence[Sequence[StateLayout]], learns: bool
    ) -> tuple[Outcome, Hashable]:
        """The ending tells this step from others with the same calls. It is None if the step is always checked."""
        groups = [
            (options_of(group), [Subject((_NUMEL,), torch.float32, layout) for layout in layouts])
            for group, layouts in zip(optimizer.param_groups, pasts, strict=True)
        ]
        run = _FollowedRun(optimizer, groups)
        run.follower = follower = _Follower(self._traces, learns)
        run.step()
        after = [run.layout(number) for number in range(len(run.subjects))]
        following = iter(after)
        outcome = Outcome([{past: next(following) for past in layouts} for layouts in pasts], *run.assigned)
        if run.changed_containers:
            return outcome, None
        return outcome, (
            id(follower.position),
            tuple((layout.keys, *layout.scalars) for layout in after),
            tuple(tuple(names) for names in (outcome.attributes, *outcome.options)),
            frozenset(name for twin in run.twins for name in vars(twin)["asked"]),
        )
