"""Runs operators without their memory, while keeping the small values that control flow depends on.

A fake tensor has a shape and a dtype, and no values. Weights are fake, and so is whatever is computed from them. An
operator whose inputs are all real runs for real, so masks, positions and lengths are true. Where the model needs a
value that depends on weights, such as a router's choice, the operator runs on numbers from `ValueGuesser`.
"""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from elixir_planner.utils.torch_compat import (
    FAKE_TENSOR_LOGGER,
    NEEDS_VALUES,
    FakeTensor,
    FakeTensorMode,
    is_mutating,
    tensors_of,
    tree_map_only,
    without_dispatch_modes,
    written_by,
)

from .data_dependent import ValueGuesser
from .isolation import TensorEditLog
from .patching import overridden

MAX_REAL_NUMEL = 2**24
_DECISIONS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min", "multinomial"}
_DECISIONS |= {"gt", "ge", "lt", "le", "eq", "ne", "isnan", "isinf", "round", "floor", "ceil", "trunc"}
_CPU = torch.device("cpu")


def holds_fakes(value: Any, depth: int = 3) -> bool:
    if depth and type(value) in (list, tuple, dict):
        return any(holds_fakes(item, depth - 1) for item in (value.values() if type(value) is dict else value))
    return type(value) is FakeTensor


def _run_wider(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], error: RuntimeError) -> Any:
    """The CPU lacks some 16-bit kernels that the plan's device may have."""
    halves = [t for t in tensors_of(*args, *kwargs.values()) if t.dtype in (torch.float16, torch.bfloat16)]
    if not halves or "not implemented for" not in str(error) or is_mutating(func):
        raise error
    dtype = halves[0].dtype
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype == dtype else t, (args, kwargs))
    result = func(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.dtype == torch.float32 else t, result)


@contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log a traceback for every error, even those that are handled here or raised anyway."""
    logger = logging.getLogger(FAKE_TENSOR_LOGGER)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*create_unbacked_symint")  # From torchvision's shape rules.
            yield
    finally:
        logger.setLevel(level)


class FakeRunner:
    """Decides for each operator whether it runs on real, fake or made-up tensors, and runs it."""

    def __init__(self, guesser: ValueGuesser) -> None:
        self.guesser, self.edits = guesser, TensorEditLog()
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._spoiled = WeakIdKeyDictionary()  # Real storages into which fake values were written.
        self._has_values = True

    def spoil(self, tensor: torch.Tensor) -> None:
        """Never read or write this real tensor's values."""
        self._spoiled[tensor.untyped_storage()] = True

    @contextmanager
    def exporting(self) -> Iterator[None]:
        """Let fake tensors go to NumPy, as a detector's matching by SciPy needs, and to lists in one go."""

        def values(tensor: torch.Tensor, name: str) -> torch.Tensor:
            self.guesser.note_read(name, "weights")
            with without_dispatch_modes():
                return self.guesser.value_for(tensor, name)

        with (
            overridden(FakeTensor, "numpy", lambda tensor, force=False: values(tensor, "numpy").numpy()),
            overridden(FakeTensor, "tolist", lambda tensor: values(tensor, "tolist").tolist()),
        ):
            yield

    @contextmanager
    def without_values(self) -> Iterator[None]:
        """Results are fake, even those of real operands."""
        self._has_values = False
        try:
            yield
        finally:
            self._has_values = True

    def empty(self, shape: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return FakeTensor(self._mode, torch.empty_strided(shape, stride, dtype=dtype, device="meta"), _CPU)

    def like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.empty(tensor.shape, tensor.stride(), dtype or tensor.dtype)

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that behaves like this one but shares no storage with it."""
        if self._is_real(tensor) and not (tensor.is_floating_point() and tensor.numel() > 2**16):
            copy = tensor.detach().clone()
            if origin := self.guesser.origin_of([tensor]):
                self.guesser.mark([copy], origin)
            return copy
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
        if torch.Tag.nondeterministic_seeded in func.tags:  # The user's generators stay put, and may be a GPU's.
            args, kwargs = tree_map_only(torch.Generator, lambda _: None, (args, kwargs))
        inputs = tensors_of(*args, *kwargs.values())
        for tensor in written_by(func, args, kwargs):
            self.edits.before_write(tensor, self._is_real(tensor))
        if "batch_norm" in func.__name__:  # Its schema hides that it updates the statistics.
            for tensor in inputs[1:]:
                self.edits.before_write(tensor, self._is_real(tensor))
        name = func.overloadpacket.__name__
        small = all(tensor.numel() <= MAX_REAL_NUMEL for tensor in inputs)
        if func.is_view and not isinstance(args[0], FakeTensor) and args[0].device == _CPU:
            return func(*args, **kwargs)
        if not self._has_values:
            return self._run_fake(func, args, kwargs)
        if inputs and all(map(self._is_real, inputs)):
            return self._run_real(func, args, kwargs, inputs)
        if name in _DECISIONS and small and not is_mutating(func):
            return self._run_made_up(func, args, kwargs)
        if name == "aminmax" and not is_mutating(func):  # Quantisers check the order of the two.
            bounds = zip(self._run_fake(func, args, kwargs), (0.01, 0.99), strict=True)
            result = tuple(torch.full(like.shape, value, dtype=like.dtype, device=_CPU) for like, value in bounds)
            self.guesser.mark(list(result), "weights")
            return result
        try:
            result = self._run_fake(func, args, kwargs)
        except NEEDS_VALUES:
            self.guesser.note_read(name, "weights")
            return self._run_made_up(func, args, kwargs)
        if not inputs and all(tensor.numel() <= MAX_REAL_NUMEL for tensor in tensors_of(result)):
            return self._run_real(func, args, kwargs, inputs)
        return result

    def _run_real(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor] | None
    ) -> Any:
        """`inputs` is None if the arguments were made up."""
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            result = _run_wider(func, args, kwargs, error)
        self.guesser.follow(func, inputs or tensors_of(*args), tensors_of(result), made_up=inputs is None)
        if type(result) is bool and (inputs is None or self.guesser.origin_of(inputs) == "weights"):
            return self.guesser.outcomes.truth(result)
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
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
        with self._mode:
            result = self._meta(func, fake_args, fake_kwargs)
        for tensor in written:
            if not isinstance(tensor, FakeTensor):
                self.spoil(tensor)
        return tree_map_only(torch.Tensor, lambda t: originals.get(id(t), t), result) if written else result

    def _meta(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket.__name__ == "_grouped_mm":  # Its shape rule accepts bf16 only; its kernels, more.
            return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        if func.overloadpacket.__name__ == "_embedding_bag_backward" and not args[3].numel():
            # The forward pass may leave out the bag of each index. The kernel makes up for that; its shape rule, not.
            args = *args[:3], torch.empty_like(args[1]), *args[4:]
        result = func(*args, **kwargs)
        if func.overloadpacket.__name__ == "mkldnn_rnn_layer":  # Its shape rule leaves the saved gates and states out.
            width = max(args[0].shape[-1], result[0].shape[-1])
            numel = 5 * result[0].numel() + 12 * width * math.prod(result[0].shape[:-1])
            result = *result[:3], torch.empty(numel * args[0].element_size(), dtype=torch.uint8)
        if type(result) is tuple:  # A shape rule may return one tensor twice, but its cached answer has two.
            result = tuple(
                torch.empty_like(item) if isinstance(item, FakeTensor) and id(item) in map(id, result[:at]) else item
                for at, item in enumerate(result)
            )
        return result

    def _run_made_up(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def made_up(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if self._is_real(tensor) else self.guesser.value_for(tensor, func.overloadpacket.__name__)

        written = written_by(func, args, kwargs)
        real_args, real_kwargs = tree_map_only(torch.Tensor, made_up, (args, kwargs))
        result = self._run_real(func, real_args, real_kwargs, None)
        if written:
            return written[0]
        # Large float results go back to being fake, so that nothing expensive is computed from them.
        return tree_map_only(
            torch.Tensor, lambda t: self.like(t) if t.is_floating_point() and t.numel() > 2**16 else t, result
        )
