"""Revises the made-up values that a model's own checks refuse, so that the next trace gets past them.

A model may test a value that the trace has made up, as in `if not probabilities.sum() == 1: raise`. The place of each
such test is remembered. When the step raises right after one, the next trace gets the other outcome there.
"""

import dis
import inspect
import traceback
from collections import Counter
from types import CodeType

_Place = tuple[CodeType, int]  # An instruction.
_TRACER_PACKAGES = ("elixir_planner.", "torch._", "torch.utils._", "torch.overrides.")
_MAX_REVISIONS = 16
_MAX_REPEATS = 1024  # A revised answer must not keep a loop going for ever.


def _asker() -> _Place | None:
    frame = inspect.currentframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_TRACER_PACKAGES):
        frame = frame.f_back
    return (frame.f_code, frame.f_lasti) if frame else None


class CheckOutcomes:
    """The outcomes to give to tests on made-up values. One instance serves all the traces of a step."""

    def __init__(self) -> None:
        self._integer, self._gave_integers = 0, False
        self._revised: dict[_Place, bool] = {}
        self._repeats = Counter[_Place]()
        self._last: dict[CodeType, tuple[_Place, bool]] = {}

    def integer(self) -> int:
        """Zero is the safest index, but is refused as a count or a length."""
        self._gave_integers = True
        return self._integer

    def truth(self, made_up: bool) -> bool:
        """The outcome of a test that depends on made-up values."""
        if (place := _asker()) is None:
            return made_up
        self._repeats[place] += 1
        answer = self._revised.get(place, made_up) if self._repeats[place] <= _MAX_REPEATS else made_up
        self._last[place[0]] = place, answer
        return answer

    def revise(self, error: BaseException | None) -> bool:
        """Whether other answers might avoid this error. If a function raised it after a test, that test is reversed."""
        last, self._last, self._repeats = self._last, {}, Counter()
        if error is None or error.__traceback__ is None:
            return False
        entry = error.__traceback__
        while entry.tb_next:
            entry = entry.tb_next
        was_raised = dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
        # The function that raised may be a helper, such as `torch._check`, of the one that asked.
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][-3:]
        if was_raised and len(self._revised) < _MAX_REVISIONS:
            for place, answer in (last[code] for code in reversed(codes) if code in last):
                if place not in self._revised:
                    self._revised[place] = not answer
                    return True
        if self._gave_integers and self._integer == 0:
            self._integer = 1
            return True
        return False
