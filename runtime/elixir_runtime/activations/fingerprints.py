"""Checks, now and then, that a recomputed block gives what it gave in the forward pass.

Backward runs the forward pass's own graph on recomputed saved tensors, so those are what must agree. A healthy
kernel may still save scratch memory, or rows in another order. So where they differ, the block runs on to its end,
and fails only if its output differs too.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.utils.pytree import tensors_in
from elixir_runtime.utils.torch_compat import early_stop_error, innermost_saved_tensor_hooks

_SAMPLES = 128
_STRIDE = 2_654_435_761  # A prime, so the samples fall on all rows and columns.
_OUTLIER_FRACTION = 0.02  # Rounding may send a few tokens to another expert.
_OUTPUT_FRACTION = 1 / 5  # Of the tolerance: a residual connection dilutes a difference.
_MAX_INTERVAL = 1024
_MAX_SHAPES = 8


class _Fingerprint(NamedTuple):
    shape: torch.Size | None
    dtype: torch.dtype
    samples: torch.Tensor | None


@functools.lru_cache(maxsize=64)
def _places(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(_SAMPLES, device=device) * _STRIDE % count


def _fingerprint(tensor: torch.Tensor) -> _Fingerprint:
    """Weights are not sampled, nor bytes and lone integers, which is how kernels save workspaces and seeds."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return _Fingerprint(None, tensor.dtype, None)
    count, is_float = tensor.numel(), tensor.is_floating_point() or tensor.is_complex()
    is_sampled = tensor.element_size() > 1 if is_float else tensor.dtype in (torch.bool, torch.int32, torch.int64)
    if not is_sampled or tensor.is_meta or count < (1 if is_float else 3):
        return _Fingerprint(tensor.shape, tensor.dtype, None)
    samples = tensor.detach().take(_places(count, tensor.device))
    return _Fingerprint(tensor.shape, tensor.dtype, samples.real if samples.is_complex() else samples)


def _tolerance(prints: list[_Fingerprint]) -> float:
    """Relative to a tensor's typical element. Kernels that add in no fixed order must stay well below it."""
    if any(each.dtype in (torch.float16, torch.bfloat16) for each in prints):
        return 0.1
    return 1e-4 if all(each.samples is None or each.samples.is_cpu for each in prints) else 1e-2  # For TF32.


def _differ(first: list[_Fingerprint], second: list[_Fingerprint], tolerance: float) -> bool:
    """It waits for the device once."""
    if [each[:2] for each in first] != [each[:2] for each in second]:
        return True
    for device in {each.samples.device for each in first if each.samples is not None}:
        old, new = _table(first, device), _table(second, device)
        outliers = (new - old).abs() > tolerance * (old.abs() + old.abs().mean(dim=1, keepdim=True))
        if outliers.sum(dim=1).max() > _OUTLIER_FRACTION * _SAMPLES:
            return True
    return False


def _table(prints: list[_Fingerprint], device: torch.device) -> torch.Tensor:
    """The samples in fp32, a row for each tensor. All rows are compared at once, since launches are what costs."""
    by_dtype = defaultdict(list)
    for each in prints:
        if each.samples is not None and each.samples.device == device:
            by_dtype[each.dtype].append(each.samples)
    return torch.cat([torch.stack(rows).float() for rows in by_dtype.values()]).nan_to_num(0, 0, 0)


@contextlib.contextmanager
def _intercepted(intercept: Callable[[Callable[[torch.Tensor], Any], torch.Tensor], Any]) -> Iterator[None]:
    """Steps in front of the checkpoint's own hook for saved tensors."""
    pack, unpack = innermost_saved_tensor_hooks()

    @torch.compiler.disable
    def hook(tensor: torch.Tensor) -> Any:
        return intercept(pack, tensor)

    with torch.autograd.graph.saved_tensors_hooks(functools.wraps(pack)(lambda tensor: hook(tensor)), unpack):
        yield


class Check:
    """One call of a block. Both methods must run inside its checkpoint."""

    def __init__(self, block: str) -> None:
        self._block = block
        self._saved: list[_Fingerprint] = []
        self._outputs: list[_Fingerprint] | None = None

    def first_run(self, forward: Callable[[], Any]) -> Any:
        def note(pack: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
            self._saved.append(_fingerprint(tensor))
            return pack(tensor)

        with _intercepted(note):
            output = forward()
        self._outputs = [_fingerprint(tensor) for tensor in tensors_in(output)]
        return output

    def second_run(self, forward: Callable[[], Any]) -> None:
        if self._outputs is None:  # The block takes a gradient inside its own forward.
            forward()
            return
        saved, tolerance, agrees = list[_Fingerprint](), _tolerance(self._saved), False

        def compare(pack: Callable[[torch.Tensor], Any], tensor: torch.Tensor) -> Any:
            nonlocal agrees
            saved.append(_fingerprint(tensor))
            if len(saved) > len(self._saved) or saved[-1][:2] != self._saved[len(saved) - 1][:2]:
                raise self._refusal()
            if len(saved) < len(self._saved) or (agrees := not _differ(self._saved, saved, tolerance)):
                return pack(tensor)
            with contextlib.suppress(early_stop_error()):
                pack(tensor)
            return tensor.detach()

        with _intercepted(compare):
            output = forward()
        outputs = [_fingerprint(tensor) for tensor in tensors_in(output)]
        if (
            len(saved) < len(self._saved)
            or not agrees
            and _differ(self._outputs, outputs, tolerance * _OUTPUT_FRACTION)
        ):
            raise self._refusal()

    def _refusal(self) -> ElixirError:
        return ElixirError(
            f"the plan recomputes {self._block}, but its second run gave other values than its first, so its gradients "
            "would be wrong. It depends on something that changed in between and cannot be put back, such as an "
            "iterator, a large tensor edited in place, an object that another thread uses, a clock or an extension's "
            "state. Search again, which keeps such a block if the trace shows the cause; or pass that value to the "
            "block as an argument; or search with recompute=False. Call zero_grad() before going on"
        )


class Schedule:
    """Which of a block's calls are checked: the 1st, 2nd, 4th and so on, and the first in a new mode or shape."""

    def __init__(self) -> None:
        self._replays = self._next = self._most_edits = 0
        self._modes: set[bool] = set()
        self._shapes: set[object] = set()

    def is_due(self, training: bool, shapes: object) -> bool:
        is_new_shape = len(self._shapes) < _MAX_SHAPES and shapes not in self._shapes
        return self._replays >= self._next or training not in self._modes or is_new_shape

    def count(self, training: bool, shapes: object, was_checked: bool) -> None:
        """After a second run that did not fail."""
        self._replays += 1
        if was_checked:
            self._modes.add(training)
            if len(self._shapes) < _MAX_SHAPES:
                self._shapes.add(shapes)
            if self._replays > self._next:
                self._next = min(2 * self._replays - 1, self._replays + _MAX_INTERVAL)

    def note_edits(self, count: int) -> None:
        """`count` tensors were edited and could not be put back. If that is news, the next call is checked."""
        if count > self._most_edits:
            self._most_edits, self._next = count, self._replays
