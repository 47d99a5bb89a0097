"""How much arithmetic, memory traffic and workspace an operator needs, and how long that takes.

On the device, an operator takes as long as the slower of its arithmetic and its memory traffic. The host's time to
issue it is counted apart, in launches: one launch is the time to issue one plain kernel.
"""

import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from elixir_planner.plan.hardware import Hardware
from elixir_planner.plan.schema import Phase
from elixir_planner.utils.torch_compat import named_arguments
from elixir_planner.utils.units import round_up

from .ir import Op

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense", "set_", "resize_")
_LOOKUPS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_SHAPE_ONLY = (
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
    "nll_loss_backward",
)
# Passes over the data, for kernels that need more than one or that run well below the memory's speed.
_PASSES = {
    "native_batch_norm": 2.0,
    "native_batch_norm_backward": 1.2,
    "native_layer_norm_backward": 1.67,
    "max_pool2d_with_indices": 1.5,
    "max_pool2d_with_indices_backward": 2.0,
}
# A convolution with fewer channels in a group starves the tensor cores, and takes this many passes.
_FULL_CHANNELS, _NARROW_PASSES = 64, 2.5
_TILE_LENGTH, _TILE_WIDTH = 128, 64  # A GPU's attention computes whole tiles of tokens by features.
# For each query, it also has work that does not grow with the keys, and for each score, work that does not grow with
# the width. They cost as much as this many more keys and features, fitted on an H100 from 512 to 131,072 tokens.
_EXTRA_KEYS, _EXTRA_WIDTH = 512, 40
_CALIBRATED_KEYS, _CALIBRATED_WIDTH = 1024, 128  # A profile's rate is for these: causal attention over 2,048 tokens.
_FORWARD_FRACTION = 0.6  # What a model's own Python adds to the launch of an operator that it calls.


def read_bytes(tensor: torch.Tensor) -> int:
    """A broadcast dimension is read once."""
    if tensor.layout != torch.strided:
        return tensor.numel() * tensor.element_size()
    numel = 1
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        numel *= size if stride else 1
    return numel * tensor.element_size()


def _is_vectorised(tensors: list[torch.Tensor]) -> bool:
    """Element-wise kernels reach full speed only on operands that are all laid out alike."""
    shaped = [tensor for tensor in tensors if tensor.dim() and tensor.layout == torch.strided]
    dense = all(t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last) for t in shaped)
    return dense and len({(tensor.shape, tensor.stride()) for tensor in shaped}) <= 1


def measure(
    op: Op,
    func: Any,
    args: Any,
    kwargs: Any,
    result: Any,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
) -> None:
    """Fill in the work of an operator that has just run."""
    name = op.name
    if func.is_view or name.startswith(_NO_KERNEL) or not outputs:
        return
    read, written = sum(map(read_bytes, inputs)), sum(map(read_bytes, outputs))
    read = min(read, written) if name in _LOOKUPS else 0 if name in _SHAPE_ONLY else read
    op.moved_bytes = int((read + written) * _PASSES.get(name, 1.0))
    if "scaled_dot_product" in name:
        _measure_attention(op, named_arguments(func, args, kwargs))
    elif name in ("convolution", "_convolution", "convolution_backward"):
        _measure_convolution(op, named_arguments(func, args, kwargs), result, inputs + outputs)
    elif name == "_grouped_mm":
        op.kind = "half" if args[0].element_size() == 2 else "float"
        op.flops = 2.0 * args[0].numel() * args[1].shape[-1]
    elif func.overloadpacket in flop_registry:
        op.flops = float(flop_registry[func.overloadpacket](*args, **kwargs, out_val=result))
        op.kind = "half" if inputs[0].element_size() == 2 else "float"
    elif torch.Tag.pointwise in func.tags or name in ("_to_copy", "copy_", "cat"):
        op.kind = "dense" if _is_vectorised(inputs + outputs) else "strided"
    else:
        op.kind = "dense" if len(inputs) <= 1 and name in _SHAPE_ONLY + ("zeros", "fill_", "zero_") else "strided"


def _measure_convolution(op: Op, named: dict[str, Any], result: Any, tensors: list[torch.Tensor]) -> None:
    """Each gradient is a kernel like forward's. torch's own count overlooks the groups in the weight's gradient."""
    image, weight, output = named["input"], named["weight"], named.get("grad_output", result)
    kernels = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    op.kind = "convolution"
    op.flops = 2.0 * kernels * (image if named["transposed"] else output).numel() * math.prod(weight.shape[1:])
    op.flops *= image.element_size() / 2  # cuDNN runs fp32 as TF32, at half the 16-bit rate.
    passes = _NARROW_PASSES if image.shape[1] < _FULL_CHANNELS * named["groups"] else 1.0
    if not tensors[0].is_contiguous(memory_format=torch.channels_last):
        # Tensor cores want channels last, so cuDNN transposes through a workspace.
        op.workspace_bytes = min(op.moved_bytes, 2 * max(map(read_bytes, tensors)))
        passes = 3.0
    op.moved_bytes = int(passes * kernels * sum(map(read_bytes, (image, weight, output))))


def _measure_attention(op: Op, named: dict[str, Any]) -> None:
    query, key = named["query"], named["key"]
    op.kind = "attention" if query.element_size() == 2 else "float"
    sizes = query.shape[-2], key.shape[-2], query.shape[-1]
    tile = (1, 1, 1) if "for_cpu" in op.name else (_TILE_LENGTH, _TILE_LENGTH, _TILE_WIDTH)
    op.flops = 4.0 * math.prod(query.shape[:-2]) * math.prod(map(round_up, sizes, tile))
    keys = round_up(sizes[1], tile[1])
    if named.get("is_causal"):
        op.flops, keys = op.flops / 2, keys // 2
    if op.kind == "attention" and "for_cpu" not in op.name and op.flops:
        op.flops *= _overhead(keys, round_up(sizes[2], tile[2])) / _overhead(_CALIBRATED_KEYS, _CALIBRATED_WIDTH)
    if named.get("dropout_p"):  # Drawing the random numbers takes as long as the products, but less in cuDNN's kernel.
        op.flops *= 2 if "cudnn" not in op.name else 1 if "backward" in op.name else 1.5
    if "backward" in op.name:
        op.flops *= 2.5
        # The query's gradient accumulates in fp32; grouped keys and values get one gradient per query head.
        op.workspace_bytes = 4 * query.numel()
        if key.shape[1] != query.shape[1]:
            op.workspace_bytes += 2 * query.numel() * query.element_size()


def _overhead(keys: int, width: int) -> float:
    return (1 + _EXTRA_KEYS / keys) * (1 + _EXTRA_WIDTH / width)


def seconds_of(op: Op, hardware: Hardware) -> float:
    if op.kind == "view":
        return op.waiting_seconds
    flops = {
        "half": hardware.half_flops,
        "attention": hardware.attention_flops,
        "convolution": hardware.convolution_flops,
    }.get(op.kind, hardware.float_flops)
    bandwidth = hardware.strided_bandwidth if op.kind == "strided" else hardware.memory_bandwidth
    work = max(op.flops / flops, op.float_flops / hardware.float_flops, op.moved_bytes / bandwidth)
    return op.waiting_seconds + hardware.kernel_seconds + work


def launches_of(op: Op) -> float:
    """The host's effort to issue the operator. A view launches no kernel; convolutions and batch norms, several."""
    own = 0.25 if op.kind == "view" else 3.0 if op.kind == "convolution" or "batch_norm" in op.name else 1.0
    return own + op.extra_launches


def launch_seconds_of(op: Op, phase: Phase, hardware: Hardware) -> float:
    """A recomputed operator's `phase` is forward."""
    launches = launches_of(op)
    if phase == "forward":
        launches += _FORWARD_FRACTION * (launches - max(op.extra_launches, 0.0))
    return hardware.launch_seconds * launches
