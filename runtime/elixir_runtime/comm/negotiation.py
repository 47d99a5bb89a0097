"""Keeps collectives in one order on every rank, whatever each rank's own code does.

Before a pass, or a collective outside the schedule, each rank says what it wants. All carry out the most urgent
wish together, and those who wanted something else ask again. A rank that is busy in the user's code is represented
by its watcher thread, for wishes that change nothing: so one rank can evaluate, generate or save on its own.
"""

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from elixir_planner.errors import ElixirError
from elixir_runtime.utils.torch_compat import outside_modes

from .groups import Peers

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
    CLOSE = 10
    AWAY = 11


_HARMLESS = (Kind.REDUCE, Kind.FETCH, Kind.READ, Kind.FORWARD, Kind.BUFFERS)
# How much of a wish must match for another rank's to do as well: any place in the cache will, and any schedule.
_ESSENCE = {Kind.FETCH: 2, Kind.BUFFERS: 1, Kind.BACKWARD: 1, Kind.END_BACKWARD: 1}


class Wish(NamedTuple):
    kind: Kind
    subject: int = 0
    detail: int = 0
    extra: int = 0


def _can_do_without(wish: Wish, has_rank_zero: bool) -> bool:
    """Whether watchers may stand in. Training needs rank 0's buffers as they are when its own forward starts."""
    return wish.kind in _HARMLESS and (has_rank_zero or not (wish.kind == Kind.BUFFERS and wish.subject))


Handler = Callable[[Wish, bool], Any]  # The flag says whether the wish is this rank's own.


class Agreement:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.lock = threading.RLock()  # Held by whichever thread is inside the engine.
        self.handlers: dict[Kind, Handler] = {}
        self.describe: Callable[[Wish], str] = str
        self.serving: Callable[[], AbstractContextManager[bool]] = lambda: contextlib.nullcontext(False)
        self._round = 0
        self._call_at: tuple[int, float] | None = None  # When to call the watchers into the current round.
        self._hurried_at = -_LINGER_SECONDS
        self._someone_away = False
        self._stopped = threading.Event()
        self._watcher: threading.Thread | None = None

    def start_watcher(self) -> None:
        if self.peers.size > 1:
            arguments = (weakref.ref(self), self._stopped)
            self._watcher = threading.Thread(target=_watch, args=arguments, name="elixir-watcher", daemon=True)
            self._watcher.start()
            # Unlike `atexit`, this runs while thread pools still take work.
            threading._register_atexit(_linger, weakref.ref(self))  # type: ignore[attr-defined]

    @outside_modes
    def ask(self, wish: Wish) -> Any:
        """Returns once the wish has been carried out, with its handler's result."""
        while True:
            chosen = self._choose(wish) if self.peers.size > 1 else wish
            essence = _ESSENCE.get(wish.kind, len(wish))
            mine = chosen[:essence] == wish[:essence]
            result = self.handlers[chosen.kind](chosen, mine) if chosen.kind < Kind.STEP else None
            if mine or wish.kind == Kind.AWAY:
                return result

    def _choose(self, wish: Wish) -> Wish:
        if _can_do_without(wish, self.peers.rank == 0):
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
            wishes = [other for other in wishes if _can_do_without(other, wishes[0].kind != Kind.AWAY)]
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
                "Compute the same values on every rank, or search with zero=0, where replicas may drift as in DDP"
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
                    with contextlib.nullcontext(False) if self._stopped.is_set() else self.serving() as is_free:
                        if is_free and called and number == self._round:
                            self.ask(Wish(Kind.AWAY))
                finally:
                    self.lock.release()
        return _HURRY_SECONDS if time.monotonic() - self._hurried_at < _PATIENCE_SECONDS else _POLL_SECONDS

    def stop_watcher(self) -> None:
        """A thread that is inside a call of the store when the interpreter ends aborts the process."""
        self._stopped.set()
        if self._watcher is not None:
            self._watcher.join(_LINGER_SECONDS)

    def close(self) -> None:
        self.stop_watcher()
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
    agreement.stop_watcher()
