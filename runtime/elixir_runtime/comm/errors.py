"""Makes a failure on one rank an error on all of them, so that none is left waiting."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from elixir_planner.errors import ElixirError

from .groups import Communicator


def explain(error: Exception, doing: str) -> str:
    if isinstance(error, ElixirError):
        return str(error)
    if not isinstance(error, OSError) or error.errno is None:
        return f"{doing} failed: {type(error).__name__}: {error}"
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some space, or choose another folder" if full else "Check the path and its permissions"
    return f"{doing} failed: {error.strerror}{f' ({error.filename})' if error.filename else ''}. {remedy}"


# From the first rank that failed and its exception as text, the message for the ranks that did not fail.
Bystanders = Callable[[int, str], str]


def raise_on_all_ranks(
    comm: Communicator, failure: Exception | None, doing: str, bystanders: Bystanders | None = None
) -> None:
    """Every rank calls this, with its own failure or None. If any rank has failed, all of them raise.

    They all raise the same ElixirError, which explains the first failure. With `bystanders`, a rank that failed raises
    its own exception as it is, for callers who catch it by its type.
    """
    failed = comm.all_gather_cpu(torch.tensor([failure is not None], dtype=torch.uint8, device="cpu"), doing)
    if not failed.any():
        return
    rank = int(failed.argmax())
    if bystanders is not None:
        problem = comm.broadcast_text(f"{type(failure).__name__}: {failure}", rank, doing)
        raise failure or ElixirError(bystanders(rank, problem))
    problem = comm.broadcast_text(explain(failure, doing) if failure else "", rank, doing)
    cause = failure.__cause__ if isinstance(failure, ElixirError) else failure
    raise ElixirError(problem if failed.all() or rank == 0 else f"on rank {rank}, {problem}") from cause


@contextmanager
def errors_on_all_ranks(
    comm: Communicator,
    doing: str,
    catching: tuple[type[Exception], ...] = (Exception,),
    bystanders: Bystanders | None = None,
) -> Iterator[None]:
    """`raise_on_all_ranks` for a block, which no rank leaves before all have finished it.

    The block must not hold collectives that a failure would skip.
    """
    failure = None
    try:
        yield
    except catching as error:
        failure = error
        if comm.are_lost:
            raise
    raise_on_all_ranks(comm, failure, doing, bystanders)
