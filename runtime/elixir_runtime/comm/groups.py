"""Collectives among a set of ranks, with errors that say what a rank was doing when it lost the others."""

import contextlib
import copy
import functools
import json
import uuid
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elixir_planner.errors import ElixirError
from elixir_runtime.utils.torch_compat import default_store, new_named_group, outside_modes

# torch 2.14 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. Collectives that only copy work on this, whatever the dtype."""
    return tensor.view(-1).view(torch.uint8)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Communicator:
    """Two process groups over the same ranks: `group` for tensors on the device, and a gloo one for the CPU.

    Both are our own, so that our collectives never pair up with the user's. With one rank there are no groups, and
    the methods for the CPU still work. Their `doing` goes into the error if another rank does not answer in time.
    """

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout_seconds: float) -> None:
        self.timeout_seconds, self.are_lost = timeout_seconds, False
        self.group: Any = None
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
        if self.size == 1:
            return
        self._ranks, self._device = dist.get_process_group_ranks(group or dist.group.WORLD), device
        token = torch.frombuffer(bytearray(uuid.uuid4().bytes), dtype=torch.uint8)
        token = token if "gloo" in dist.get_backend(group) else token.to(device)
        dist.broadcast(token, self._ranks[0], group=group)
        self._connect(f"elixir-{bytes(token.tolist()).hex()}")

    def _connect(self, name: str) -> None:
        self._name, timeout = name, timedelta(seconds=self.timeout_seconds)
        self.kv_store = dist.PrefixStore(name, default_store())
        # Unregistered, so that it outlives `destroy_process_group` on a rank that others still read from.
        self._control: Any = dist.ProcessGroupGloo(
            dist.PrefixStore("control", self.kv_store), self.rank, self.size, timeout
        )  # type: ignore[attr-defined]
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        self.group = new_named_group(self._ranks, f"{name}-data", backend, timeout)

    def among(self, members: list[int]) -> "Communicator":
        """A communicator for some of these ranks, this one among them. Only the members call this, and once."""
        some = copy.copy(self)
        some.rank, some.size, some.group = members.index(self.rank), len(members), None
        if some.size > 1:
            some._ranks = [self._ranks[member] for member in members]
            some._connect(f"{self._name}-{members[0]}-{len(members)}-{zlib.crc32(str(members).encode())}")
        return some

    def side_channel(self, name: str) -> "Communicator":
        """The same ranks, for another thread's small messages. Every rank calls this with the same new name."""
        side = copy.copy(self)
        if self.size > 1:
            store, timeout = dist.PrefixStore(name, self.kv_store), timedelta(seconds=self.timeout_seconds)
            side._control, side.group = dist.ProcessGroupGloo(store, self.rank, self.size, timeout), None
        return side

    def _finish(self, work: Any, doing: str) -> None:
        with self.reporting(doing):
            work.wait()

    def _lost(self, doing: str) -> ElixirError:
        self.are_lost = True
        return ElixirError(
            f"rank {self.rank} lost the other ranks while {doing}: one has died, or has not made the same call within "
            f"{self.timeout_seconds:g} s. Look at their logs, and make every rank run the same backward passes, "
            "steps and edits. ElixirModule(..., timeout=seconds) waits longer"
        )

    @outside_modes
    def all_gather_cpu(self, mine: torch.Tensor, doing: str) -> torch.Tensor:
        """Every rank's small CPU tensor, stacked."""
        if self.size == 1:
            return mine.unsqueeze(0)
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        self._finish(self._control.allgather([rows], [mine]), doing)
        return torch.stack(rows)

    def broadcast_cpu(self, tensor: torch.Tensor, source: int, doing: str) -> None:
        """Fill a contiguous CPU tensor from one rank."""
        if self.size > 1 and tensor.numel():
            options = dist.BroadcastOptions()
            options.rootRank = source
            self._finish(self._control.broadcast([as_bytes(tensor)], options), doing)

    def send(self, tensor: torch.Tensor, target: int, doing: str) -> Callable[[], None]:
        """Start sending a small CPU tensor. The function that is returned waits until it has gone."""
        return functools.partial(self._finish, self._control.send([tensor], target, 0), doing)

    def receive(self, tensor: torch.Tensor, source: int, doing: str) -> torch.Tensor:
        self._finish(self._control.recv([tensor], source, 0), doing)
        return tensor

    def broadcast_text(self, text: str, source: int, doing: str) -> str:
        data = bytearray(text.encode())
        length = torch.tensor([len(data)], device="cpu")
        self.broadcast_cpu(length, source, doing)
        data = data if self.rank == source else bytearray(int(length))
        if data:
            self.broadcast_cpu(torch.frombuffer(data, dtype=torch.uint8), source, doing)
        return data.decode()

    def broadcast_value(self, value: Any, source: int, doing: str) -> Any:
        """One rank's value, which JSON must be able to hold."""
        return json.loads(self.broadcast_text(json.dumps(value), source, doing))

    def gather_values(self, value: Any, doing: str) -> list[Any]:
        """Every rank's value, which JSON must be able to hold. It takes two exchanges: the lengths, then the texts."""
        data = json.dumps(value).encode()
        lengths = self.all_gather_cpu(torch.tensor([len(data)], device="cpu"), doing)
        padded = bytearray(data.ljust(int(lengths.max())))  # JSON ignores the spaces.
        rows = self.all_gather_cpu(torch.frombuffer(padded, dtype=torch.uint8), doing)
        return [json.loads(row.numpy().tobytes()) for row in rows]

    @contextlib.contextmanager
    def reporting(self, doing: str) -> Iterator[None]:
        """Report a RuntimeError inside as a lost rank. Use it around work that can fail only in its communication."""
        try:
            yield
        except (ElixirError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise self._lost(doing) from error

    def _collective(self, doing: str, collective: Any, *args: Any) -> None:
        with self.reporting(doing):
            collective(*args, group=self.group)

    def all_gather(self, full: torch.Tensor, shard: torch.Tensor) -> None:
        gather = self._gather_in_place if full.is_cpu else _all_gather
        self._collective("gathering weights", gather, as_bytes(full), as_bytes(shard))

    def _gather_in_place(self, full: torch.Tensor, shard: torch.Tensor, group: Any) -> None:
        """gloo's own all-gather and reduce-scatter each make a temporary copy of the full tensor."""
        parts = full.view(self.size, -1)
        parts[self.rank].copy_(shard)
        sends = [
            dist.broadcast(part, rank, group, async_op=True) for part, rank in zip(parts, self._ranks, strict=True)
        ]
        for send in filter(None, sends):
            send.wait()

    def reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor) -> None:
        """May overwrite all of `full`."""
        if full.is_cpu:
            self.all_reduce(full)
            shard.copy_(full.view(self.size, -1)[self.rank])
        else:
            self._collective("reducing gradients", _reduce_scatter, _as_real(shard), _as_real(full))

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self._collective("reducing gradients", dist.all_reduce, _as_real(tensor))

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._collective("copying rank 0's tensors", dist.broadcast, as_bytes(tensor), self._ranks[0])

    def close(self) -> None:
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)
        self.group = self._control = None
