"""Keeps buffers in step as DDP does: rank 0's are copied before each forward that follows a training one."""

from collections import defaultdict

import torch
from torch import nn

from elixir_runtime.comm.negotiation import Agreement, Kind, Wish
from elixir_runtime.memory.streams import Lanes


class Buffers:
    def __init__(self, module: nn.Module, lanes: Lanes, agreement: Agreement) -> None:
        self._module, self._lanes, self._agreement = module, lanes, agreement
        self.due = False
        self._received: list[torch.Tensor] | None = None  # From a broadcast that a faster rank asked for.
        self._own: list[torch.Tensor] | None = None  # This rank's values at that time.
        agreement.handlers[Kind.BUFFERS] = self._on_broadcast

    def _groups(self) -> list[list[torch.Tensor]]:
        groups = defaultdict(list)
        for buffer in self._module.buffers():
            if buffer.layout == torch.strided and buffer.numel():
                groups[buffer.dtype].append(buffer.data)  # `.data`: an earlier forward may have saved the buffer.
        return list(groups.values())

    def _flatten(self, group: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([buffer.reshape(-1).to(self._lanes.device) for buffer in group])

    def _on_broadcast(self, wish: Wish, mine: bool) -> None:
        lanes, peers = self._lanes, self._agreement.peers
        flats = [self._flatten(group) for group in self._groups()]
        self._own = None if mine else [flat.clone() for flat in flats]
        sent = lanes.network.run(lambda: list(map(peers.broadcast, flats)), [lanes.compute.mark()])
        lanes.compute.wait([sent])
        self._received, self._arrived = flats, sent

    def sync(self) -> None:
        if self._agreement.peers.size == 1 or not (groups := self._groups()):
            return
        if self._received is None:
            self._agreement.ask(Wish(Kind.BUFFERS, torch.is_grad_enabled()))
        self._lanes.compute.wait([self._arrived])
        for number, (group, flat) in enumerate(zip(groups, self._received or (), strict=True)):
            if self._own is not None:  # What the user has edited since then stays.
                now = self._flatten(group)
                flat = torch.where(now == self._own[number], flat, now)
            parts = flat.split([buffer.numel() for buffer in group])
            torch._foreach_copy_(group, [part.view(b.shape) for part, b in zip(parts, group, strict=True)])
        self.forget()

    def forget(self) -> None:
        self._received = self._own = None
