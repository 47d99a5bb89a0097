"""The disk tier: one file for each rank, and the flat tensors that lie in it.

The file is read and written directly, past the page cache, which would otherwise take the host memory that the disk
is meant to save. Its process holds a lock on it, which the system drops when the process ends in any way. So a file
without a lock belongs to a job that was killed, and the next job deletes it.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from elixir_planner.errors import ElixirError
from elixir_planner.plan.placement import DISK_ALIGN_BYTES
from elixir_planner.utils import system
from elixir_planner.utils.units import MIB, format_bytes, round_up

FOLDER_VARIABLE = "ELIXIR_DISK_DIR"
_PREFIX, _SUFFIX = "elixir-", ".tier"
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_BOUNCE_BYTES = 16 * MIB


def folder_of(disk_dir: str | os.PathLike[str] | None) -> Path:
    if disk_dir is not None and not (isinstance(disk_dir, str | os.PathLike) and os.fspath(disk_dir)):
        raise ElixirError(f"disk_dir must be the path of a folder, not {disk_dir!r}")
    return Path(os.path.expanduser(disk_dir or os.environ.get(FOLDER_VARIABLE) or system.cache_folder() / "disk"))


def is_in_memory(folder: Path) -> bool:
    """Of the mounts that hold the folder, the innermost counts, and of two at one place the later."""
    real = Path(os.path.realpath(folder))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in _IN_MEMORY


def _sweep(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _remove(descriptor: int, path: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not in a data loader's worker.
        with contextlib.suppress(OSError):
            path.unlink()
    os.close(descriptor)


def aligned_buffer(size_bytes: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), dtype=torch.uint8)


class DiskFile:
    """All of its space is reserved at once, so a disk that is too full shows before training starts."""

    def __init__(self, folder: Path, size_bytes: int) -> None:
        self.size_bytes, self._used_bytes = size_bytes, 0
        self.read_bytes = self.written_bytes = 0
        self._failure = ""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _sweep(folder)
            self._descriptor, name = tempfile.mkstemp(prefix=_PREFIX, dir=folder.absolute())
            self.path = Path(name + _SUFFIX)
            self.close = weakref.finalize(self, _remove, self._descriptor, self.path, os.getpid())
            with contextlib.suppress(OSError):  # Some network file systems have no locks, and so are never swept.
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            os.rename(name, self.path)  # Only now can another job's sweep see it.
            self._reserve()
        except (OSError, ValueError) as error:
            raise ElixirError(
                f"cannot reserve {format_bytes(size_bytes)} for the disk tier in {folder}: "
                f"{getattr(error, 'strerror', None) or error}. Free some space, or choose another folder with disk_dir="
            ) from error
        self._is_direct = self._try_direct()

    def _reserve(self) -> None:
        try:
            free_bytes = psutil.disk_usage(str(self.path.parent)).free
            if free_bytes < self.size_bytes:  # Trying would fill the disk for everyone, if only for a moment.
                raise OSError(errno.ENOSPC, f"only {format_bytes(free_bytes)} is free")
            os.posix_fallocate(self._descriptor, 0, self.size_bytes)
        except BaseException:
            self.close()
            raise

    def _try_direct(self) -> bool:
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            os.pwrite(self._descriptor, aligned_buffer(DISK_ALIGN_BYTES).numpy().data, 0)
        except OSError:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
            return False
        return True

    def zeros(self, numel: int, dtype: torch.dtype) -> "DiskTensor":
        start, self._used_bytes = (
            self._used_bytes,
            self._used_bytes + round_up(numel * dtype.itemsize, DISK_ALIGN_BYTES),
        )
        if self._used_bytes > self.size_bytes:
            raise ElixirError("the disk tier needs more room than the plan gave it. Please report this")
        return DiskTensor(self, start, numel, dtype)

    def transfer(self, buffer: torch.Tensor, offset_bytes: int, is_write: bool) -> None:
        """The buffer's address, its length and the offset must be whole blocks.

        After one failure all transfers fail, since a step may have stopped half way and must not be saved.
        """
        if self._failure:
            raise ElixirError(self._failure)
        view, position = buffer.numpy().data, offset_bytes
        try:
            if not self.close.alive or os.fstat(self._descriptor).st_size < self.size_bytes:
                raise OSError(errno.EIO, "the file has been cut off or closed")
            while len(view):
                count = (os.pwritev if is_write else os.preadv)(self._descriptor, [view], position)
                if not count:
                    raise OSError(errno.EIO, "the file has been cut off")
                view, position = view[count:], position + count
            if not self._is_direct:  # The next best thing: drop the pages at once.
                if is_write:
                    os.fdatasync(self._descriptor)
                os.posix_fadvise(self._descriptor, offset_bytes, len(buffer), os.POSIX_FADV_DONTNEED)
        except OSError as error:
            self._failure = (
                f"the disk tier cannot {'write' if is_write else 'read'} {self.path}: {error.strerror}. This run "
                "cannot go on. Its checkpoints are untouched: resume from the last one, with a disk_dir= that is sound"
            )
            raise ElixirError(self._failure) from error
        if is_write:
            self.written_bytes += len(buffer)
        else:
            self.read_bytes += len(buffer)


class DiskTensor:
    """A flat tensor in the file, or a slice of one, with the few methods of a tensor that a shard needs.

    They take any range, through a buffer of their own. A step uses `DiskQueue` instead, which copies nothing.
    """

    device = torch.device("cpu")

    def __init__(self, file: DiskFile, offset_bytes: int, numel: int, dtype: torch.dtype) -> None:
        self.file, self.offset_bytes, self._numel, self.dtype = file, offset_bytes, numel, dtype
        self.nbytes = numel * dtype.itemsize

    def __len__(self) -> int:
        return self._numel

    def __getitem__(self, span: slice) -> "DiskTensor":
        start, stop, _ = span.indices(self._numel)
        return DiskTensor(self.file, self.offset_bytes + start * self.dtype.itemsize, max(stop - start, 0), self.dtype)

    def _parts(self) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, int]]:
        """Stretches of the elements. Each has its view of a buffer, the buffer of whole blocks, and its offset."""
        step = _BOUNCE_BYTES // self.dtype.itemsize
        memory = aligned_buffer(round_up(min(self.nbytes, _BOUNCE_BYTES), DISK_ALIGN_BYTES) + DISK_ALIGN_BYTES)
        for start in range(0, self._numel, step):
            part = self[start : start + step]
            skipped = part.offset_bytes % DISK_ALIGN_BYTES
            blocks = memory[: round_up(skipped + part.nbytes, DISK_ALIGN_BYTES)]
            view = blocks[skipped : skipped + part.nbytes].view(self.dtype)
            yield slice(start, start + len(part)), view, blocks, part.offset_bytes - skipped

    def read_into(self, out: torch.Tensor) -> torch.Tensor:
        for span, view, blocks, offset_bytes in self._parts():
            self.file.transfer(blocks, offset_bytes, is_write=False)
            out[span].copy_(view)
        return out

    def to(self, device: torch.device | str, copy: bool = True) -> torch.Tensor:
        return self.read_into(torch.empty(self._numel, dtype=self.dtype, device=device))

    def copy_(self, source: torch.Tensor) -> None:
        for span, view, blocks, offset_bytes in self._parts():
            if view.nbytes < len(blocks):  # The first and the last block have the neighbours' elements too.
                for edge in {0, len(blocks) - DISK_ALIGN_BYTES}:
                    self.file.transfer(blocks[edge : edge + DISK_ALIGN_BYTES], offset_bytes + edge, is_write=False)
            view.copy_(source.expand(self._numel)[span])
            self.file.transfer(blocks, offset_bytes, is_write=True)

    def fill_(self, value: float) -> None:
        self.copy_(torch.tensor(value, dtype=self.dtype, device="cpu"))

    def zero_(self) -> None:
        self.fill_(0)

    def new_empty(self, numel: int) -> torch.Tensor:
        return torch.empty(numel, dtype=self.dtype, device="cpu")


def copy_from(out: torch.Tensor, shard: torch.Tensor | DiskTensor) -> torch.Tensor:
    """`out.copy_(shard)`, on whichever tier the shard is."""
    return shard.read_into(out) if isinstance(shard, DiskTensor) else out.copy_(shard)
