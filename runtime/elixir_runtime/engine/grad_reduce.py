"""Collects each chunk's gradient in a whole buffer, and averages it into the shards.

Note [Additive reduction]: a buffer opens holding this rank's shard of the sum so far, and zeros elsewhere. Local
gradients are added at 1/nproc, and the buffers are summed over the ranks. A chunk can so be reduced any number of
times, complete or not: accumulation, late gradients and ranks that skip a branch all come out right.

Note [Lazy clipping]: an update applies the factor of `max_norm` on its way, and leaves the shards as they were. Until
a gradient is cleared, which is what usually comes next, reads apply the factor too, and so does whatever adds to it.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch

from elixir_planner.utils.dtypes import state_dtype
from elixir_runtime.comm.groups import Peers
from elixir_runtime.memory.buffer_pool import Cache, Lease
from elixir_runtime.memory.flat_param import Slot, Store
from elixir_runtime.memory.streams import Lanes
from elixir_runtime.utils.torch_compat import outside_modes


def piece_norms(store: Store, pieces: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch._foreach_norm(pieces, 2, dtype=state_dtype(store.dtype)))


class Gradients:
    def __init__(self, stores: list[Store], cache: Cache, lanes: Lanes, peers: Peers) -> None:
        self._stores, self._cache, self._lanes, self._peers = stores, cache, lanes, peers
        self.scale = 1.0  # The loss scale of everything held.
        self.open_buffers: dict[int, Lease] = {}
        self._unwritten: dict[int, set[Slot]] = {}  # Parts of open buffers that hold nothing yet.
        self._live: set[int] = set()  # Chunks whose shard holds a sum.
        self.waiting: dict[int, list[tuple[Slot, torch.Tensor, float]]] = defaultdict(list)  # For a closed buffer.
        self.waiting_bytes = 0
        self.wants_norms = False
        self.norms: dict[int, torch.Tensor] = {}  # Of the pieces that went to the host, taken on the way.
        self.clipping: dict[Slot, torch.Tensor] = {}  # Factors that the shards still lack. See Note [Lazy clipping].
        self.downloaded_bytes = 0

    @outside_modes
    def open(self, store: Store, offset_bytes: int) -> None:
        if store.index not in self.open_buffers:
            live, owned, summed = store.index in self._live, store.owned, store.grad
            if store.whole_grad is None:
                lease, after = self._cache.take(store, offset_bytes)
                lane = self._lanes.upload
            else:
                lease, after, lane = Lease(store.whole_grad), [], self._lanes.compute
            whole, shard = lease.tensor, self._shard(store)

            def prepare() -> None:
                if live:
                    whole[: shard.start].zero_()
                    whole[shard.stop :].zero_()
                    if store.whole_grad is None:
                        whole[owned].copy_(summed, non_blocking=True)
                elif store.whole_grad is None:
                    whole.zero_()

            # The last update may still be reading the shard that this buffer is, or will be reduced into.
            lease.filled = lane.run(prepare, [*after, store.reduced, *store.updated, self._lanes.settled])
            self.open_buffers[store.index] = lease
            self._unwritten[store.index] = set() if live else set(store.slots)
        for slot, grad, scale in self.waiting.pop(store.index, ()):
            self.waiting_bytes -= grad.numel() * grad.element_size()
            self.deposit(slot, grad, scale)

    def _shard(self, store: Store) -> slice:
        """This rank's share, even of a gradient that every rank keeps whole."""
        numel = store.chunk.numel // self._peers.size
        return slice(self._peers.rank * numel, (self._peers.rank + 1) * numel)

    def deposit(self, slot: Slot, grad: torch.Tensor, scale: float) -> None:
        """Add a local gradient that carries the loss scale `scale`."""
        lease = self.open_buffers.get(slot.store.index)
        if lease is None:
            self.hold(slot, grad, scale)
            return
        whole, targets = lease.ready(self._lanes.compute), slot.store.grad_targets
        target = targets[slot] if targets else slot.within(whole)
        if grad.requires_grad or grad.layout != torch.strided:
            grad = grad.detach().to_dense()
        share, unwritten = self.scale / scale / self._peers.size, self._unwritten[slot.store.index]
        if slot not in unwritten:
            target.add_(grad, alpha=share)
        elif share == 1:
            target.copy_(grad)
        else:
            torch.mul(grad, share, out=target)
        unwritten.discard(slot)

    def hold(self, slot: Slot, grad: torch.Tensor, scale: float) -> None:
        """Keep a gradient until its chunk's buffer next opens."""
        self.waiting[slot.store.index].append((slot, grad, scale))
        self.waiting_bytes += grad.numel() * grad.element_size()

    def reduce(self, store: Store) -> None:
        lanes, peers = self._lanes, self._peers
        lease = self.open_buffers.pop(store.index)
        whole = lease.tensor
        for slot in self._unwritten.pop(store.index):
            if store.whole_grad is not None:
                whole[slot.span].zero_()
        mine, summed, after = whole[store.owned], store.grad, [lease.filled, lanes.compute.mark()]
        if store.is_sharded:
            after = [lanes.network.run(lambda: peers.reduce_scatter(mine, whole), after)]
        elif peers.size > 1:
            after = [lanes.network.run(lambda: peers.all_reduce(whole), after)]
        self.norms.pop(store.index, None)
        if store.whole_grad is None:
            to_host = store.placement.grads == "host"
            self.downloaded_bytes += summed.nbytes * to_host

            def put_away() -> None:
                if to_host and self.wants_norms:
                    self.norms[store.index] = piece_norms(store, [mine[slot.piece] for slot in store.slots])
                summed.copy_(mine, non_blocking=True)

            after = [lanes.download.run(put_away, after)]
            del self._cache.leases[store.index]
        lease.used = store.reduced = after[-1]
        self._live.add(store.index)

    def reduce_open(self) -> None:
        """Finish what `no_sync` left. The same buffers are open on every rank."""
        for index in sorted(self.open_buffers):
            self.reduce(self._stores[index])

    def rescale(self, scale: float) -> None:
        """Gradients that are never cleared must not pin the loss scale."""
        for store in self._stores if scale != self.scale else ():
            if store.index in self._live or store.index in self.open_buffers:
                store.settle()
                (store.grad if store.whole_grad is None else store.whole_grad).mul_(scale / self.scale)
                self._lanes.settled = self._lanes.compute.mark()
                self.norms.pop(store.index, None)
        self.scale = scale

    def apply_clipping(self, slots: Iterable[Slot]) -> None:
        """Make the shards of these gradients hold the clipped values."""
        if not self.clipping:
            return
        by_store = defaultdict(list)
        for slot in [slot for slot in slots if slot in self.clipping]:
            by_store[slot.store].append((slot, self.clipping.pop(slot)))
        for store, factors in by_store.items():
            store.settle()
            for slot, factor in factors:
                store.grad_pieces[slot].mul_(factor.to(store.grad.device))
            self.norms.pop(store.index, None)
            self._lanes.settled = self._lanes.compute.mark()
            store.updated = [self._lanes.settled]

    def clear(self, slots: list[Slot]) -> None:
        for slot in slots:
            slot.has_grad = False
            self.clipping.pop(slot, None)
        for store in {slot.store for slot in slots}:
            if not any(slot.has_grad for slot in store.slots):
                self._live.discard(store.index)
                self.open_buffers.pop(store.index, None)
                continue
            store.settle()
            self.norms.pop(store.index, None)
            for slot in store.slots:
                if not slot.has_grad:
                    store.grad[slot.piece].zero_()
                    if store.whole_grad is not None:
                        store.whole_grad[slot.span].zero_()
            self._lanes.settled = self._lanes.compute.mark()
