"""Logits that are computed only if something other than a cross-entropy reads them.

Deferred logits have a shape, no values, and an ordinary history in autograd. An operator that `recipe` knows gives
other deferred logits, and `cross_entropy` runs in token tiles. Anything else computes all those that came from the same
call of the head and are still alive, just as they would have been without tiles. From then on they only wrap their
values, so views, edits in place and gradients behave as usual.

The call keeps a copy of the head's weight. Logits that are first read after an update are thus those of the forward
pass, and reading them needs no other rank.
"""

import inspect
import threading
import weakref
from typing import Any

import torch
from torch.nn import functional

from elixir_planner.errors import ElixirError
from elixir_planner.utils.torch_compat import (
    custom_function_of,
    new_wrapper_tensor,
    tensors_of,
    tree_leaves,
    tree_map_only,
    without_subclass_overrides,
    written_by,
)

from .loss import HeadTiling, Linear, LossSpec, tiled_cross_entropy
from .recipe import Operator, Recipe
from .tile_loss import Step
from .weight_copies import padded_to

_READERS = {"tolist", "numpy", "data_ptr", "untyped_storage", "storage", "share_memory_", "record_stream"}
_READERS |= {"__repr__", "__format__", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__"}
# The ways to get at the logits' own gradient. Whoever has their node may put a hook on it.
_WATCHERS: list[Any] = [torch.Tensor.register_hook, torch.Tensor.retain_grad, torch.autograd.grad]
_WATCHERS += [torch.autograd.backward, inspect.getattr_static(torch.Tensor, "grad_fn").__get__]
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


def _refusal(what: str) -> ElixirError:
    return ElixirError(f"{what}, which a plan that tiles the output head cannot follow. Search with tile=False")


class _Values:
    """What one deferred tensor stands for."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.tensor: torch.Tensor | None = None


class HeadCall:
    """One call of a head. `layer` has its operands until the logits are computed, and is None from then on.

    Their rows after the first `classes` are padding.
    """

    def __init__(self, layer: Linear, classes: int, tiling: HeadTiling) -> None:
        self.layer: Linear | None = layer
        self.classes, self.tiling = classes, tiling
        self.is_watched = threading.Event()  # Set when the logits' gradient is asked for. It outlives this object.
        self.results = weakref.WeakSet[_Values]()
        self._version = None if layer.hidden.is_inference() else layer.hidden._version

    def check_input(self, layer: Linear) -> None:
        if self._version is not None and layer.hidden._version != self._version:
            raise _refusal("the head's input was edited in place before its logits were used")

    def compute(self) -> None:
        if (layer := self.layer) is None:
            return
        self.check_input(layer)
        with (
            torch.inference_mode(self._version is None),
            torch.no_grad(),
            torch.autocast(layer.hidden.device.type, enabled=False),
        ):
            bias = None if layer.bias is None else layer.bias[: self.classes]
            _fill(list(self.results), functional.linear(layer.hidden, layer.weight[: self.classes], bias))
        self.layer = None


def _fill(results: list[_Values], tensor: torch.Tensor, depth: int = 0) -> None:
    """Give `results` their values. They share their first `depth` operators, of which `tensor` is the outcome."""
    branches: dict[Operator, list[_Values]] = {}
    for values in results:
        if len(values.recipe.operators) == depth:
            values.tensor = tensor
        else:
            branches.setdefault(values.recipe.operators[depth], []).append(values)
    for operator, branch in branches.items():
        _fill(branch, operator(tensor), depth + 1)


class DeferredLogits(torch.Tensor):
    call: HeadCall
    outcome: _Values

    @staticmethod
    def __new__(cls: Any, call: HeadCall, recipe: Recipe) -> "DeferredLogits":
        assert call.layer is not None
        meta, hidden = recipe.geometry, call.layer.hidden
        with torch.inference_mode(hidden.is_inference()):  # A view is of the same kind as its base.
            self = new_wrapper_tensor(cls, meta.shape, meta.dtype, hidden.device, meta.stride())
        self.call, self.outcome = call, _Values(recipe)
        call.results.add(self.outcome)
        return self  # type: ignore[no-any-return]

    def computed(self) -> torch.Tensor:
        self.call.compute()
        assert self.outcome.tensor is not None
        return self.outcome.tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_overrides():
            if func is functional.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
                return loss
            if func in _WATCHERS:
                for leaf in tree_leaves((args, kwargs)):
                    if isinstance(leaf, cls):
                        leaf.call.is_watched.set()
            elif getattr(func, "__name__", "") in _READERS and isinstance(args[0], cls):
                return func(args[0].computed().detach().requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
            elif func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
                raise _refusal("the .data of the logits is replaced")
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # In that mode, operators such as `reshape` and `to` arrive whole.
        if (deferred := _defer(func, args, kwargs)) is not None:
            return deferred
        written = [tensor for tensor in written_by(func, args, kwargs) if isinstance(tensor, cls)]
        if written and torch.Tag.inplace_view in func.tags:
            raise _refusal(f"{func.overloadpacket.__name__}() changes the shape of the logits in place")
        real_args, real_kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        wrappers = {id(tensor.computed()): tensor for tensor in written}
        return tree_map_only(torch.Tensor, lambda t: wrappers.get(id(t), t), func(*real_args, **real_kwargs))


def _defer(func: Any, args: Any, kwargs: dict[str, Any]) -> DeferredLogits | None:
    if func in (torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor) and isinstance(args[1], DeferredLogits):
        args = args[1], args[0], *args[2:]
    logits, *others = args
    if not isinstance(logits, DeferredLogits) or logits.call.layer is None:
        return None
    if any(isinstance(tensor, DeferredLogits) for tensor in tensors_of(*others, *kwargs.values())):
        return None
    if kwargs.get("device") == logits.device:
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    recipe = logits.outcome.recipe.then(func, tuple(others), kwargs)
    return None if recipe is None else DeferredLogits(logits.call, recipe)


class _DeferredLinear(torch.autograd.Function):
    """Its backward has work only if the logits were read, since a tiled loss goes straight to the operands."""

    @staticmethod
    def forward(ctx: Any, call: HeadCall, hidden: torch.Tensor, weight: torch.Tensor, bias: Any) -> DeferredLogits:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        return DeferredLogits(call, Recipe.start((*hidden.shape[:-1], call.classes), hidden.dtype))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:  # type: ignore[override]
        if grad is None:
            return None, None, None, None
        (hidden, weight), needed, rows = ctx.saved_tensors, Linear(*ctx.needs_input_grad[1:]), grad.flatten(0, -2)
        return (
            None,
            grad @ weight[: grad.shape[-1]] if needed.hidden else None,
            padded_to(rows.t() @ hidden.flatten(0, -2), len(weight)) if needed.weight else None,
            padded_to(rows.sum(0), len(weight)) if needed.bias else None,
        )


def defer_linear(layer: Linear, classes: int, tiling: HeadTiling) -> DeferredLogits:
    """`linear(*layer)[..., :classes]`, for operands of one dtype. Nobody may edit its weight and bias."""
    return _DeferredLinear.apply(HeadCall(layer, classes, tiling), *layer)  # type: ignore[no-any-return]


def _has_plain_history(logits: DeferredLogits) -> bool:
    """Whether the recipe tells all about the gradient. A custom function or a trained scale, for one, adds to it."""
    node = logits.grad_fn
    while node is not None and custom_function_of(node) is None:
        earlier = [each for each, _ in node.next_functions if each is not None]
        node = earlier[0] if len(earlier) == 1 else None
    return node is not None and custom_function_of(node) is _DeferredLinear


def _cross_entropy(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    """The loss, if it can be computed in tiles."""
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    logits, target, reduction = given["input"], given["target"], given["reduction"]
    if not isinstance(logits, DeferredLogits) or (layer := logits.call.layer) is None:
        return None
    recipe, call = logits.outcome.recipe, logits.call
    has_labels = target.dtype == torch.int64 and target.shape == logits.shape[:1] + logits.shape[2:] and target.numel()
    is_usual = all(given[name] is None for name in ("weight", "size_average", "reduce"))
    is_valid = reduction in ("mean", "sum", "none") and 0 <= given["label_smoothing"] <= 1
    if not (recipe.class_dim == 1 and has_labels and is_usual and is_valid and target.device == logits.device):
        return None
    if call.is_watched.is_set() or (logits.requires_grad and not _has_plain_history(logits)):
        return None
    call.check_input(layer)
    unpad = [Step("slice", (0, call.classes))] if call.classes < len(layer.weight) else []
    spec = LossSpec(
        tiling=call.tiling,
        steps=(*unpad, *recipe.steps),
        ignore_index=given["ignore_index"],
        reduction=reduction,
        smoothing=given["label_smoothing"],
        is_watched=call.is_watched.is_set,
    )
    return tiled_cross_entropy(spec, logits, target, Linear(recipe.rows(layer.hidden), layer.weight, layer.bias))
