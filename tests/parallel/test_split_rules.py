"""Random chains of operators give the same values and gradients on a split tensor as on the whole one."""

import random

import torch
from torch.nn import functional

from elixir_planner.parallel.tp.tensor import RULES, SplitTensor, full_tensor, local_shard, wrap
from elixir_planner.plan.mesh import UNCUT, Cut, Grid
from elixir_runtime import gpu_device
from elixir_runtime.comm.groups import Communicator
from elixir_runtime.comm.mesh_groups import MeshGroups
from elixir_runtime.parallel.tp_collectives import MeshCollectives
from ranks import on_ranks


def operator(draw, shape, leaf):
    """A function for a tensor of this shape. `leaf(shape)` gives a plain tensor that needs a gradient."""
    dims = len(shape)
    dim, other, size = draw.randrange(-dims, dims), draw.randrange(dims), shape[-1]
    length, order = shape[dim], draw.sample(range(dims), dims)
    parts = draw.choice([n for n in (1, 2, 3, 4) if length % n == 0])
    start = draw.randrange(parts) * length // parts
    beside = leaf([draw.choice([1, n]) for n in shape[draw.randrange(dims + 1) :]])
    same, vector, matrix = leaf(shape), leaf([size]), leaf([size, 4])
    before = (slice(None),) * (dim % dims)
    return draw.choice(
        [
            lambda x: x * beside + 1,
            lambda x: torch.where(x > 0, beside, x.tanh()),
            lambda x: (x * 2).add_(beside).relu_(),
            lambda x: same.clone().mul_(x),
            lambda x: x.softmax(dim),
            lambda x: x.cumsum(dim=dim),
            lambda x: x.mean(dim, keepdim=dims == 1),
            lambda x: x.sum((dim,), keepdim=True) * x,
            lambda x: functional.layer_norm(x, [size], vector, eps=0.1),
            lambda x: x.transpose(dim, other),
            lambda x: x.permute(order).contiguous(),
            lambda x: x.movedim(dim, other),
            lambda x: x.unflatten(dim, (parts, -1)),
            lambda x: x.flatten(min(other, dims - 1)),
            lambda x: x.reshape(parts, -1),
            lambda x: x.unsqueeze(other).squeeze(),
            lambda x: x.unsqueeze(other).expand(*shape[:other], 2, *shape[other:]),
            lambda x: x.repeat_interleave(2, dim),
            lambda x: x.chunk(parts, dim)[-1],
            lambda x: x.split([start, length - start], dim=dim)[1],
            lambda x: x[(*before, slice(start, start + length // parts))],
            lambda x: x[(*before, start, None)],
            lambda x: x[..., None, ::2],
            lambda x: torch.stack(x.unbind(dim), other),
            lambda x: torch.cat([x, same, x], dim),
            lambda x: x @ matrix,
            lambda x: x.unsqueeze(-1) @ same.unsqueeze(-2),
            lambda x: x.flip(dim),
            lambda x: x.float().type_as(same).to(x.dtype) * 0 + x,
        ]
    )


def run_chain(seed, collectives):
    """Returns how many results stayed split."""
    draw, generator, leaves = random.Random(seed), torch.Generator().manual_seed(seed), []

    def leaf(shape):
        leaves.append(torch.randn(shape, generator=generator, dtype=torch.float64).to(gpu_device()).requires_grad_())
        return leaves[-1]

    expected = leaf((4, 12, 6)) * 1
    cuts = draw.choice([(Cut(1), None), (Cut(1, 3), None), (Cut(0), Cut(1, 2)), (Cut(2, 3), Cut(0))])
    ours, kept = wrap(local_shard(expected, collectives, cuts), cuts, collectives), 0
    for _ in range(4):
        if expected.dim():
            function = operator(draw, list(expected.shape), leaf)
            ours, expected = function(ours), function(expected)
            assert ours.shape == expected.shape, seed
            kept += isinstance(ours, SplitTensor) and ours.cuts != UNCUT
    weights = torch.randn(expected.shape, generator=generator, dtype=torch.float64).to(gpu_device())
    found = [
        (result, torch.autograd.grad(result, leaves, weights, retain_graph=True, materialize_grads=True))
        for result in (full_tensor(ours), expected)
    ]
    torch.testing.assert_close(*found, msg=lambda text: f"seed {seed}: {text}")
    return kept


@on_ranks(4)
def test_random_chains_of_operators():
    ranks = MeshGroups(Communicator(None, gpu_device(), 60), Grid(rows=2, columns=2), gpu_device())
    collectives, count = MeshCollectives(ranks), 60
    assert "linear" in RULES and sum(run_chain(seed, collectives) for seed in range(count)) > count
    ranks.close()
