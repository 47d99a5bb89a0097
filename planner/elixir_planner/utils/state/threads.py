"""Tells which objects other threads may change. Putting one of those back would lose what they wrote."""

import functools
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from .code import Variables, is_framework
from .holders import ATTRIBUTES, Holder, is_machinery
from .kinds import RecordContext
from .reach import Reach

_THREAD_INTERNALS = frozenset(vars(threading.Thread())) - {"_target", "_args", "_kwargs"}


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_followed(frame: FrameType) -> bool:
    module_name = frame.f_globals.get("__name__")
    return not (is_framework(module_name) or is_machinery(module_name))


class OtherThreads:
    """The threads besides the caller and `owner`, as they were at each `look`.

    On a GPU, backward runs in a thread of its own, while `owner` waits for it. Looking is cheap. What the threads reach
    is worked out when it is first asked for.
    """

    def __init__(self, context: RecordContext, owner: int) -> None:
        self._context, self._owner = context, owner
        self._roots: list[Any] = []
        self._frames: list[FrameType] = []
        self._own_code: set[CodeType] = set()

    def look(self) -> None:
        """A thread that ends afterwards still counts."""
        ours = {self._owner, threading.get_ident()}
        threads = [thread for thread in threading.enumerate() if thread.ident not in ours]
        if not threads:
            return
        innermost = sys._current_frames()
        self._own_code.update(frame.f_code for ident in ours for frame in _stack(innermost.pop(ident, None)))
        for thread in threads:
            self._frames += filter(_is_followed, _stack(innermost.get(thread.ident or 0)))
            self._roots += (value for name, value in vars(thread).copy().items() if name not in _THREAD_INTERNALS)
            self._roots.append(type(thread))
        vars(self).pop("_reach", None)

    @functools.cached_property
    def _reach(self) -> Reach:
        """A thread that has started the training can name all of its code, but does not run it."""
        reach = Reach(self._context, avoided=self._own_code)
        variables = []
        for frame in self._frames:
            reach.add_code(frame.f_code, frame.f_globals)
            if frame.f_code.co_name != "<module>":
                variables += list(frame.f_locals.values())
        reach.follow([*self._roots, *variables], ignored_names=("forward", "__init__"))
        return reach

    @property
    def assigned(self) -> set[str]:
        return self._reach.assigned

    def reaches(self, value: Any) -> bool:
        if not (self._roots or self._frames):
            return False
        if type(value) is Variables:
            return id(value.owner) in self._reach.objects or id(value.owner) in self._reach.scopes
        return id(value) in self._reach.objects

    def tensor_ids(self) -> set[int]:
        return {key for key, value in self._reach.objects.items() if issubclass(type(value), torch.Tensor)}

    def may_replace_all(self, value: Any, holder: Holder) -> bool:
        """Of an object that they reach. If not, they change only the names that are `assigned`."""
        if holder is ATTRIBUTES and self._reach.assigns_any:
            return not self._context.kind_of(type(value)).is_module
        return holder.write_except is None

    def may_change_what_is_read(self, reader: Reach) -> bool:
        """Whether they can change something that the code of `reader` names."""
        for value in filter(self.reaches, reader.objects.values()):
            kind = self._context.kind_of(type(value))
            if kind.is_tensor and not value.requires_grad:
                return True
            if any(holder.write and self.may_replace_all(value, holder) for holder in kind.holders):
                return True
            has_attributes = ATTRIBUTES in kind.holders or issubclass(type(value), type | ModuleType)
            if has_attributes and self.assigned & reader.names & vars(value).keys():
                return True
        return not self.assigned.isdisjoint(reader.global_names)
