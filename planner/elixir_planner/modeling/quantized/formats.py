"""What each library keeps for a quantised weight, and how it computes with it.

A weight's parts are its payload, its scales and its tables, by name. A format knows their shapes and dtypes, even of
a layer that is yet to be quantised. Neither library is imported until a model turns out to use it.
"""

import copy
import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from elixir_planner.errors import ElixirError
from elixir_planner.utils.dtypes import dtype_named
from elixir_planner.utils.torch_compat import inner_tensors, with_inner_tensors

Parts = dict[str, torch.Tensor]
_TORCHAO_CONFIG = "_torchao_config"
_NESTED_BLOCK = 256  # bitsandbytes quantises the scales again, in blocks of this many.


def _bnb() -> Any:
    return importlib.import_module("bitsandbytes")


def _meta(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class Format(ABC):
    metas: Parts
    scheme: str  # What gives the parts their meaning. Checkpoints hold this text, so it must not change.
    dtype: torch.dtype  # Of the weight before it was quantised.
    scratch_bytes = 0  # For each element: about what the library's kernels take beside the dequantised weight.
    token_bytes = 0  # For each row of the input: about what they take in a forward pass beside the output.
    keeps_input_dtype = False  # Whether the output is cast back to it, even under autocast.

    def __init__(self, layer: Any) -> None:
        self.shape = torch.Size((layer.out_features, layer.in_features))

    @property
    def description(self) -> str:
        return f"{self.scheme} of shape {tuple(self.shape)}"

    @abstractmethod
    def parts_of(self, layer: Any) -> Parts:
        """Of a layer that has values. It is quantised now, if it has not been."""

    @abstractmethod
    def weight_of(self, layer: Any, parts: Parts) -> torch.Tensor:
        """The library's own parameter. Whatever else the library keeps on the layer is set too."""

    @abstractmethod
    def dequantize(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor: ...

    def linear(self, layer: Any, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None) -> torch.Tensor:
        return functional.linear(x, self.dequantize(parts, x.dtype), bias)

    def compute_dtype(self, layer: Any, x: torch.Tensor) -> torch.dtype:
        return x.dtype

    def backward_dtype(self, input_dtype: torch.dtype, output_dtype: torch.dtype) -> torch.dtype:
        """In which the input's gradient is computed. The two differ under autocast."""
        return output_dtype

    @abstractmethod
    def strip(self, layer: Any) -> None:
        """Drop what the layer itself holds of the parts."""

    def check_can_quantize(self, name: str) -> None:  # noqa: B027
        """Raises if `quantize` would."""

    @abstractmethod
    def quantize(self, values: torch.Tensor) -> Parts: ...

    @abstractmethod
    def is_stored_in(self, stored: Parts, key: str) -> bool:
        """Whether a checkpoint with these tensors has the weight `key` in this format."""

    @abstractmethod
    def read(self, read: Callable[[str], torch.Tensor], key: str) -> Parts:
        """The parts of the weight `key` in a checkpoint that Transformers saved in this format."""


class Bitsandbytes4Bit(Format):
    scratch_bytes, keeps_input_dtype = 2, True  # A copy in the other 16-bit dtype, at the most.

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        weight, state = layer.weight, layer.weight.quant_state
        self._kind, self._block, self._storage = weight.quant_type, weight.blocksize, weight.quant_storage
        self._is_nested = state.nested if state else weight.compress_statistics
        self.dtype = state.dtype if state else weight.dtype
        if getattr(state, "packing_format_for_cpu", False):
            raise ElixirError("bitsandbytes has repacked this model for inference on a CPU. Load it again")
        self.scheme = f"bitsandbytes {self._kind} in {'nested ' if self._is_nested else ''}blocks of {self._block}"
        blocks = -(-self.shape.numel() // self._block)
        self.metas = {"payload": _meta(torch.uint8, -(-self.shape.numel() // 2), 1)}
        self.metas["absmax"] = _meta(torch.uint8 if self._is_nested else torch.float32, blocks)
        if self._is_nested:
            self.metas["nested_absmax"] = _meta(torch.float32, -(-blocks // _NESTED_BLOCK))
            self.metas |= {"nested_quant_map": _meta(torch.float32, 256), "offset": _meta(torch.float32)}

    def _parts(self, payload: torch.Tensor, state: Any) -> Parts:
        parts = {"payload": payload.view(torch.uint8).view(-1, 1), "absmax": state.absmax}
        if state.nested:
            parts |= {
                "nested_absmax": state.state2.absmax,
                "nested_quant_map": state.state2.code,
                "offset": state.offset,
            }
        return parts

    def _state(self, parts: Parts, dtype: torch.dtype, code: torch.Tensor | None = None) -> Any:
        kind, nested = _bnb().functional.QuantState, {}
        if self._is_nested:
            inner = kind(parts["nested_absmax"], None, parts["nested_quant_map"], _NESTED_BLOCK, dtype=torch.float32)
            nested = {"offset": parts["offset"], "state2": inner}
        return kind(parts["absmax"], self.shape, code, self._block, self._kind, dtype, **nested)

    def parts_of(self, layer: Any) -> Parts:
        state, values = layer.weight.quant_state, layer.weight.data
        return self._parts(values, state) if state else self.quantize(values)

    def quantize(self, values: torch.Tensor) -> Parts:
        options = {"blocksize": self._block, "compress_statistics": self._is_nested, "quant_type": self._kind}
        return self._parts(*_bnb().functional.quantize_4bit(values.to(self.dtype).contiguous(), **options))

    def is_stored_in(self, stored: Parts, key: str) -> bool:
        names = self.metas.keys() - {"payload", "offset"} | {f"quant_state.bitsandbytes__{self._kind}"}
        return all(f"{key}.{name}" in stored for name in names)

    def read(self, read: Callable[[str], torch.Tensor], key: str) -> Parts:
        settings = json.loads(bytes(read(f"{key}.quant_state.bitsandbytes__{self._kind}").tolist()))
        if (settings["blocksize"], "nested_offset" in settings) != (self._block, self._is_nested):
            raise ElixirError(f"{key} was saved with another block size or double quantisation than the model has")
        self.dtype = dtype_named(settings["dtype"])
        parts = {name: read(f"{key}.{name}") for name in self.metas.keys() - {"payload", "offset"}}
        if self._is_nested:
            parts["offset"] = torch.tensor(settings["nested_offset"], dtype=torch.float32, device="cpu")
        return parts | {"payload": read(key).view(torch.uint8).view(-1, 1)}

    def _values(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return torch.as_tensor(_bnb().functional.dequantize_4bit(parts["payload"], self._state(parts, dtype)))

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        """As the library's backward does, by way of the weight's own dtype. For fp32, that changes nothing."""
        return self._values(parts, dtype if self.dtype == torch.float32 else self.dtype).to(dtype)

    def linear(self, layer: Any, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None) -> torch.Tensor:
        return functional.linear(x, self._values(parts, x.dtype), bias)

    def compute_dtype(self, layer: Any, x: torch.Tensor) -> torch.dtype:
        return layer.compute_dtype or x.dtype

    def strip(self, layer: Any) -> None:
        layer.quant_state = None

    def weight_of(self, layer: Any, parts: Parts) -> torch.Tensor:
        bnb, payload = _bnb(), parts["payload"].view(-1).view(self._storage).view(-1, 1)
        layer.quant_state = self._state(parts, self.dtype, bnb.functional.get_4bit_type(self._kind, "cpu", self._block))
        settings = self._block, self._is_nested, self._kind, self._storage
        return bnb.nn.Params4bit(payload, False, layer.quant_state, *settings, layer, True)  # type: ignore[no-any-return]


class BitsandbytesInt8(Format):
    scheme, scratch_bytes = "bitsandbytes int8", 2

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        if layer.state.has_fp16_weights:
            raise ElixirError("a Linear8bitLt with has_fp16_weights=True is not frozen. Make it with False")
        self.dtype = layer.weight.dtype if layer.weight.is_floating_point() else torch.float16
        self.metas = {"payload": _meta(torch.int8, *self.shape), "scales": _meta(torch.float32, self.shape[0])}
        # The input in fp16 and int8 with its outliers, and the product in int32, in fp16 and with the outliers added.
        self.token_bytes = 6 * layer.in_features + 8 * layer.out_features

    def parts_of(self, layer: Any) -> Parts:
        if layer.weight.is_floating_point():
            return self.quantize(layer.weight.data)
        return {
            "payload": layer.weight.data,
            "scales": layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB,
        }

    def quantize(self, values: torch.Tensor) -> Parts:
        payload, scales, _ = _bnb().functional.int8_vectorwise_quant(values.to(self.dtype).half().contiguous())
        return {"payload": payload, "scales": scales}

    def is_stored_in(self, stored: Parts, key: str) -> bool:
        return key.removesuffix("weight") + "SCB" in stored

    def read(self, read: Callable[[str], torch.Tensor], key: str) -> Parts:
        return {"payload": read(key), "scales": read(key.removesuffix("weight") + "SCB")}

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return parts["payload"].to(dtype).mul_(parts["scales"].unsqueeze(1) * (1 / 127))

    def linear(self, layer: Any, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None) -> torch.Tensor:
        """The library quantises the input too. Its state must not keep the weight, which will move."""
        state = copy.copy(layer.state)
        state.CB, state.SCB, state.is_training = parts["payload"], parts["scales"], layer.training
        return torch.as_tensor(_bnb().matmul(x, state.CB, bias=bias, state=state))

    def backward_dtype(self, input_dtype: torch.dtype, output_dtype: torch.dtype) -> torch.dtype:
        return input_dtype

    def strip(self, layer: Any) -> None:
        layer.state.CB = layer.state.SCB = None

    def weight_of(self, layer: Any, parts: Parts) -> torch.Tensor:
        return _bnb().nn.Int8Params(parts["payload"], False, False, parts["payload"], parts["scales"])  # type: ignore[no-any-return]


def quantize_with_torchao(layer: nn.Linear, config: object) -> None:
    """The layer keeps the config, by which weights that are loaded later are quantised."""
    importlib.import_module("torchao.quantization").quantize_(layer, config)
    vars(layer)[_TORCHAO_CONFIG] = config


class Torchao(Format):
    scratch_bytes = 12  # It dequantises with torch's operators, some of which need indices of 8 bytes.

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        weight = layer.weight
        self._kind, self.dtype, (inner, self._context) = type(weight), weight.dtype, inner_tensors(weight)
        is_weight_only = getattr(weight, "act_quant_kwargs", None) is None
        self._method = next((name for name in ("get_original_weight", "dequantize") if name in vars(self._kind)), "")
        if not (is_weight_only and self._method and all(type(part) is torch.Tensor for part in inner.values())):
            raise ElixirError(
                f"no gradient is known for torchao's {self._kind.__name__} with these settings. "
                "Use a weight-only scheme that can be dequantised, such as Int8WeightOnlyConfig or NF4"
            )
        self.metas = {name: _meta(part.dtype, *part.shape) for name, part in inner.items()}
        # One class serves several schemes, such as both kinds of float8, or scales for rows and for columns.
        parts = ", ".join(f"{name}: {meta.dtype} {tuple(meta.shape)}" for name, meta in self.metas.items())
        self.scheme = f"torchao {self._kind.__name__} ({parts})"
        self._config = vars(layer).get(_TORCHAO_CONFIG)

    def parts_of(self, layer: Any) -> Parts:
        return inner_tensors(layer.weight)[0]

    def check_can_quantize(self, name: str) -> None:
        if self._config is None:
            raise ElixirError(
                f"{name} must be quantised as it is filled, and torchao keeps no record of how. "
                "Call quantize(model, config) of elixir_planner in place of torchao's quantize_()"
            )

    def quantize(self, values: torch.Tensor) -> Parts:
        layer = nn.Linear(self.shape[1], self.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(values.to(self.dtype), requires_grad=False)
        quantize_with_torchao(layer, self._config)
        return self.parts_of(layer)

    def is_stored_in(self, stored: Parts, key: str) -> bool:
        prefix = key.removesuffix("weight") + "_weight_"
        found = {name.removeprefix(prefix): (t.dtype, t.shape) for name, t in stored.items() if name.startswith(prefix)}
        return found == {name: (meta.dtype, meta.shape) for name, meta in self.metas.items()}

    def read(self, read: Callable[[str], torch.Tensor], key: str) -> Parts:
        return {name: read(key.removesuffix("weight") + f"_weight_{name}") for name in self.metas}

    def _tensor(self, parts: Parts) -> Any:
        return with_inner_tensors(self._kind, parts, self._context, self.shape)

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return torch.as_tensor(getattr(self._tensor(parts), self._method)()).to(dtype)

    def linear(self, layer: Any, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None) -> torch.Tensor:
        return functional.linear(x, self._tensor(parts), bias)

    def strip(self, layer: Any) -> None:
        """Its weight has them all."""

    def weight_of(self, layer: Any, parts: Parts) -> torch.Tensor:
        return nn.Parameter(self._tensor(parts), requires_grad=False)


def format_of(layer: nn.Module) -> Format | None:
    """None unless this is one of the libraries' linear layers, with their own `forward`."""
    weight, kind = layer._parameters.get("weight"), type(layer)
    library, name = type(weight).__module__.partition(".")[0], type(weight).__name__
    if library == "torchao" and kind.forward is nn.Linear.forward:
        return Torchao(layer)
    if library == "bitsandbytes" and isinstance(layer, nn.Linear) and kind.forward.__module__.startswith(library):
        return Bitsandbytes4Bit(layer) if name == "Params4bit" else BitsandbytesInt8(layer)
    return None
