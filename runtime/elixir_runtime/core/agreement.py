"""Keeps collectives in one order on every rank, whatever each rank's own code does.

Before a pass, or a collective outside the schedule, each rank says what it wants. All carry out the most urgent
wish together, and those who wanted something else ask again. A rank that is busy in the user's code is represented
by its watcher thread, for wishes that change nothing: so one rank can evaluate, generate or save on its own.
"""

import atexit
import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from elixir_planner.errors import ElixirError

from .lanes import Lanes
from .peers import Peers

_PATIENCE_SECONDS = 1.0
_HURRY_SECONDS = 0.003  # The patience, and the time between polls, while some rank is known to be away.
_POLL_SECONDS = 0.1
_LINGER_SECONDS = 10.0


class Kind(IntEnum):
    """Most urgent first. From STEP on they are meetings: nothing is done, but every rank must want the same."""

    REDUCE = 0
    FETCH = 1
    READ = 2
    FORWARD = 3
    BUFFERS = 4
    BACKWARD = 5
    END_BACKWARD = 6
    STEP = 7
    WRITE = 8
    MEET = 9
    AWAY = 10


_HARMLESS = (Kind.FETCH, Kind.READ, Kind.FORWARD, Kind.BUFFERS)


class Wish(NamedTuple):
    kind: Kind
    subject: int = 0
    detail: int = 0
    extra: int = 0


Handler = Callable[[Wish, bool], Any]  # The flag says whether the wish is this rank's own.


class Agreement:
    def __init__(self, peers: Peers, lanes: Lanes) -> None:
        self.peers, self._lanes = peers, lanes
        self.lock = threading.RLock()  # Held by whichever thread is inside the engine.
        self.handlers: dict[Kind, Handler] = {}
        self.describe: Callable[[Wish], str] = str
        self.can_serve: Callable[[], bool] = lambda: True
        self._round = 0
        self._call_at: tuple[int, float] | None = None  # When to call the watchers into the current round.
        self._hurried_at = -_LINGER_SECONDS
        self._someone_away = False
        self._stopped = threading.Event()

    def start_watcher(self) -> None:
        if self.peers.size > 1:
            threading.Thread(
                target=_watch, args=(weakref.ref(self), self._stopped), name="elixir-watcher", daemon=True
            ).start()
            atexit.register(_linger, weakref.ref(self))

    def ask(self, wish: Wish) -> Any:
        """Returns once the wish has been carried out, with its handler's result."""
        while True:
            chosen = self._choose(wish) if self.peers.size > 1 else wish
            # Ranks may want one chunk at different places in their caches; any of those will do.
            mine = chosen == wish or (chosen.kind == Kind.FETCH and chosen[:2] == wish[:2])
            result = self.handlers[chosen.kind](chosen, mine) if chosen.kind < Kind.STEP else None
            if mine or wish.kind == Kind.AWAY:
                return result

    def _choose(self, wish: Wish) -> Wish:
        if wish.kind in _HARMLESS:
            self._call_at = (
                self._round,
                time.monotonic() + (_HURRY_SECONDS if self._someone_away else _PATIENCE_SECONDS),
            )
        try:
            rows = self.peers.exchange(torch.tensor(wish, device="cpu"), self.describe(wish)).tolist()
        finally:
            self._call_at = None
        self._round += 1
        wishes = [Wish(Kind(kind), *rest) for kind, *rest in rows]
        self._someone_away = any(other.kind == Kind.AWAY for other in wishes)
        if self._someone_away:
            self._hurried_at = time.monotonic()
            wishes = [other for other in wishes if other.kind in _HARMLESS]
        chosen = min(wishes, key=lambda other: other.kind)
        if chosen.kind >= Kind.STEP and len(set(wishes)) > 1:
            raise self._disagreement(wishes)
        return chosen

    def _disagreement(self, wishes: list[Wish]) -> ElixirError:
        rank = next(rank for rank, other in enumerate(wishes) if other != wishes[0])
        first, second = self.describe(wishes[0]), self.describe(wishes[rank])
        if first == second:
            return ElixirError(
                f"ranks 0 and {rank} are both {first}, but with different values, which shards cannot hold. "
                "Compute the same values on every rank: seed them alike, or broadcast them first"
            )
        return ElixirError(f"rank 0 is {first} while rank {rank} is {second}. Every rank must make this call")

    def _poll(self) -> float:
        """One look by the watcher. Returns the time until the next."""
        store, call_at = self.peers.store, self._call_at
        if call_at is not None and time.monotonic() >= call_at[1]:
            store.set(f"call/{call_at[0]}", "")
        else:
            number = self._round
            called = store.check([f"call/{number}"])  # Asked without the lock, which the training thread needs.
            if self.lock.acquire(blocking=False):
                try:
                    with self._lanes.aside():
                        if not self._stopped.is_set() and self.can_serve() and called and number == self._round:
                            self.ask(Wish(Kind.AWAY))
                finally:
                    self.lock.release()
        return _HURRY_SECONDS if time.monotonic() - self._hurried_at < _PATIENCE_SECONDS else _POLL_SECONDS

    def close(self) -> None:
        self._stopped.set()
        self.handlers.clear()


def _watch(reference: "weakref.ref[Agreement]", stopped: threading.Event) -> None:
    pause = _POLL_SECONDS
    while not stopped.wait(pause) and (agreement := reference()) is not None:
        try:
            pause = agreement._poll()
        except RuntimeError:  # A peer or the store is gone. The training thread finds that out, and reports it.
            return
        del agreement


def _linger(reference: "weakref.ref[Agreement]") -> None:
    """Stay a little at exit, since `if rank == 0: save(model.state_dict())` needs the shards of the others."""
    agreement, started = reference(), time.monotonic()
    if agreement is None or agreement._stopped.is_set():
        return
    with contextlib.suppress(RuntimeError):
        left = agreement.peers.store.add("left", 1)
        while left < agreement.peers.size and not hasattr(sys, "last_value"):
            if time.monotonic() > max(started, agreement._hurried_at) + _LINGER_SECONDS:
                break
            time.sleep(_POLL_SECONDS)
            left = agreement.peers.store.add("left", 0)
    with agreement.lock:
        agreement.close()
