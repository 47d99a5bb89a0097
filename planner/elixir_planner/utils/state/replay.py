"""What recomputation puts back for a block. The tracer and the runtime share these rules."""

from collections.abc import Iterable

import torch
from torch import nn

from .record import Limits, Record

# A record is made at every call of a recomputed block. A long mapping is taken for a table, such as of class names.
REPLAY_LIMITS = Limits(objects=2000, length=2**16, mapping_length=256, enters_other_modules=False)
_MAX_COPIED_NUMEL = 2**16


def copied_tensors(record: Record, modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    """The tensors whose values are kept for the second run: the block's buffers, and other small constants."""
    tensors = [t for t in record.tensors if not (t.requires_grad or isinstance(t, nn.Parameter))]
    buffers = {id(buffer) for module in modules for buffer in module._buffers.values()} if tensors else set()
    return [t for t in tensors if t.layout == torch.strided and (id(t) in buffers or t.numel() <= _MAX_COPIED_NUMEL)]
