"""Custom functions, hooks and edits around split tensors and stage boundaries are right, or refused."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import mesh_models
import models
from elixir_planner import ElixirError
from elixir_runtime import ElixirModule, gpu_device, seed_all
from mesh_parity import OneProcess, Task, assert_close, compare, wrap
from ranks import on_ranks


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        return how(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad, None


def edited_after(hidden):
    hidden = Reversal.apply(hidden, torch.clone)
    hidden[0].mul_(3)
    return hidden


def edited_before(hidden):
    hidden[0].mul_(3)
    return Reversal.apply(hidden, torch.clone)


HOOKED = nn.Tanh()
HOOKED.register_full_backward_hook(lambda *_: None)
BETWEEN = {
    "backward hook": HOOKED,
    "view": lambda hidden: Reversal.apply(hidden, lambda x: x.view_as(x)),
    "same": lambda hidden: Reversal.apply(hidden, lambda x: x),
    "edited after": edited_after,
    "detached": lambda hidden: hidden + (hidden * 2).detach_(),
    "reentrant": partial(checkpoint, torch.tanh, use_reentrant=True),
    "checkpoint": partial(checkpoint, torch.tanh, use_reentrant=False),
    "penalty": lambda hidden: torch.autograd.grad(hidden.sin().sum(), hidden, create_graph=True)[0],
}


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.up, self.down, self.function = nn.Linear(16, 32), nn.Linear(32, 16), function

    def forward(self, x):
        return self.down(self.function(self.up(x)).tanh()).square().sum()


@on_ranks(2)
def test_autograd_between_a_column_and_a_row_split():
    for function in BETWEEN.values():
        assert compare(Task(partial(Between, function), mesh_models.features), steps=1, tensor=2).plan.mesh.splits
    with pytest.raises(ElixirError, match="both edited in place and given to a custom autograd function"):
        Task(partial(Between, edited_before), mesh_models.features).plan(tensor=2)


class Tied(models.Stack):
    def __init__(self):
        super().__init__(2, 16)
        self.blocks[1].up.weight = self.blocks[0].up.weight


TIED = Task(Tied, mesh_models.features)


@on_ranks(2)
def test_gradients_of_named_inputs():
    (model, _), reference, batch = wrap(TIED, TIED.plan(tensor=2)), OneProcess(TIED), TIED.draw(0).to(gpu_device())
    found = [torch.autograd.grad(each(batch), list(each.parameters())) for each in (model, reference.model)]
    assert_close(*([grad.cpu() for grad in grads] for grads in found))
    for each in (model, reference.model):
        each(batch).backward(inputs=list(each.parameters()))
    assert_close(model.gradients(), reference.gradients())


@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"pipeline": 2}], ids=["tensor", "pipeline"])
@on_ranks(2)
def test_initialising_again_gives_one_process_its_weights_and_evaluation_its_loss(mesh):
    (model, _), reference = wrap(TIED, TIED.plan(**mesh)), OneProcess(TIED)
    for each in (model, reference.model):
        seed_all(1)
        for parameter in each.parameters():
            nn.init.normal_(parameter, std=0.2)
    assert_close(model.state_dict(), reference.weights())
    with torch.no_grad():
        loss = model.forward_backward(TIED.draw(0))
    assert_close(loss.cpu(), reference.forward_backward(0)[0])


@on_ranks(2)
def test_a_replica_starts_from_one_random_state():
    plan, inner = TIED.plan(pipeline=2), TIED.model(dist.get_rank())
    ElixirModule(inner, plan)
    drawn = torch.rand(4)
    TIED.model(0)
    assert_close(drawn, torch.rand(4))


class Fading(nn.Linear):
    def forward(self, x, mask):
        self.kept = super().forward(x * mask.clone())
        mask.mul_(0.5)
        return self.kept.tanh()


class Masked(nn.Module):
    """It edits its input, and its layers edit a mask that needs no weights."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Fading(16, 16) for _ in range(4))

    def forward(self, x):
        x, mask = x.mul_(2), torch.ones_like(x)
        for layer in self.layers:
            x = layer(x, mask)
        return x.square().sum()


@on_ranks(2)
def test_edits_cross_a_boundary_and_what_cannot_is_reported():
    task = Task(Masked, mesh_models.features)
    model = compare(task, steps=1, pipeline=2, microbatches=2)
    with pytest.raises(ElixirError, match="its loss needs layers.0.kept"):
        model.forward_backward(task.draw(0), loss_fn=lambda loss: loss + getattr(model.layers[0], "kept", 0).sum())

    model, _ = wrap(TIED, TIED.plan(pipeline=2, microbatches=2))
    seen = []
    with model.blocks[0].norm.register_forward_hook(lambda *call: seen.append(call[2].detach())):
        model.forward_backward(TIED.draw(0))
    with model.blocks[0].down.register_forward_hook(lambda *call: seen.append(call[2].mean())):
        with pytest.raises(ElixirError, match="hook on blocks.0.down keeps a result that needs a gradient"):
            model.forward_backward(TIED.draw(0))
    model.blocks[0].up.weight.register_hook(torch.sign)
    with pytest.raises(ElixirError, match="its gradient hook would see only parts"):
        model.forward_backward(TIED.draw(0))


@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"pipeline": 2}], ids=["tensor", "pipeline"])
@on_ranks(2)
def test_noise_from_different_seeds_is_found(mesh):
    model, _ = wrap(TIED, TIED.plan(**mesh))
    seed_all(dist.get_rank())
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.01)
    with pytest.raises(ElixirError, match="copies of blocks.0.* have other seeds, and other values"):
        model.forward_backward(TIED.draw(0))
