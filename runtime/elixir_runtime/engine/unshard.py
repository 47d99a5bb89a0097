"""Brings whole, current weights to the device."""

import torch

from elixir_runtime.comm.groups import Peers
from elixir_runtime.memory.buffer_pool import Cache, Lease
from elixir_runtime.memory.flat_param import Store
from elixir_runtime.memory.streams import Lanes
from elixir_runtime.utils.torch_compat import outside_modes


class Weights:
    def __init__(self, stores: list[Store], cache: Cache, lanes: Lanes, peers: Peers) -> None:
        self.cache, self._lanes, self._peers = cache, lanes, peers
        self._resident = {store.index: Lease(store.whole) for store in stores if store.whole is not None}
        self.uploaded_bytes = 0

    def present(self, store: Store) -> Lease | None:
        """Weights whose update has not reached the device yet count as absent."""
        if store.stale:
            return None
        return self._resident.get(store.index) or self.cache.leases.get(store.index)

    def would_block(self, store: Store) -> bool:
        return self._lanes.upload.blocks_on(store.updated)

    @outside_modes
    def fetch(self, store: Store, offset_bytes: int) -> bool:
        """Queue the upload and the all-gather that the chunk needs. Returns whether it needed any."""
        lanes, peers, held = self._lanes, self._peers, self.present(store)
        # What a cache holds may differ between ranks, so it spares a transfer only when there is one rank.
        if held and (store.whole is not None or (peers.size == 1 and held.span.start == offset_bytes)):
            return False
        if store.whole is None:
            lease, after = self.cache.take(store, offset_bytes)
        else:
            lease, after = self._resident[store.index], []
        after += store.updated
        shard = lease.tensor[store.owned] if store.device_weights is None else store.device_weights
        source = store.weights
        if store.device_weights is None or (store.stale and source is not shard):
            after = [lanes.upload.run(lambda: shard.copy_(source, non_blocking=True), after)]
            self.uploaded_bytes += source.nbytes
        if store.is_sharded:
            whole: torch.Tensor = lease.tensor
            after = [lanes.network.run(lambda: peers.all_gather(whole, shard), after)]
        lease.filled = store.fetched = after[0] if len(after) == 1 else lanes.upload.run(lambda: None, after)
        lease.awaited = store.stale = False
        return True

    def outdate(self, store: Store) -> None:
        """The owned weights have changed."""
        self.cache.leases.pop(store.index, None)
        store.stale = not store.is_plain
