"""Fills a model from the meta device by running its own initialisation, one tensor at a time."""

import torch
from torch import nn

from elixir_planner.errors import ElixirError

from .core.access import WEIGHT
from .core.engine import Engine
from .core.store import Slot
from .storage.adapters import reset_adapters


def _blank(dtype: torch.dtype) -> float:
    """A value that no initialisation leaves."""
    if dtype.is_floating_point or dtype.is_complex:
        return float("nan")
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor == _blank(tensor.dtype)).all())


def _run_initialisers(module: nn.Module) -> None:
    if hasattr(module, "initialize_weights"):  # Transformers' models, whose scheme replaces their layers' own.
        module.initialize_weights()  # type: ignore[operator]
        return
    for child in module.children():
        _run_initialisers(child)
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(module, name):
            getattr(module, name)()


def initialise(engine: Engine, slots: list[Slot]) -> None:
    """Give values to `slots` and to meta buffers, and leave all other tensors as they are."""
    module, device = engine.module, engine.device
    blanks = {name: buffer for name, buffer in module.named_buffers() if buffer.is_meta}
    if not slots and not blanks:
        return
    for slot in slots:
        blank = torch.full((), _blank(slot.store.dtype), dtype=slot.store.dtype, device=device)
        engine.access.put(slot, WEIGHT, blank.expand(slot.meta.numel()))
    filled = {id(b): torch.full(b.shape, _blank(b.dtype), dtype=b.dtype, device=device) for b in blanks.values()}
    # Tensors that have their values are hidden behind meta ones, on which initialisation does nothing.
    wanted, hidden = {id(slot.parameter) for slot in slots}, []
    for owner in module.modules():
        registries: tuple[dict, ...] = (owner._parameters, owner._buffers)
        for registry in registries:
            for name, held in registry.items():
                if held is not None and id(held) in filled:
                    registry[name] = filled[id(held)]
                elif held is not None and id(held) not in wanted:
                    hidden.append((registry, name, held))
                    decoy = torch.empty(held.shape, dtype=held.dtype, device="meta")
                    registry[name] = nn.Parameter(decoy, False) if isinstance(held, nn.Parameter) else decoy
        vars(owner).pop("_is_hf_initialized", None)
    # All ranks draw the same numbers, from a seed that rank 0's generator gives.
    seed = torch.randint(2**62, (1,), device="cpu")
    engine.peers.share(seed, 0, "initialising the model")
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.no_grad():
            torch.default_generator.manual_seed(int(seed))
            if device.type == "cuda":
                torch.cuda.manual_seed(int(seed))
            _run_initialisers(module)
            reset_adapters(module)
    finally:
        for registry, name, held in hidden:
            registry[name] = held
    left = [slot.name for slot in slots if _is_blank(slot.parameter.detach())]
    left += [name for name in blanks if _is_blank(module.get_buffer(name))]
    if left:
        raise ElixirError(
            f"{left[0]} is on the meta device, and no reset_parameters() of the model fills it. "
            "Add that method to its module, pass weights=, or build the model on the CPU"
        )
