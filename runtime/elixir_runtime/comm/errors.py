"""Makes a failure on one rank an error on all of them, so that none is left waiting."""

import errno
from collections.abc import Iterator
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


@contextmanager
def errors_on_all_ranks(comm: Communicator, doing: str) -> Iterator[None]:
    """No rank leaves the block before all have finished it. It must not hold collectives that a failure skips."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
        if comm.are_lost:
            raise
    failed = comm.all_gather_cpu(torch.tensor([failure is not None], dtype=torch.uint8, device="cpu"), doing)
    if failed.any():
        rank = int(failed.argmax())
        problem = comm.broadcast_text(explain(failure, doing) if failure else "", rank, doing)
        cause = failure.__cause__ if isinstance(failure, ElixirError) else failure
        raise ElixirError(problem if failed.all() or rank == 0 else f"on rank {rank}, {problem}") from cause
