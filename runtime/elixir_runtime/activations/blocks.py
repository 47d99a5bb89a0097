"""Gives each planned block a `forward` that applies the plan. From the inside out, it is compiled, gets plain weights,
is recomputed and is offloaded, as far as the plan says. Token tiles lie inside all of those.

Blocks do not nest. A block that is called from inside another is a part of that one, as the plan assumes.
"""

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import nn

from elixir_planner.modeling.compilation import compile_alone, compile_blocks, compiled_parts
from elixir_planner.plan.schema import Block
from elixir_planner.tiling.apply import apply_tiling
from elixir_planner.utils.forward_override import ForwardOverride
from elixir_planner.utils.pytree import tensors_in
from elixir_planner.utils.torch_compat import in_backward
from elixir_runtime.engine.engine import Engine
from elixir_runtime.engine.landmarks import place_landmarks
from elixir_runtime.engine.lazy_tensor import LazyTensor
from elixir_runtime.engine.loans import Lender
from elixir_runtime.engine.plain_weights import PlainWeights
from elixir_runtime.memory.flat_param import ParamSlot

from .offload import HostBuffer, OffloadContext
from .recompute import Recomputed


class _Forward(ForwardOverride):
    def __init__(self, blocks: "Blocks", module: nn.Module, block: Block, host_buffer: HostBuffer | None) -> None:
        super().__init__(module)
        self._blocks, self.host_buffer, forward = blocks, host_buffer, self.__wrapped__
        self._run = Recomputed(block.name, module, forward) if "recompute" in block.mode else forward

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        blocks = self._blocks
        if not torch.is_grad_enabled() or in_backward() or blocks.is_in_block:
            return self.__wrapped__(*args, **kwargs)
        previous = blocks.last_context
        context = OffloadContext(self.host_buffer, previous) if self.host_buffer else None
        hooks = torch.autograd.graph.saved_tensors_hooks(context.pack, context.unpack) if context else None
        blocks.is_in_block = True
        try:
            with hooks or contextlib.nullcontext():
                output = self._run(*args, **kwargs)
        finally:
            blocks.is_in_block = False
        blocks.release()  # The previous block's downloads had this block's time to finish.
        blocks.last_context = context
        if previous and not context:
            for tensor in [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None][:1]:
                tensor.register_hook(lambda _: previous.prefetch())
        return output


def _tied_slots(engine: Engine) -> list[ParamSlot]:
    names = Counter(id(parameter) for _, parameter in engine.module.named_parameters(remove_duplicate=False))
    return [slot for slot in engine.slots if names[id(slot.parameter)] > 1]


def _compile_and_lend(engine: Engine, lender: Lender) -> list[ForwardOverride]:
    """A compiled part of a block borrows for itself: the block's own checkpoint may call it again in backward, and
    it would then save other tensors if its weights were of another kind.
    """
    plan, find = engine.plan, engine.module.get_submodule
    by_user = {block: compiled_parts(find(block), block) for block in plan.plain_weight_blocks}
    parts = [part for names in by_user.values() for part in names]
    overrides = compile_blocks(dict.fromkeys(map(find, [*plan.compiled_blocks, *parts])))
    if not all(flat_param.is_persistent for flat_param in engine.flat_params):
        slots = [slot for slot in engine.slots if type(slot.parameter) in (LazyTensor, nn.Parameter)]
        for name in dict.fromkeys([*by_user, *parts]):
            apart = [find(part) for part in by_user.get(name, ()) if part != name]
            overrides.append(PlainWeights(name, find(name), lender, slots, apart))
    return overrides


class Blocks:
    def __init__(self, engine: Engine) -> None:
        self.last_context: OffloadContext | None = None
        self.is_in_block = False
        self._forwards: list[_Forward] = []
        self.lender = Lender(engine, _tied_slots(engine))
        compile_loss = compile_alone if engine.plan.compile else lambda function: function
        self._inner = apply_tiling(engine.module, engine.plan.tiled, compile_loss)
        self._inner += _compile_and_lend(engine, self.lender)
        offloads = any("offload" in block.mode for block in engine.plan.blocks)
        modules = {block.name: engine.module.get_submodule(block.name) for block in engine.plan.blocks}
        not_kept = {id(modules[block.name]) for block in engine.plan.blocks if block.mode != "keep"}
        for block in engine.plan.blocks:
            module = modules[block.name]
            # A kept block matters too if it contains another block, or paces the offloading of its neighbours.
            if offloads or not not_kept.isdisjoint(map(id, module.modules())):
                host_buffer = HostBuffer(engine, block.name, block.host_bytes) if "offload" in block.mode else None
                self._forwards.append(_Forward(self, module, block, host_buffer))
        self._landmarks = place_landmarks(engine)

    @property
    def moved_bytes(self) -> int:
        return sum(forward.host_buffer.moved_bytes for forward in self._forwards if forward.host_buffer)

    def release(self) -> None:
        if self.last_context is not None:
            self.last_context.release()
        self.last_context = None

    def close(self) -> None:
        self.lender.release()
        while self._landmarks:
            self._landmarks.pop().remove()
        for forward in self._forwards:
            forward.remove()
            forward.host_buffer = None
        while self._inner:
            self._inner.pop().remove()
