"""Collects each chunk's gradient in a full buffer on the device, and averages it into the shards.

A chunk's buffer is opened, takes the gradients of its parameters as autograd makes them, and is then reduced. A
gradient that comes while the buffer is closed waits for it to be opened again.

Note [Additive reduction]: a buffer opens holding this rank's shard of the sum so far, and zeros elsewhere. Local
gradients are divided by the number of ranks as they are added, and the buffers are then summed over the ranks. So a
chunk can be reduced any number of times, complete or not: accumulation, late gradients and ranks that skip a branch
all come out right.

Note [Lazy clipping]: an update multiplies the gradient by the factor of `max_norm` as it reads it, and leaves the
shards as they were. Usually the gradient is cleared next, and that has saved a pass over it. Until then, the factor
is kept in `clipping`, and is applied by whatever reads the gradient or adds to it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

import torch

from elixir_planner.utils.dtypes import state_dtype
from elixir_runtime.comm.groups import Communicator
from elixir_runtime.memory.buffer_pool import Allocation, BufferPool
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot
from elixir_runtime.memory.streams import Streams
from elixir_runtime.utils.observability import profiled
from elixir_runtime.utils.torch_compat import norms_of, outside_modes


def piece_norms(flat_param: FlatParam, pieces: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(norms_of(pieces, state_dtype(flat_param.dtype))))


class GradReducer:
    def __init__(self, flat_params: list[FlatParam], pool: BufferPool, streams: Streams, comm: Communicator) -> None:
        self._flat_params, self._pool, self._streams, self._comm = flat_params, pool, streams, comm
        self.scale = 1.0  # The loss scale of everything held.
        self.open_buffers: dict[int, Allocation] = {}
        self._unwritten: dict[int, set[ParamSlot]] = {}  # Parts of open buffers that hold nothing yet.
        self._live: set[int] = set()  # Chunks whose shard holds a sum.
        self.waiting: dict[int, list[tuple[ParamSlot, torch.Tensor, float]]] = defaultdict(list)  # For a closed buffer.
        self.waiting_bytes = 0
        self.wants_norms = False
        self.norms: dict[int, torch.Tensor] = {}  # Of the pieces that went to the host, taken on the way.
        # Factors that the shards still lack. See Note [Lazy clipping].
        self.clipping: dict[ParamSlot, torch.Tensor] = {}
        self.downloaded_bytes = 0

    @outside_modes
    def open(self, flat_param: FlatParam, offset_bytes: int) -> None:
        """Get a chunk's buffer ready, at this offset in the pool if it has no lasting one, and add what was waiting."""
        if flat_param.index not in self.open_buffers:
            live, owned, summed = flat_param.index in self._live, flat_param.owned, flat_param.grad
            if flat_param.full_grad is None:
                allocation, after = self._pool.take(flat_param, offset_bytes, flat_param.grad_dtype)
                stream = self._streams.upload
            else:
                allocation, after, stream = Allocation(flat_param.full_grad), [], self._streams.compute
            full, shard = allocation.tensor, self._shard(flat_param)

            def prepare() -> None:
                if live:
                    full[: shard.start].zero_()
                    full[shard.stop :].zero_()
                    if flat_param.full_grad is None:
                        full[owned].copy_(summed, non_blocking=True)
                elif flat_param.full_grad is None:
                    full.zero_()

            # The last update may still be reading the shard that this buffer is, or will be reduced into.
            allocation.filled = stream.run(
                prepare, [*after, flat_param.reduced, *flat_param.updated, self._streams.last_compute]
            )
            self.open_buffers[flat_param.index] = allocation
            self._unwritten[flat_param.index] = set() if live else set(flat_param.slots)
        for slot, grad, scale in self.waiting.pop(flat_param.index, ()):
            self.waiting_bytes -= grad.numel() * grad.element_size()
            self.accumulate_grad(slot, grad, scale)

    def _shard(self, flat_param: FlatParam) -> slice:
        """The elements whose sum so far this rank contributes, even of a gradient that every rank keeps in full."""
        numel = flat_param.chunk.numel // self._comm.size
        return slice(self._comm.rank * numel, (self._comm.rank + 1) * numel)

    def accumulate_grad(self, slot: ParamSlot, grad: torch.Tensor, scale: float) -> None:
        """Add a local gradient that carries the loss scale `scale`."""
        flat_param = slot.flat_param
        allocation = self.open_buffers.get(flat_param.index)
        if allocation is None:
            self.hold(slot, grad, scale)
            return
        full = allocation.tensor if allocation.awaited else allocation.ready(self._streams.compute)
        target = flat_param.grad_targets.get(slot)
        if target is None:
            target = slot.within(full)
        if grad.requires_grad or grad.layout != torch.strided:
            grad = grad.detach().to_dense()
        fraction, unwritten = self.scale / scale / self._comm.size, self._unwritten[flat_param.index]
        if slot not in unwritten:
            target.add_(grad, alpha=fraction)
        elif fraction == 1:
            target.copy_(grad)
        elif grad.dtype != target.dtype:  # The product must not be rounded to 16 bits.
            target.copy_(grad).mul_(fraction)
        else:
            torch.mul(grad, fraction, out=target)
        unwritten.discard(slot)

    def hold(self, slot: ParamSlot, grad: torch.Tensor, scale: float) -> None:
        """Keep a gradient until its chunk's buffer next opens."""
        self.waiting[slot.flat_param.index].append((slot, grad, scale))
        self.waiting_bytes += grad.numel() * grad.element_size()

    def reduce(self, flat_param: FlatParam) -> None:
        """Queue the sum of an open buffer over the ranks, and the copy of this rank's shard to where it lives."""
        with profiled("reduce", flat_param.name):
            self._reduce(flat_param)

    def _reduce(self, flat_param: FlatParam) -> None:
        streams, comm = self._streams, self._comm
        allocation = self.open_buffers.pop(flat_param.index)
        full = allocation.tensor
        for slot in self._unwritten.pop(flat_param.index):
            if flat_param.full_grad is not None:
                full[slot.span].zero_()
        mine, summed, after = (
            full[flat_param.owned],
            flat_param.grad,
            [allocation.filled, streams.compute.record_event()],
        )
        if flat_param.is_sharded:
            after = [streams.network.run(lambda: comm.reduce_scatter(mine, full), after)]
        elif comm.size > 1:
            after = [streams.network.run(lambda: comm.all_reduce(full), after)]
        self.norms.pop(flat_param.index, None)
        if flat_param.full_grad is None:
            to_host = flat_param.placement.grads == "host"
            if to_host:
                self.downloaded_bytes += summed.nbytes

            def put_away() -> None:
                if to_host and self.wants_norms:
                    self.norms[flat_param.index] = piece_norms(
                        flat_param, [mine[slot.piece] for slot in flat_param.slots]
                    )
                summed.copy_(mine, non_blocking=True)

            after = [streams.download.run(put_away, [*after, flat_param.deferred])]
            del self._pool.allocations[flat_param.index]
        allocation.used = flat_param.reduced = after[-1]
        self._live.add(flat_param.index)

    def reduce_open(self) -> None:
        """Finish what `no_sync` left. The same buffers are open on every rank."""
        for index in sorted(self.open_buffers):
            self.reduce(self._flat_params[index])

    def rescale(self, scale: float) -> None:
        """Convert the gradients that are held to another loss scale, which can so change even if they are never
        cleared.
        """
        if scale == self.scale:
            return
        for flat_param in self._flat_params:
            if flat_param.index in self._live or flat_param.index in self.open_buffers:
                flat_param.wait()
                (flat_param.grad if flat_param.full_grad is None else flat_param.full_grad).mul_(scale / self.scale)
                self._streams.last_compute = self._streams.compute.record_event()
                self.norms.pop(flat_param.index, None)
        self.scale = scale

    def apply_clipping(self, slots: Iterable[ParamSlot]) -> None:
        """Make the shards of these gradients hold the clipped values."""
        if not self.clipping:
            return
        by_flat_param = defaultdict(list)
        for slot in [slot for slot in slots if slot in self.clipping]:
            by_flat_param[slot.flat_param].append((slot, self.clipping.pop(slot)))
        for flat_param, factors in by_flat_param.items():
            flat_param.wait()
            for slot, factor in factors:
                flat_param.grad_pieces[slot].mul_(factor.to(flat_param.grad.device))
            self.norms.pop(flat_param.index, None)
            self._streams.last_compute = self._streams.compute.record_event()
            flat_param.updated = [self._streams.last_compute]

    def shared_clipping(self, slots: Collection[ParamSlot]) -> torch.Tensor | float:
        """The one factor that all of these gradients still lack. Factors that differ are applied first."""
        factors = [self.clipping.get(slot) for slot in slots] if self.clipping else []
        if factors and factors[0] is not None and all(factor is factors[0] for factor in factors):
            return factors[0]
        self.apply_clipping(slots)
        return 1.0

    def clear(self, slots: list[ParamSlot]) -> None:
        """Drop these parameters' gradients. Memory is zeroed only where others in the same chunk keep theirs."""
        for slot in slots:
            slot.has_grad = False
        if self.clipping:
            for slot in slots:
                self.clipping.pop(slot, None)
        for flat_param in {slot.flat_param for slot in slots}:
            if not any(slot.has_grad for slot in flat_param.slots):
                self._live.discard(flat_param.index)
                self.open_buffers.pop(flat_param.index, None)
                continue
            flat_param.wait()
            self.norms.pop(flat_param.index, None)
            for slot in flat_param.slots:
                if not slot.has_grad:
                    flat_param.grad[slot.piece].zero_()
                    if flat_param.full_grad is not None:
                        flat_param.full_grad[slot.span].zero_()
            self._streams.last_compute = self._streams.compute.record_event()

    def close(self) -> None:
        for held in (self.open_buffers, self.waiting, self.norms, self.clipping):
            held.clear()
        self._pool.close()
