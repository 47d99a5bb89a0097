"""The wrapped model's own `save_pretrained`, which needs real tensors. One rank may call it alone."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from elixir_runtime.checkpoint.hf import peft
from elixir_runtime.checkpoint.hf.conversions import is_diffusers
from elixir_runtime.checkpoint.hf.export import refuse_packed_weights
from elixir_runtime.engine.param_map import ParamMap
from elixir_runtime.utils.overrides import substituting
from elixir_runtime.utils.serde import is_sharded

from .unwrap import by_chunk, read_buffers, read_weights

_DOING = "in the model's own save_pretrained()"


def save_pretrained(param_map: ParamMap, module: nn.Module, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `save` while `module`, the model or a part of it, holds full copies on the CPU of all that it writes."""
    options = {**inspect.signature(save).bind(*args, **kwargs).arguments, **kwargs}
    writes_base = not peft.has_adapters(module) or is_diffusers(module)
    if writes_base:
        refuse_packed_weights(module, options.get("state_dict"))
    if (state := options.get("state_dict")) is not None:
        if any(map(is_sharded, state.values())):
            kwargs["state_dict"] = {k: v.to("cpu", copy=True) if is_sharded(v) else v for k, v in state.items()}
        return save(*args, **kwargs)
    with param_map.engine.quiesced(_DOING):
        buffers = read_buffers(param_map, _DOING)
        if not writes_base:
            embeddings = options.get("save_embedding_layers", "auto")
            with peft.saved_state(module, _reader(param_map, module, buffers), embeddings) as state:
                return save(*args, **{**kwargs, "state_dict": state})
        # A rank that writes nothing reads along, so that the writer need not wait for it, and keeps nothing.
        writes = getattr(module, "should_save_on_this_rank", lambda _: True)(options.get("is_main_process", True))
        wanted, values = set(map(id, module.parameters())), buffers
        for group in by_chunk(param_map):
            read = read_weights(param_map, [info for info in group if id(info.parameter) in wanted], _DOING)
            if writes:
                values.update({id(info.parameter): tensor for info, tensor in read.items()})
        if not writes:
            return None
        with substituting(module, values):
            return save(*args, **kwargs)


def save_lora_adapter(
    param_map: ParamMap, module: nn.Module, save: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """diffusers' method, which takes no state dict. It reads the adapter alone, so the rest stays where it is."""
    upcasts = inspect.signature(save).bind(*args, **kwargs).arguments.get("upcast_before_saving")
    with param_map.engine.quiesced(_DOING):
        with peft.saved_state(module, _reader(param_map, module, read_buffers(param_map, _DOING))) as state:
            state = {key: t.float() if upcasts and t.is_floating_point() else t for key, t in state.items()}
            with peft.holding(module, state):
                return save(*args, **kwargs)


def _reader(param_map: ParamMap, module: nn.Module, buffers: dict[int, torch.Tensor]) -> Callable[[str], torch.Tensor]:
    """Gives a copy on the CPU for a key of the module's state dict."""
    own = module.state_dict(keep_vars=True)

    def read(key: str) -> torch.Tensor:
        if info := param_map.by_id.get(id(own[key])):
            return read_weights(param_map, [info], _DOING)[info]
        return buffers.get(id(own[key]), own[key]).detach().cpu()

    return read
