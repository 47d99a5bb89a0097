"""Steps a copy of an optimizer on sampled tensors, and refuses whatever a step on shards could not repeat."""

import copy
import functools
import random
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from elixir_planner.utils.torch_compat import tree_leaves

from .copies import NO_STATE, Options, StateLayout, build, fingerprint, options_of, run_step
from .sampled import DRAWS, SAMPLE_NUMEL, CallWatch, NotShardable, OperatorWatch, Sampled

_REPEATS = 3
_OUTSIDE = "which is state outside optimizer.state"
_NOT_SETTINGS = ("state", "param_groups", "defaults", "step")
_TORCHS_OWN = ("__", "_optimizer_", "_warned")


class Subject(NamedTuple):
    """What the optimizer is given to update. Subjects with the same seed get the same values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: StateLayout
    seed: int = 0
    parameter: torch.Tensor | None = None  # The model's own, whose attributes and identity are shown.


@functools.cache
def _values(seed: int, dtype: torch.dtype) -> torch.Tensor:
    """They span many magnitudes, so that a threshold anywhere has values on both sides."""
    draw = random.Random(seed)
    scales = [1.0, *(10 ** draw.uniform(-5, 3) for _ in range(SAMPLE_NUMEL - 1))]
    return torch.tensor([draw.gauss(0, scale) for scale in scales], dtype=dtype, device="cpu")


def _tensor_for(subject: Subject, number: int, positive: bool = False) -> torch.Tensor:
    """A tensor of one element is real, since nothing tells its state from a step count."""
    values = _values(100 * subject.seed + number, subject.dtype)
    values = values.abs().to(subject.dtype) if positive else values.clone()
    is_real = torch.Size(subject.shape).numel() == 1
    return values[0].reshape(subject.shape) if is_real else Sampled(subject.shape, values)


@functools.cache
def _noting_reads(kind: type[Optimizer]) -> type[Optimizer]:
    """A subclass that notes each attribute that is asked for, with the value that the instance had then."""

    def __getattribute__(self: Optimizer, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name not in own["_reads"] and name not in _NOT_SETTINGS and not name.startswith(_TORCHS_OWN):
            own["_reads"][name] = fingerprint(own.get(name))
        return kind.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__})


def _generators() -> tuple[Any, Any]:
    """The states of Python's and NumPy's, in a form that can be compared."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:])


def _set_generators(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


class WatchedRun:
    """`groups` are pairs of options and subjects. With `own_objects`, the step sees the model's own parameters."""

    def __init__(
        self, optimizer: Optimizer, groups: Sequence[tuple[Options, Sequence[Subject]]], own_objects: bool = False
    ) -> None:
        self._original, self._steps = optimizer, 0
        self._start_again = functools.partial(WatchedRun, optimizer, groups, own_objects)
        self._changed: dict[str, Hashable] = {}  # The attributes and options that the last step changed.
        self.subjects = [subject for _, subjects in groups for subject in subjects]
        self.twins = [_tensor_for(subject, 0).requires_grad_() for subject in self.subjects]
        self._shown = list(self.twins)
        for number, (subject, twin) in enumerate(zip(self.subjects, self.twins, strict=True)):
            if subject.parameter is not None:
                vars(twin).update({**vars(subject.parameter), **vars(twin)})
                self._shown[number] = subject.parameter if own_objects else twin
        self._attributes = [{*vars(twin), "was_asked_for_attribute", "was_repointed"} for twin in self.twins]
        shown = iter(self._shown)
        self._groups = [(options, [next(shown) for _ in subjects]) for options, subjects in groups]
        self._calls = CallWatch({id(seen): twin for seen, twin in zip(self._shown, self.twins, strict=True)})
        self._operators = OperatorWatch({twin.numel() for twin in self.twins})
        self.rebuild()
        self._reset_state()

    def _reset_state(self) -> None:
        for subject, seen in zip(self.subjects, self._shown, strict=True):
            if subject.layout:
                tensors = {key: _tensor_for(subject, 50 + n, True) for n, key in enumerate(subject.layout.keys)}
                self._copy.state[seen] = copy.deepcopy(subject.layout.scalars) | tensors

    def rebuild(self) -> None:
        """Go on with a new optimizer that has only the state of the last, as the runtime does in every step."""
        kind, last = type(self._original), getattr(self, "_copy", None)
        parameters = {id(p): p for group in self._original.param_groups for p in group["params"]}
        groups = [{**copy.deepcopy(options, parameters), "params": shown} for options, shown in self._groups]
        with self._calls, self._operators:
            self._copy = build(kind, options_of(self._original.defaults), groups)
        for seen, state in last.state.items() if last else ():
            self._copy.state[seen] = {key: v.clone() if isinstance(v, Sampled) else v for key, v in state.items()}
        for name, value in vars(self._copy).items():
            is_setting = isinstance(value, int | float | str | tuple | None) and not name.startswith(_TORCHS_OWN)
            if is_setting and fingerprint(vars(self._original).get(name, value)) != fingerprint(value):
                raise _attribute_refusal(name)
        self._reads: dict[str, Hashable] = {}
        vars(self._copy)["_reads"] = self._reads
        self._copy.__class__ = _noting_reads(kind)  # type: ignore[arg-type]

    @property
    def looked_at_parameters(self) -> bool:
        """Whether a step asked for anything in which a slice differs from a parameter."""
        asked = any(getattr(twin, "was_asked_for_attribute", False) for twin in self.twins)
        return asked or self._calls.saw_geometry_read

    def _take_step(self) -> None:
        self._steps += 1
        for subject, twin in zip(self.subjects, self.twins, strict=True):
            twin.grad = _tensor_for(subject, self._steps)
        with self._calls, self._operators:
            run_step(self._copy)

    def _refuse_draws(self, before: tuple[Any, Any], after: tuple[Any, Any]) -> None:
        """A thread that loads data may have drawn meanwhile. Only the step's own draws repeat exactly."""
        for _ in range(_REPEATS):
            again = self._start_again()
            for _ in range(self._steps):
                _set_generators(before)
                again._take_step()
            if _generators() != after:
                _set_generators(after)
                return
        _set_generators(before)
        raise NotShardable(DRAWS)

    def step(self) -> None:
        before, generators = self._outside_state(), _generators()
        self._take_step()
        if (advanced := _generators()) != generators:
            self._refuse_draws(generators, advanced)
        for name, value in self._reads.items():
            if fingerprint(vars(self._original).get(name)) != value:
                raise _attribute_refusal(name)
        for twin, known in zip(self.twins, self._attributes, strict=True):
            if added := vars(twin).keys() - known:
                raise NotShardable(f"it keeps {min(added)!r} on each parameter, {_OUTSIDE}")
        if self._copy.state.keys() - set(self._shown):
            raise NotShardable("it keeps state that belongs to no single parameter")
        after = self._outside_state()
        self._changed = {name: value for name, value in after.items() if before.get(name) != value}

    def _outside_state(self) -> dict[str, Hashable]:
        """The attributes and options of the copy."""
        found = {name: value for name, value in vars(self._copy).items() if name not in (*_NOT_SETTINGS, "_reads")}
        for group in (self._copy.defaults, *self._copy.param_groups):
            found.update({key: value for key, value in group.items() if key != "params"})
        return {name: fingerprint(value) for name, value in found.items() if not name.startswith(_TORCHS_OWN)}

    def refuse_outside_state(self) -> None:
        """After one step on a slice. Two kinds of change do no harm, if repeating the step changes nothing more.

        Those are a table of results that fills up, and a flag that is set by the very first step too.
        """
        flags = {name: value for name, value in self._changed.items() if not isinstance(value, tuple | frozenset)}
        if flags and self.subjects[0].layout:
            first = WatchedRun(self._original, [(self._groups[0][0], [self.subjects[0]._replace(layout=NO_STATE)])])
            first.step()
            self._refuse_changes([name for name, value in flags.items() if first._changed.get(name) != value])
        self._refuse_changes([name for name, value in flags.items() if value not in ("True", "False")])
        if self._changed:
            self._copy.state.clear()
            self._reset_state()
            self.step()
            self._refuse_changes(list(self._changed))

    def _refuse_changes(self, names: list[str]) -> None:
        if names:
            raise NotShardable(f"its step changes {min(names)!r}, {_OUTSIDE}")

    def state(self, number: int) -> dict[str, Any]:
        return dict(self._copy.state[self._shown[number]])

    def layout(self) -> StateLayout:
        """Of the first subject."""
        twin, state = self.twins[0], self.state(0)
        keys = tuple(key for key, value in state.items() if isinstance(value, Sampled))
        for key in keys:
            if state[key].shape != twin.shape:
                raise NotShardable(f"its state {key!r} is not shaped like the parameter")
            if state[key].dtype != twin.dtype:
                raise NotShardable(f"it keeps {key!r} in {state[key].dtype}, and sharded state is {twin.dtype}")
        scalars = {key: value for key, value in state.items() if key not in keys}
        for key, value in scalars.items():
            if any(isinstance(leaf, Sampled) for leaf in tree_leaves(value)):
                raise NotShardable(f"its state {key!r} is a collection of tensors")
        return StateLayout(keys, scalars)

    def results(self, number: int) -> dict[str, Any]:
        """The values of a subject's weight and state."""
        found = {"the weight": self.twins[number].data, **self.state(number)}
        return {key: value.sample if isinstance(value, Sampled) else value for key, value in found.items()}


def _attribute_refusal(name: str) -> NotShardable:
    return NotShardable(f"it keeps {name!r} as an attribute, and not in its parameter groups")
