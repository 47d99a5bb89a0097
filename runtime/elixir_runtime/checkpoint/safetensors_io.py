"""Reads and writes safetensors files a stretch at a time.

The `safetensors` package writes only what is in memory all at once, and reads through a mapping, which counts
against the process and turns a file that shrinks into a crash.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils.units import round_up
from elixir_runtime.utils.serde import SAFETENSORS_CODES, SAFETENSORS_DTYPES, check_storable

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def raw(tensor: torch.Tensor) -> memoryview:
    """The bytes of a CPU tensor in row-major order: its own, if it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def sync(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def meta(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class TensorFile:
    """An open file whose header has been checked against its size."""

    def __init__(self, path: Path, remedy: str) -> None:
        self.path, self._remedy = path, remedy
        self._file = path.open("rb", buffering=0)
        try:
            self.entries = self._read_header()
        except BaseException:
            self.close()
            raise

    def damaged(self, problem: str) -> ElixirError:
        return ElixirError(f"{self.path} is damaged: {problem}. {self._remedy}")

    def _read_header(self) -> dict[str, Entry]:
        size_bytes = os.fstat(self._file.fileno()).st_size
        header_bytes = int.from_bytes(self._file.read(8), "little")
        if header_bytes > min(size_bytes - 8, _MAX_HEADER_BYTES):
            raise self.damaged("it is cut off, or is not a safetensors file")
        self._fill(memoryview(text := bytearray(header_bytes)), 8)
        entries = {}
        try:
            for name, listed in json.loads(text).items():
                if name != "__metadata__":
                    entries[name] = self._entry(name, listed, 8 + header_bytes, size_bytes)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self.damaged("its header cannot be read") from None
        return entries

    def _entry(self, name: str, listed: Any, base_bytes: int, size_bytes: int) -> Entry:
        if listed["dtype"] not in SAFETENSORS_DTYPES:
            raise ElixirError(f"{name} in {self.path} has the dtype {listed['dtype']}. Use unquantised weights")
        dtype, shape, (start, stop) = (
            SAFETENSORS_DTYPES[listed["dtype"]],
            tuple(listed["shape"]),
            listed["data_offsets"],
        )
        are_counts = all(type(number) is int and number >= 0 for number in (*shape, start, stop))
        if not are_counts or stop - start != math.prod(shape) * dtype.itemsize:
            raise self.damaged(f"the size of {name} does not fit its shape")
        if base_bytes + stop > size_bytes:
            raise self.damaged(f"it is cut off after {size_bytes:,} bytes")
        return Entry(dtype, shape, base_bytes + start)

    def _fill(self, buffer: memoryview, offset_bytes: int) -> None:
        self._file.seek(offset_bytes)
        while len(buffer):
            if not (count := self._file.readinto(buffer)):
                raise self.damaged("it is cut off")
            buffer = buffer[count:]

    def read_flat(self, name: str, start: int, stop: int) -> torch.Tensor:
        entry = self.entries[name]
        flat = torch.empty(stop - start, dtype=entry.dtype, device="cpu")
        self._fill(raw(flat), entry.offset_bytes + start * entry.dtype.itemsize)
        return flat

    def read(self, name: str) -> torch.Tensor:
        shape = self.entries[name].shape
        return self.read_flat(name, 0, math.prod(shape)).view(shape)

    def read_into(self, name: str, buffer: torch.Tensor) -> torch.Tensor:
        """The tensor, as a view of the start of a buffer of bytes."""
        entry = self.entries[name]
        self._fill(raw(buffer := buffer[: entry.nbytes]), entry.offset_bytes)
        return buffer.view(entry.dtype).view(entry.shape)

    def close(self) -> None:
        self._file.close()


def write_file(path: Path, metas: Mapping[str, torch.Tensor], contents: Iterable[Iterable[torch.Tensor]]) -> None:
    """`contents` gives the consecutive stretches of each tensor, in the order of `metas`."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, meta in sorted(metas.items(), key=lambda item: -item[1].itemsize):  # Widest first, so all are aligned.
        check_storable(name, meta)
        header[name] = {
            "dtype": SAFETENSORS_CODES[meta.dtype],
            "shape": meta.shape,
            "data_offsets": (end, end + meta.nbytes),
        }
        end += meta.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    with path.open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, stretches in zip(metas, contents, strict=True):
            start, stop = header[name]["data_offsets"]
            file.seek(8 + len(text) + start)
            if sum(file.write(raw(stretch.to(metas[name].dtype))) for stretch in stretches) != stop - start:
                raise ElixirError(f"{name} changed its size while it was being written. Save again")
        file.flush()
        os.fsync(file.fileno())
