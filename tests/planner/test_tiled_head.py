"""A tiled head gives what the plain one does, whatever is done with its logits."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from elixir_planner import ElixirError
from elixir_planner.plan.schema import TiledModule
from elixir_planner.tiling.apply import apply_tiling
from peak_memory import cpu_allocations

BATCH, LENGTH, WIDTH, CLASSES, TILE = 2, 13, 6, 17, 8


class Pair:
    """A plain model and a copy of it with a tiled head. `tiles` has the tokens of each tile that has run."""

    def __init__(self, dtype=torch.float32, tile=TILE, length=LENGTH, compile=lambda function: function, head=None):
        torch.manual_seed(0)
        self.plain = nn.Sequential(nn.Linear(WIDTH, WIDTH), head or nn.Linear(WIDTH, CLASSES)).to(dtype)
        self.tiled, self.tiles = copy.deepcopy(self.plain), []
        self.x, self.y = torch.randn(BATCH, length, WIDTH, dtype=dtype), torch.randint(CLASSES - 3, (BATCH, length))
        self.y[0, :5] = -100

        def counting(function):
            compiled = compile(function)
            return lambda logits, *rest: self.tiles.append(len(logits)) or compiled(logits, *rest)

        apply_tiling(self.tiled, [TiledModule("1", "head", tile)], counting)

    def compare(self, use, **tolerances):
        """`use(model, x, y)` returns what to compare, beside the gradients that it leaves."""
        seen = []
        for model in (self.tiled, self.plain):
            result = use(model, self.x, self.y)
            seen.append((result, [parameter.grad for parameter in model.parameters()]))
        torch.testing.assert_close(*seen, **tolerances)


def flat(logits, y, **options):
    return cross_entropy(logits.flatten(0, -2), y.flatten(), **options)


def trained_on(loss_fn):
    def use(model, x, y):
        loss = loss_fn(model(x), y)
        (loss * torch.linspace(0.3, 2, loss.numel()).view(loss.shape)).sum().backward()
        return loss

    return use


ROW = torch.linspace(-1, 1, CLASSES)
TILED = {
    "mean": flat,
    "sum": lambda z, y: flat(z, y, reduction="sum") / 7,
    "each token": lambda z, y: flat(z, y, reduction="none"),
    "smoothed": lambda z, y: flat(z, y, label_smoothing=0.1),
    "another ignored label": lambda z, y: flat(z, y.abs() % 5, ignore_index=3),
    "module": lambda z, y: nn.CrossEntropyLoss()(z.view(-1, CLASSES), y.view(-1)),
    "soft cap": lambda z, y: flat(torch.tanh(z / 0.5) * 0.5, y),
    "scales": lambda z, y: flat(torch.tensor(3.0) * z * ROW + ROW[None], y),
    "wider": lambda z, y: flat(z.double(), y),
    "shifted": lambda z, y: flat(z[..., :-1, :].contiguous(), y[..., 1:]),
    "padded classes": lambda z, y: flat(z[..., : CLASSES - 3], y, label_smoothing=0.2),
    "transposed": lambda z, y: cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "permuted": lambda z, y: cross_entropy(z.permute(1, 2, 0)[1:], y.t()[1:]),
    "one sample": lambda z, y: cross_entropy(z[1], y[1]),
    "masked": lambda z, y: cross_entropy(z[y > 2], y[y > 2]),
    "two losses": lambda z, y: flat(z, y) + flat(z / 2, y.flip(1)),
}


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def _edited(logits, y):
    before, view = logits * 2, logits[:, 1:]
    logits[:, 2:].mul_(3)
    logits[..., -1] = -9
    return flat(logits, y) + flat(before, y) + flat(view, y[:, 1:])


def _hooked(logits, y):
    logits.register_hook(lambda grad: grad * 3)
    return flat(logits, y)


def _hooked_at_its_node(logits, y):
    logits.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))
    return flat(logits, y)


READ = {
    "hook on the node": _hooked_at_its_node,
    "squares": lambda z, y: z.square().mean(),
    "class weights": lambda z, y: flat(z, y, weight=ROW.exp()),
    "probabilities": lambda z, y: cross_entropy(z[0], z[1].softmax(-1)),
    "classes mixed with tokens": lambda z, y: cross_entropy(z.view(BATCH, CLASSES, LENGTH), y),
    "a scale for each token": lambda z, y: flat(z * torch.arange(LENGTH)[:, None], y),
    "custom function": lambda z, y: flat(_Reversed.apply(z), y),
    "edited in place": _edited,
    "hook": _hooked,
}


@pytest.mark.parametrize("name", TILED)
def test_a_loss_runs_in_tiles(name):
    pair = Pair()
    pair.compare(trained_on(TILED[name]))
    assert len(pair.tiles) > 1 and max(pair.tiles) <= TILE


@pytest.mark.parametrize("name", READ)
def test_any_other_use_gets_the_real_logits(name):
    pair = Pair()
    pair.compare(trained_on(READ[name]))
    assert not pair.tiles


@pytest.mark.parametrize(("classes", "computed"), [(16, 16), (17, 24), (23, 24)])
def test_a_tile_has_a_multiple_of_8_classes(classes, computed):
    widths = set()

    def noting(function):
        return lambda logits, *rest: widths.add(logits.shape[1]) or function(logits, *rest)

    pair = Pair(compile=noting, head=nn.Linear(WIDTH, classes))
    pair.compare(trained_on(lambda z, y: flat(z, y, label_smoothing=0.3)))
    assert widths == {computed}


def test_a_mean_computes_each_tile_once():
    pair = Pair()
    pair.compare(trained_on(flat))
    assert pair.tiles == [8, 8, 8, 2]


def test_a_loss_on_the_logits_adds_to_the_tiled_one():
    pair = Pair()
    pair.compare(trained_on(lambda z, y: flat(z.tanh(), y) + z.tanh().logsumexp(-1).square().mean()))
    assert pair.tiles


def test_a_trained_scale_gets_its_gradient():
    def use(model, x, y):
        scale = torch.tensor(2.0, requires_grad=True)
        flat(model(x) * scale, y).backward()
        return scale.grad

    Pair().compare(use)


def test_with_every_label_ignored():
    Pair().compare(trained_on(lambda z, y: flat(z, torch.full_like(y, -100))), equal_nan=True)


def test_a_head_that_multiplies_by_a_matrix():
    class Product(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T * 0.5

    pair = Pair(head=Product(WIDTH, CLASSES, bias=False))
    pair.compare(trained_on(flat))
    assert pair.tiles


@pytest.mark.parametrize("frozen", ["0", "1"])
def test_frozen_layers(frozen):
    pair = Pair()
    for model in (pair.plain, pair.tiled):
        model.get_submodule(frozen).requires_grad_(False)
    pair.compare(trained_on(flat))
    assert pair.tiles


def _retained(model, x, y):
    loss = flat(model(x), y)
    (3 * loss).backward(retain_graph=True)
    loss.backward()


def _penalised(model, x, y):
    grads = torch.autograd.grad(cross_entropy(model(x).tanh().mT, y), list(model.parameters()), create_graph=True)
    sum(grad.square().sum() for grad in grads).backward()


def _kept_afterwards(model, x, y):
    logits = model(x)
    loss = flat(logits / 2, y)
    logits.retain_grad()
    loss.backward()
    return logits.grad


def _asked_for_afterwards(model, x, y):
    logits = model(x)
    return torch.autograd.grad(flat(logits, y), logits)


def _detached(model, x, y):
    logits = model(x)
    leaf = logits.detach().requires_grad_()
    (flat(logits.detach(), y) + flat(leaf, y)).backward()
    return leaf.grad


def _checkpointed(is_reentrant):
    def use(model, x, y):
        checkpoint(
            lambda x: flat(model(x).tanh(), y), x.clone().requires_grad_(), use_reentrant=is_reentrant
        ).backward()

    return use


def _read_after_updates(model, x, y):
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=1), []
    for _ in range(2):
        outputs.append(model(x) / 2)
        flat(outputs[-1], y).backward()
        optimizer.step()
        model[1].weight.data.mul_(2)
    return [logits + torch.zeros_like(logits) for logits in outputs]


def _exported(model, x, y):
    flat(model(x), y)
    logits = [model(x).detach() for _ in range(5)]
    assert repr(logits[0]) == repr(logits[0].clone())
    return logits[1].tolist(), logits[2].numpy(), pickle.loads(pickle.dumps(logits[3])), copy.deepcopy(logits[4])


HABITS = {
    "retained graph": _retained,
    "autograd.grad": lambda model, x, y: torch.autograd.grad(flat(model(x), y), model[1].weight),
    "double backward": _penalised,
    "retain_grad after the loss": _kept_afterwards,
    "gradient of the logits": _asked_for_afterwards,
    "detached": _detached,
    "checkpoint": _checkpointed(False),
    "reentrant checkpoint": _checkpointed(True),
    "read after updates": _read_after_updates,
    "exported": _exported,
}


@pytest.mark.parametrize("name", HABITS)
def test_habits(name):
    pair = Pair()
    pair.compare(HABITS[name])
    assert pair.tiles


def test_torch_func_gets_the_plain_head():
    Pair().compare(lambda model, x, y: torch.func.grad(lambda x: flat(model(x), y))(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(mode):
    def use(model, x, y):
        early = model(x)
        with mode():
            logits = model(x)
            loss = flat(logits[:, :-1].float().contiguous(), y[:, 1:]), flat(early[:, 1:], y[:, 1:])
            assert type(model(x[:, :1])) is torch.Tensor, "generation has too few tokens to gain from tiles"
            read = early[0].sum()
        return loss, read, logits[0].argmax(-1), early[1].sum()

    pair = Pair()
    pair.compare(use)
    assert len(pair.tiles) == 6


def test_an_input_edited_before_the_logits_are_read_is_refused():
    pair = Pair()
    hidden = torch.randn(20, WIDTH)
    logits = pair.tiled[1](hidden)
    hidden.zero_()
    with pytest.raises(ElixirError, match="edited in place.*tile=False"):
        logits.sum()


def _errors(pair, use):
    """Of the tiled and of the plain model's gradients, relative to those in float64."""
    exact = copy.deepcopy(pair.plain).double()
    for model, x in ((exact, pair.x.double()), (pair.tiled, pair.x), (pair.plain, pair.x)):
        use(model, x, pair.y)
    pairs = ((model.parameters(), exact.parameters()) for model in (pair.tiled, pair.plain))
    return [max(float((p.grad - q.grad).norm() / q.grad.norm()) for p, q in zip(*each, strict=True)) for each in pairs]


def test_many_tiles_do_not_add_up_their_rounding():
    tiled, plain = _errors(Pair(torch.bfloat16, length=2048), lambda model, x, y: flat(model(x).float(), y).backward())
    assert tiled < 2 * plain


def test_scaling_a_16_bit_gradient_makes_no_wider_copy():
    pair = Pair(torch.bfloat16, head=nn.Linear(WIDTH, 8192))
    loss = flat(pair.tiled(pair.x).float(), pair.y) / 3
    assert 0 < max(cpu_allocations(loss.backward)) <= pair.tiled[1].weight.nbytes


def test_fp16_gradients_carry_the_loss_scale():
    """Unscaled, they would underflow."""

    def use(model, x, y):
        (flat(model(x).float() / 2**18, y) * 2**20).backward()

    tiled, plain = _errors(Pair(torch.float16), use)
    assert tiled < 2 * plain < 0.01


def test_autocast():
    def use(model, x, y):
        with torch.autocast("cpu", torch.bfloat16, enabled=x.dtype == torch.float32):
            loss = flat(model(x), y)
        assert loss.dtype == x.dtype
        loss.backward()

    pair = Pair()
    tiled, plain = _errors(pair, use)
    assert pair.tiles and tiled < 2 * plain


def test_the_function_of_a_tile_compiles_whole_and_once():
    graphs = []

    def compile(function):
        return torch.compile(function, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)

    torch.compiler.reset()
    pair = Pair(compile=compile)
    for _ in range(2):
        pair.compare(trained_on(lambda z, y: flat(torch.tanh(z / 3).double()[..., :-1], y, label_smoothing=0.1)))
    assert len(graphs) == 1 and len(pair.tiles) == 8


def test_inside_a_compiled_function():
    def use(model, x, y):
        torch.compile(lambda: flat(model(x).tanh() * 2, y), backend="aot_eager")().backward()

    torch.compiler.reset()
    pair = Pair()
    pair.compare(use)
    assert pair.tiles
