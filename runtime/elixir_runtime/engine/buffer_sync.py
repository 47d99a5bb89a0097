"""Keeps buffers in step as DDP does: rank 0's are copied before each forward that follows a training one."""

from collections import defaultdict

import torch
from torch import nn

from elixir_runtime.comm.negotiation import Negotiator, Request, RequestKind
from elixir_runtime.memory.streams import Streams
from elixir_runtime.utils.torch_compat import copy_all


class BufferSync:
    """A rank may have to join a broadcast before its own forward needs it, because a faster rank asked.

    It then keeps what it received, and applies it in its own next `sync`.
    """

    def __init__(self, module: nn.Module, streams: Streams, negotiator: Negotiator) -> None:
        self._module, self._streams, self._negotiator = module, streams, negotiator
        self.due = False
        self._received: list[torch.Tensor] | None = None  # From a broadcast that a faster rank asked for.
        self._own: list[torch.Tensor] | None = None  # This rank's values at that time.
        negotiator.handlers[RequestKind.BUFFERS] = self._on_broadcast

    def _groups(self) -> list[list[torch.Tensor]]:
        groups = defaultdict(list)
        for buffer in self._module.buffers():
            if buffer.layout == torch.strided and buffer.numel():
                groups[buffer.dtype].append(buffer.data)  # `.data`: an earlier forward may have saved the buffer.
        return list(groups.values())

    def _flatten(self, group: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([buffer.reshape(-1).to(self._streams.device) for buffer in group])

    def _on_broadcast(self, request: Request, mine: bool) -> None:
        streams, comm = self._streams, self._negotiator.comm
        flats = [self._flatten(group) for group in self._groups()]
        self._own = None if mine else [flat.clone() for flat in flats]
        sent = streams.network.run(lambda: list(map(comm.broadcast, flats)), [streams.compute.record_event()])
        streams.compute.wait([sent])
        self._received, self._arrived = flats, sent

    def sync(self) -> None:
        if self._negotiator.comm.size == 1 or not (groups := self._groups()):
            return
        if self._received is None:
            self._negotiator.ask(Request(RequestKind.BUFFERS, torch.is_grad_enabled()))
        self._streams.compute.wait([self._arrived])
        for number, (group, flat) in enumerate(zip(groups, self._received or (), strict=True)):
            if self._own is not None:  # What the user has edited since then stays.
                now = self._flatten(group)
                flat = torch.where(now == self._own[number], flat, now)
            parts = flat.split([buffer.numel() for buffer in group])
            copy_all(group, [part.view(b.shape) for part, b in zip(parts, group, strict=True)])
        self.forget()

    def forget(self) -> None:
        self._received = self._own = None
