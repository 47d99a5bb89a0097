"""What recomputation puts back for a block. The tracer and the runtime share these rules.

A record is made at every call of a recomputed block, so it must not grow with the data that the block can reach. It
follows the attributes that the block's code names, looks only briefly into the others, and copies few tensors.
"""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .holders import ATTRIBUTES, BULK_LENGTH, CONTAINERS, Holder, named_attributes
from .kinds import Limits, RecordContext
from .reach import Reach
from .record import Record

REPLAY_LIMITS = Limits(objects=2000, length=2**16, mapping_length=BULK_LENGTH, enters_other_modules=False)
_MAX_UNNAMED = 64  # Objects behind attributes that the code does not name. It may still compute their names.
_MAX_COPIED_NUMEL = 2**16
# A hook may fill a container with activations, of which the plan knows nothing.
_MAX_COPIED_ITEM_NUMEL = 2**10
_MAX_COPIED_ITEMS = 32
_CONTAINER_HOLDERS = {id(holder) for holder in CONTAINERS.values()}


def _constants(record: Record) -> list[torch.Tensor]:
    tensors = (t for t in record.tensors if not (t.requires_grad or isinstance(t, nn.Parameter)))
    return [tensor for tensor in tensors if tensor.layout == torch.strided]


def _buffer_ids(modules: Iterable[nn.Module]) -> set[int]:
    return {id(buffer) for module in modules for buffer in module._buffers.values()}


def copied_tensors(record: Record, modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    """The buffers of `modules`, and all other small constants."""
    buffers = _buffer_ids(modules)
    return [t for t in _constants(record) if id(t) in buffers or t.numel() <= _MAX_COPIED_NUMEL]


def reach_of_block(context: RecordContext, modules: Sequence[nn.Module], others: Iterable[Any]) -> Reach:
    """What the modules' `forward` methods and hooks name. `others` are among the block's arguments."""
    hooks = [hook for each in modules for hook in (*each._forward_pre_hooks.values(), *each._forward_hooks.values())]
    reach = Reach(context)
    reach.names.add("forward")
    reach.follow([*modules, *hooks, *others])
    return reach


class BlockRecord(Record):
    """The state of a block at the start of one call. `names` are those of its `reach_of_block`."""

    _is_restored_later = False

    def __init__(
        self, context: RecordContext, modules: Sequence[nn.Module], others: Iterable[Any], names: set[str]
    ) -> None:
        self._modules, self._names = modules, names
        self._own = set(map(id, modules))
        # Ids of objects, by the way to them.
        self._unnamed: set[int] = set()
        self._in_long_container: set[int] = set()
        self._in_short_container: set[int] = set()
        self._direct: set[int] = set()
        super().__init__(context, modules, others)

    def _queue(
        self, value: Any, holder: Holder, contents: Sequence[Any], pending: deque[Any], data: deque[Any]
    ) -> None:
        items, is_container = holder.leads_to(contents), id(holder) in _CONTAINER_HOLDERS
        if is_container and len(items) > BULK_LENGTH:
            return
        if not (found := self._worth_visiting(items)):
            return
        is_crowded = id(value) in self._in_long_container or (is_container and len(items) > _MAX_COPIED_ITEMS)
        named, unnamed = found, []
        if id(value) in self._unnamed and id(value) not in self._direct:
            named, unnamed = [], found
        elif holder is ATTRIBUTES and id(value) not in self._own:
            ids = {id(item) for name, item in named_attributes(contents).items() if name in self._names}
            named, unnamed = [item for item in found if id(item) in ids], [i for i in found if id(i) not in ids]
        if unnamed:
            room = _MAX_UNNAMED - len(self._unnamed)
            unnamed = [item for item in unnamed[:room] if not self._context.is_longer(item, BULK_LENGTH)]
            self._unnamed.update(map(id, unnamed))
            data.extend(unnamed)
        pending.extend(named)
        if is_crowded:
            self._in_long_container.update(map(id, found))
        else:
            (self._in_short_container if is_container else self._direct).update(map(id, named))
            self._in_short_container.update(map(id, unnamed))

    def _is_small(self, tensor: torch.Tensor) -> bool:
        if id(tensor) in self._direct:
            return tensor.numel() <= _MAX_COPIED_NUMEL
        return id(tensor) in self._in_short_container and tensor.numel() <= _MAX_COPIED_ITEM_NUMEL

    def constants(self) -> list[torch.Tensor]:
        return _constants(self)

    def copied_tensors(self, shared: Collection[int] = ()) -> list[torch.Tensor]:
        """Those whose values are kept for the second run: the buffers, small attributes, and a few tiny items.

        `shared` has the ids of those that another thread may write to. Its writes to a copy would be lost.
        """
        tensors = self.constants()
        buffers = _buffer_ids(self._modules) if tensors else set()
        return [t for t in tensors if id(t) in buffers or (self._is_small(t) and id(t) not in shared)]
