"""Tells the user how a long load is going. A short one prints nothing."""

import sys
import time

from elixir_planner.units import format_bytes

_QUIET_SECONDS = 3.0


class Progress:
    def __init__(self, label: str, total_bytes: int, shown: bool) -> None:
        self._label, self._total_bytes, self._shown = label, total_bytes, shown
        self._done_bytes, self._printed = 0, False
        self._due = time.monotonic() + _QUIET_SECONDS

    def advance(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        finished = self._done_bytes >= self._total_bytes
        if self._shown and (time.monotonic() >= self._due or (finished and self._printed)):
            live = sys.stderr.isatty()  # A log gets a line now and then, and a terminal one line that changes.
            share = self._done_bytes / max(self._total_bytes, 1)
            text = f"{self._label}: {share:4.0%} of {format_bytes(self._total_bytes)}"
            print(text, end="\r" if live and not finished else "\n", file=sys.stderr, flush=True)
            self._due, self._printed = time.monotonic() + (0.2 if live else 10.0), True
