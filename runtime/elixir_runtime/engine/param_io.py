"""Reads and writes one parameter's whole weight, gradient or optimizer state, wherever its pieces are."""

from typing import Any

import torch

from elixir_planner.utils.dtypes import state_dtype
from elixir_runtime.comm.negotiation import Agreement, Kind, Wish
from elixir_runtime.memory import master_weights
from elixir_runtime.memory.flat_param import Slot
from elixir_runtime.memory.streams import Lanes

from .executor import Executor
from .grad_reduce import Gradients
from .unshard import Weights

# What to read or write. The numbers from STATE on are the optimizer's tensors.
WEIGHT, GRAD, STATE = 0, 1, 2
_WHOLE_CHUNK = 1  # In a wish to read: not only this parameter, but all that share its chunk.
_TILE_NUMEL = 2**22  # Bounds the temporaries of converting masters.


def _tiles(piece: slice) -> list[tuple[slice, slice]]:
    """Parts of a piece, counted from the start of the shard and from its own."""
    bounds = [(start, min(start + _TILE_NUMEL, piece.stop)) for start in range(piece.start, piece.stop, _TILE_NUMEL)]
    return [(slice(start, stop), slice(start - piece.start, stop - piece.start)) for start, stop in bounds]


def _checksum(flat: torch.Tensor) -> int:
    words = flat.view(torch.uint8)
    parts = [words[start : start + 2**20] for start in range(0, len(words), 2**20)]
    weights = torch.arange(1, min(len(words), 2**20) + 1, device=flat.device)
    return int(sum((part * weights[: len(part)]).sum() for part in parts))


class Access:
    def __init__(
        self,
        slots: list[Slot],
        weights: Weights,
        gradients: Gradients,
        executor: Executor,
        lanes: Lanes,
        agreement: Agreement,
    ) -> None:
        self._slots, self._weights, self._gradients, self._executor = slots, weights, gradients, executor
        self._lanes, self._agreement, self._peers = lanes, agreement, agreement.peers
        agreement.handlers[Kind.READ] = self._on_read

    def dtype(self, slot: Slot, what: int) -> torch.dtype:
        store = slot.store
        scaled = what == GRAD and self._gradients.scale != 1
        wide = what >= STATE or scaled or (what == WEIGHT and store.extra is not None)
        return state_dtype(store.dtype) if wide else store.dtype

    def read_piece(self, slot: Slot, what: int, out: torch.Tensor) -> None:
        """This rank's own elements: masters for weights, and gradients without the loss scale."""
        store = slot.store
        store.settle()
        if what != WEIGHT:
            out.copy_((store.grad if what == GRAD else store.state[what - STATE])[slot.piece])
            if what == GRAD and self._gradients.scale != 1:
                out.div_(self._gradients.scale)
            if what == GRAD and slot in self._gradients.clipping:
                out.mul_(self._gradients.clipping[slot].to(out.device))
            return
        for here, there in _tiles(slot.piece):
            extra = None if store.extra is None else store.extra[here]
            weights = store.weights[here]
            out[there].copy_(master_weights.join(weights if extra is None else weights.to(extra.device), extra))
        if slot.short is not None:
            bits, short = out.view(torch.int32), slot.short.to(out.device)
            bits[short] += (bits[short] & 0xFFFF) == 0x7FFF
        if slot.has_strayed():
            values = slot.flattened(slot.parameter.detach())[slot.part].to(out.device)
            out.copy_(torch.where(out.to(store.dtype) == values, out, values))

    def write_piece(self, slot: Slot, what: int, piece: torch.Tensor) -> None:
        """Replace this rank's own elements. Every rank must do so for the same parameter."""
        store = slot.store
        store.settle()
        if what == GRAD:
            scale = self._gradients.scale
            store.grad[slot.piece].copy_(piece if scale == 1 else piece.to(self.dtype(slot, GRAD)) * scale)
            self._gradients.clipping.pop(slot, None)
            self._gradients.norms.pop(store.index, None)
        elif what >= STATE:
            store.state[what - STATE][slot.piece].copy_(piece)
        else:
            slot.reclaim()
            self._write_weights(slot, piece)
            self._weights.outdate(store)
        store.updated = [self._lanes.compute.mark()]

    def _write_weights(self, slot: Slot, piece: torch.Tensor) -> None:
        store, shorts = slot.store, []
        if store.extra is None or (piece.dtype == store.dtype == torch.bfloat16):
            store.weights[slot.piece].copy_(piece)
            if store.extra is not None:
                store.extra[slot.piece].zero_()
        else:
            for here, there in _tiles(slot.piece):
                master = piece[there].to(store.extra.device, torch.float32)
                weights = torch.empty_like(master, dtype=store.dtype)
                short = master_weights.split(master, weights, store.extra[here])
                store.weights[here].copy_(weights)
                shorts += [] if short is None else [short.nonzero().flatten().cpu() + there.start]
        slot.short = torch.cat(shorts) if shorts else None

    def read(self, slot: Slot, what: int, device: torch.device | str = "cpu") -> torch.Tensor:
        """A copy of the whole tensor. One rank may call this alone."""
        with self._agreement.lock, torch.no_grad():
            flat: torch.Tensor
            if self._peers.size > 1 and (slot.store.is_sharded or what == GRAD):
                self._executor.leave_schedule()
                flat = self._agreement.ask(Wish(Kind.READ, slot.index, what)).to(device)
            else:
                self._finish_gradient(slot, what)
                flat = torch.empty(slot.meta.numel(), dtype=self.dtype(slot, what), device=device)
                self.read_piece(slot, what, flat)
            return slot.shaped(flat)

    def read_all(self, slots: list[Slot], what: int) -> dict[Slot, torch.Tensor]:
        """`read` for many parameters, with one exchange for each chunk."""
        found: dict[Slot, torch.Tensor] = {}
        wanted = set(slots)
        with self._agreement.lock, torch.no_grad():
            for store in dict.fromkeys(slot.store for slot in slots):
                chosen = [slot for slot in store.slots if slot in wanted]
                if store.is_sharded and len(chosen) > 1:
                    self._executor.leave_schedule()
                    whole = self._agreement.ask(Wish(Kind.READ, store.slots[0].index, what, _WHOLE_CHUNK))
                    found |= {slot: slot.shaped(whole[slot.span].clone()) for slot in chosen}
                else:
                    found |= {slot: self.read(slot, what) for slot in chosen}
        return found

    def _finish_gradient(self, slot: Slot, what: int) -> None:
        index = slot.store.index
        if what == GRAD and (index in self._gradients.open_buffers or index in self._gradients.waiting):
            self._executor.finish_pass()
            # The pass may have reduced it just now, but a second reduction changes nothing.
            self._gradients.open(slot.store, 0)
            self._gradients.reduce(slot.store)

    def _finish_gradient_together(self, slot: Slot) -> None:
        """Whether gradients are waiting differs between ranks, and all must join the reduction."""
        waiting = torch.tensor([slot.store.index in self._gradients.waiting], dtype=torch.uint8, device="cpu")
        if self._peers.exchange(waiting, f"reading the gradient of {slot.name}").any():
            self._executor.finish_pass()
            self._gradients.open(slot.store, 0)
        self._finish_gradient(slot, GRAD)

    def _on_read(self, wish: Wish, mine: bool) -> torch.Tensor:
        slot, what = self._slots[wish.subject], wish.detail
        if what == GRAD:
            self._finish_gradient_together(slot)
        if wish.extra == _WHOLE_CHUNK:
            shard = torch.empty(slot.store.owned_numel, dtype=self.dtype(slot, what), device="cpu")
            for member in slot.store.slots:
                self.read_piece(member, what, shard[member.piece])
            return self._peers.exchange(shard.view(torch.uint8), f"reading {slot.name}").view(-1).view(shard.dtype)
        flat = torch.empty(slot.meta.numel(), dtype=self.dtype(slot, what), device="cpu")
        self.read_piece(slot, what, flat[slot.part])
        for rank in range(self._peers.size) if slot.store.is_sharded else ():
            self._peers.share(flat[slot.overlap(slot.store.owned_by(rank))[1]], rank, f"reading {slot.name}")
        return flat

    def write(self, slot: Slot, what: int, value: torch.Tensor) -> None:
        """Replace the whole tensor. Every rank must pass the same value."""
        with self._agreement.lock, torch.no_grad():
            flat = slot.flattened(value.detach())
            if self._peers.size > 1:
                self._executor.leave_schedule()
                self._agreement.ask(Wish(Kind.WRITE, slot.index, what, _checksum(flat)))
            if what == GRAD:
                self._finish_gradient_together(slot)
            self.put(slot, what, flat)

    def scale_gradient(self, slot: Slot, func: Any, factor: list[Any]) -> None:
        """Apply an in-place operator that commutes with the loss scale. Every rank must pass the same factor."""
        store = slot.store
        with self._agreement.lock, torch.no_grad():
            if self._peers.size > 1:
                self._executor.leave_schedule()
                values = torch.tensor([complex(value) for value in (1, *factor)], dtype=torch.complex128, device="cpu")
                self._agreement.ask(Wish(Kind.WRITE, slot.index, GRAD, _checksum(values)))
            self._finish_gradient_together(slot)
            if factor:
                self._gradients.apply_clipping([slot])
            self._gradients.clipping.pop(slot, None)
            store.settle()
            func(store.grad[slot.piece], *(v.to(store.grad.device) if torch.is_tensor(v) else v for v in factor))
            self._gradients.norms.pop(store.index, None)
            store.updated = [self._lanes.compute.mark()]

    def put(self, slot: Slot, what: int, flat: torch.Tensor) -> None:
        """`write`, for a caller that has already met the other ranks."""
        self.write_piece(slot, what, flat[slot.part])
        whole = slot.store.whole
        if what == WEIGHT and slot.store.is_plain and slot.store.is_sharded and whole is not None:
            whole[slot.span].copy_(flat)  # Frozen and replicated: no fetch will ever spread the piece.
