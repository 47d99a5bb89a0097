"""Runs operators without their memory, while keeping the small values that control flow depends on.

Weights are fake, and so is whatever is computed from them. An operator whose inputs are all real runs for real, so
masks, positions and lengths are true. Where the model needs a value that depends on weights (a router's choice, a
threshold), the operator runs on made-up numbers.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

MAX_REAL_NUMEL = 2**24
_NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
_DECISIONS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min", "multinomial"}
_DECISIONS |= {"gt", "ge", "lt", "le", "eq", "ne", "isnan", "isinf"}
_CPU = torch.device("cpu")


def tensors_of(*values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, which nest one level at most."""
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in flat if isinstance(item, torch.Tensor)]


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operator changes in place."""
    if not func._schema.is_mutable:
        return []
    return tensors_of(
        *(
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(func._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        )
    )


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log a traceback for every error, even those that are handled here or raised anyway."""
    logger = logging.getLogger(fake_tensor.__name__)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


class Fakes:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._generator = torch.Generator().manual_seed(0)
        self._spoiled: Any = WeakIdKeyDictionary()  # Real storages into which fake values were written.
        self._guessed: Any = WeakIdKeyDictionary()  # Real storages that derive from made-up numbers.
        self.assumed: set[str] = set()  # Operators whose made-up result reached Python or decided a shape.

    def empty(self, shape: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return FakeTensor(self._mode, torch.empty_strided(shape, stride, dtype=dtype, device="meta"), _CPU)

    def like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.empty(tensor.shape, tensor.stride(), dtype or tensor.dtype)

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that behaves like this one but shares no storage with it."""
        if self._is_real(tensor) and not (tensor.is_floating_point() and tensor.numel() > 2**16):
            return tensor.detach().clone()
        return self.like(tensor)

    def _is_real(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, FakeTensor) or tensor.device != _CPU:
            return False
        return tensor.layout != torch.strided or tensor.untyped_storage() not in self._spoiled

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("device") is not None:  # Backward on fake CUDA tensors needs a GPU, so all is on the CPU.
            kwargs = {**kwargs, "device": _CPU}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        inputs = tensors_of(*args, *kwargs.values())
        name = func.overloadpacket.__name__
        small = all(tensor.numel() <= MAX_REAL_NUMEL for tensor in inputs)
        if func.is_view and not isinstance(args[0], FakeTensor) and args[0].device == _CPU:
            return func(*args, **kwargs)
        if inputs and all(map(self._is_real, inputs)):
            guessed = any(t.layout == torch.strided and t.untyped_storage() in self._guessed for t in inputs)
            return self._run_real(func, args, kwargs, guessed)
        if name in _DECISIONS and small and not func._schema.is_mutable:
            return self._run_made_up(func, args, kwargs)
        try:
            result = self._run_fake(func, args, kwargs)
        except _NEEDS_VALUES:
            self.assumed.add(name)
            return self._run_made_up(func, args, kwargs)
        if not inputs and all(tensor.numel() <= MAX_REAL_NUMEL for tensor in tensors_of(result)):
            return func(*args, **kwargs)
        return result

    def _run_real(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], guessed: bool) -> Any:
        result = func(*args, **kwargs)
        if guessed:
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
                self.assumed.add(func.overloadpacket.__name__)
            for tensor in tensors_of(result):
                if tensor.layout == torch.strided:
                    self._guessed[tensor.untyped_storage()] = True
        return result

    def _run_fake(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        originals: dict[int, torch.Tensor] = {}

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, FakeTensor) or (tensor.dtype == torch.bool and "index" in func.__name__):
                return tensor
            twin = self.like(tensor)
            originals[id(twin)] = tensor
            return twin

        written = written_by(func, args, kwargs)
        fake_args, fake_kwargs = pytree.tree_map_only(torch.Tensor, fake, (args, kwargs))
        with self._mode:
            result = self._meta(func, fake_args, fake_kwargs)
        for tensor in written:
            if not isinstance(tensor, FakeTensor):
                self._spoiled[tensor.untyped_storage()] = True
        return pytree.tree_map_only(torch.Tensor, lambda t: originals.get(id(t), t), result) if written else result

    def _meta(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket.__name__ == "_grouped_mm":  # Its shape rule accepts bf16 only; its kernels, more.
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)

    def _run_made_up(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def made_up(tensor: torch.Tensor) -> torch.Tensor:
            if self._is_real(tensor):
                return tensor
            if tensor.is_floating_point():  # In (0, 1): valid as a score, a probability and a size.
                return torch.rand(tensor.shape, generator=self._generator).clamp_(0.01, 0.99).to(tensor.dtype)
            # A large mask selects everything, which is the worst case; a lone flag reports nothing unusual.
            return torch.full(tensor.shape, tensor.dtype == torch.bool and tensor.numel() > 1, dtype=tensor.dtype)

        written = written_by(func, args, kwargs)
        real_args, real_kwargs = pytree.tree_map_only(torch.Tensor, made_up, (args, kwargs))
        result = self._run_real(func, real_args, real_kwargs, guessed=True)
        if written:
            return written[0]
        # Large float results go back to being fake, so that nothing expensive is computed from them.
        return pytree.tree_map_only(
            torch.Tensor, lambda t: self.like(t) if t.is_floating_point() and t.numel() > 2**16 else t, result
        )
