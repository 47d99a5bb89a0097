"""Plain Python data as JSON that keeps its types. Reading builds only the types listed here, and runs nothing."""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.pp.remote_tensor import RemoteTensor
from elixir_planner.parallel.tp.tensor import SplitTensor
from elixir_planner.utils.dtypes import dtype_name, dtype_named

_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_SCALARS = {np.dtype(code).name: np.dtype(code).type for code in "?bhiqBHIQefdFD"}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "path": Path,
    "dtype": dtype_named,
    "device": torch.device,
}
SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}


SAFETENSORS_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}


def check_storable(name: str, tensor: torch.Tensor) -> None:
    if tensor.dtype not in SAFETENSORS_CODES or tensor.layout != torch.strided:
        kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        raise ElixirError(f"{name} is {kind}, which safetensors cannot hold. Convert it to an ordinary dense tensor")


def is_sharded(value: Any) -> bool:
    """Whether this is a tensor of a wrapped model whose elements are not all on this rank's device."""
    return isinstance(value, SplitTensor | RemoteTensor) or hasattr(type(value), "is_lazy_tensor")


def encode(value: Any, where: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Whatever JSON lacks becomes `{tag: content}`. Tensors are put into `tensors`, under their place in the data."""
    if type(value) in (str, int):  # By far the most common, and the tests below are slow.
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {"array": encode(torch.from_numpy(np.array(value, order="C")), where, tensors)}
    if isinstance(value, np.generic) and value.dtype.name in _SCALARS:
        return {"scalar": [value.dtype.name, encode(value.item(), where, tensors)]}
    if is_sharded(value):  # Reading it needs the other ranks, which are busy with their own parts.
        raise ElixirError(f"{where} is a sharded tensor of the model. Leave it out, or pass a .clone() of it")
    if isinstance(value, torch.Tensor):
        check_storable(where, value)
        while where in tensors:
            where += "'"
        tensors[where] = value.detach()
        return {"tensor": where}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(float(value))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        return {tag: [[encode(k, where, tensors), encode(v, f"{where}/{k}", tensors)] for k, v in value.items()]}
    if isinstance(value, list | tuple | set | frozenset | deque):
        items = [encode(item, f"{where}/{number}", tensors) for number, item in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        return next(({tag: items} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    for tag, kind in (("complex", complex), ("path", PurePath), ("device", torch.device)):
        if isinstance(value, kind):
            return {tag: str(value)}
    raise ElixirError(
        f"{where} is a {type(value).__name__}, and a checkpoint holds no pickles. Use numbers, text, tensors, "
        "lists and dicts, or an object whose state_dict() returns those"
    )


def decode(data: Any, tensor_at: Callable[[str], torch.Tensor]) -> Any:
    """Tensors are not looked into, so `tensor_at` may give ones that are filled later."""
    if isinstance(data, list):
        return [decode(item, tensor_at) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    content = decode(content, tensor_at)
    if tag == "tensor":
        return tensor_at(content)
    if tag == "array":
        return content.numpy()
    if tag == "scalar":
        return _SCALARS[content[0]](content[1])
    if tag == "deque":
        return deque(*content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(content))
    return _COLLECTIONS[tag](content) if tag in _COLLECTIONS else _FROM_TEXT[tag](content)
