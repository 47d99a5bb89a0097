"""Moves what a block saves for backward to the host, and brings it back one block ahead of its use.

Note [Activation hazards]: device memory belongs to the compute stream. A tensor is let go only after compute has
waited for its download, and an upload starts only after compute has reached the point of its allocation.
"""

import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.plan.placement import ALIGN_BYTES, MIN_OFFLOAD_BYTES
from elixir_planner.utils.units import round_up
from elixir_runtime.engine.engine import Engine
from elixir_runtime.memory.streams import Done, Lanes


class _Parcel:
    """One storage. `device` is None while it is only on the host."""

    def __init__(self, host: torch.Tensor, device: torch.Tensor, lanes: Lanes, after: Done) -> None:
        self.host, self._lanes = host, lanes
        self.device: torch.Tensor | None = device
        self.moved = lanes.download.run(lambda: host.copy_(device, non_blocking=True), [lanes.compute.mark(), after])

    def let_go(self) -> None:
        self._lanes.compute.wait([self.moved])
        self.device = None

    def bring_back(self) -> torch.Tensor:
        if self.device is None:
            lanes, host = self._lanes, self.host
            self.device = device = torch.empty_like(host, device=lanes.device)
            self.moved = lanes.upload.run(
                lambda: device.copy_(host, non_blocking=True), [lanes.compute.mark(), self.moved]
            )
        return self.device

    def __del__(self) -> None:
        if self.device is not None and self.device.is_cuda:
            self._lanes.compute.wait([self.moved])


class Visit:
    """One call of a block, and the hooks that move its saved tensors."""

    def __init__(self, shelf: "Shelf", previous: "Visit | None") -> None:
        self._shelf, self._lanes = shelf, shelf.engine.lanes
        self._parcels: weakref.WeakSet[_Parcel] = weakref.WeakSet()
        self._by_storage: Any = WeakIdKeyDictionary()
        self._previous = previous

    def pack(self, tensor: torch.Tensor) -> Any:
        if not self._shelf.takes(tensor):
            return tensor.detach(), tensor._version
        storage = tensor.untyped_storage()
        version, found = self._by_storage.get(storage, (None, lambda: None))
        if version != tensor._version or (parcel := found()) is None:
            if (parcel := self._shelf.put(storage)) is None:  # A larger batch than planned, or a second forward.
                return tensor.detach(), tensor._version
            self._parcels.add(parcel)
            self._by_storage[storage] = tensor._version, weakref.ref(parcel)
        return parcel, (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(self, packed: Any) -> torch.Tensor:
        held, details = packed
        if not isinstance(held, _Parcel):
            if held._version != details:  # Autograd leaves this check to whoever installs hooks.
                raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
            return held  # type: ignore[no-any-return]
        self.prefetch()
        if self._previous is not None:
            self._previous.prefetch()
            self._previous = None
        raw = held.bring_back()
        self._lanes.compute.wait([held.moved])
        return raw.new_empty(0, dtype=details[0]).set_(raw.untyped_storage(), details[3], details[1], details[2])

    def prefetch(self) -> None:
        for parcel in list(self._parcels):
            parcel.bring_back()

    def let_go(self) -> None:
        for parcel in list(self._parcels):
            parcel.let_go()


class Shelf:
    """One block's host memory. It is filled from the start again once nothing on it is needed."""

    def __init__(self, engine: Engine, size_bytes: int) -> None:
        self.engine = engine
        self._memory = engine.memory.zeros("host", size_bytes, torch.uint8)
        self._used_bytes = 0
        self._parcels: weakref.WeakSet[_Parcel] = weakref.WeakSet()
        self._weights = {store.whole.data_ptr() for store in engine.stores if store.whole is not None}
        self.moved_bytes = 0

    def takes(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.device != self.engine.device:
            return False
        storage = tensor.untyped_storage()
        plain = not (tensor.is_conj() or tensor.is_neg())
        return (
            plain
            and round_up(storage.nbytes(), ALIGN_BYTES) >= MIN_OFFLOAD_BYTES
            and storage.data_ptr() not in self._weights
        )

    def put(self, storage: torch.UntypedStorage) -> _Parcel | None:
        start = self._used_bytes if self._parcels else 0
        if start + storage.nbytes() > len(self._memory):
            return None
        self._used_bytes = start + round_up(storage.nbytes(), ALIGN_BYTES)
        self.moved_bytes += storage.nbytes()
        lanes, raw = (
            self.engine.lanes,
            torch.empty(0, dtype=torch.uint8, device=self.engine.device).set_(storage),
        )
        parcel = _Parcel(self._memory[start : start + storage.nbytes()], raw, lanes, lanes.upload.tail)
        self._parcels.add(parcel)
        return parcel
