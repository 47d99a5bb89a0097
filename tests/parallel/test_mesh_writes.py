"""Every way of writing to a weight or a gradient arrives, or raises."""

import copy
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import mesh_models
from elixir_planner import ElixirError
from elixir_runtime import gpu_device
from mesh_parity import OneProcess, Task, assert_close, wrap
from parity import thorough
from ranks import on_ranks


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 128), nn.Linear(128, 16)

    def forward(self, x):
        return self.down(self.up(x).tanh()).square().mean()


MLP = Task(Mlp, mesh_models.features)


def _ramp(tensor):
    return torch.linspace(-0.2, 0.3, tensor.numel(), device=gpu_device()).view(tensor.shape)


def _assign_scaled(tensor):
    tensor.data = tensor.data * 0.5


def _assign_plain(tensor):
    tensor.data = _ramp(tensor)


def _swap_and_restore(tensor):
    backup = tensor.data
    tensor.data = _ramp(tensor)
    tensor.data = backup * 2


def _unscale(tensor):
    found, inverse = torch.zeros((), device=gpu_device()), torch.full((), 0.25, device=gpu_device())
    torch._amp_foreach_non_finite_check_and_unscale_([tensor.data], found, inverse)


def _fused_sgd(tensor):
    options = {"weight_decay": 0.1, "momentum": 0.0, "lr": 0.5, "dampening": 0.0}
    torch._fused_sgd_([tensor.data], [_ramp(tensor)], [], nesterov=False, maximize=False, is_first_step=True, **options)


def _collective(tensor):
    dist.all_reduce(tensor.data, async_op=True).wait()


def _as_running_statistics(tensor):
    flat = tensor.data.view(-1)
    batch = torch.stack([_ramp(flat), -2 * _ramp(flat)])
    functional.batch_norm(batch, flat, torch.ones(flat.shape, device=gpu_device()), training=True)


def _inside_an_overridable_function(tensor):
    if torch.overrides.has_torch_function((tensor,)):
        return torch.overrides.handle_torch_function(_inside_an_overridable_function, (tensor,), tensor)
    return tensor.data.mul_(3)


def _below_torch_function(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        tensor.mul_(0.5)


def _assign_items(tensor):
    tensor.data[..., 3] = 0.25


ARRIVING = [
    _assign_scaled,
    _assign_plain,
    _swap_and_restore,
    _unscale,
    _fused_sgd,
    _collective,
    _as_running_statistics,
    _inside_an_overridable_function,
    _below_torch_function,
    _assign_items,
    lambda tensor: torch.mul(tensor, 0.5, out=tensor),
    lambda tensor: torch._foreach_mul_([tensor], 1.5),
    lambda tensor: torch.ops.aten.add_.Tensor(tensor, _ramp(tensor)),
    lambda tensor: nn.init.constant_(tensor, 0.1),
    lambda tensor: tensor.data.view(-1).add_(_ramp(tensor).view(-1)),
    lambda tensor: tensor.detach().masked_scatter_(_ramp(tensor) > 0, _ramp(tensor)),
]


@cache
def _plan(mesh):
    split = {"tensor": 2, "splits": ("up.weight=column", "down.weight=row")}
    options = {
        "split": split,
        "tightest split": {**split, "device_memory": "least"},
        "tightest": {"device_memory": "least"},
    }
    plan = MLP.plan(**options[mesh])
    assert "split" not in mesh or {"up.weight", "down.weight"} <= {split.name for split in plan.mesh.splits}
    assert "tightest" not in mesh or any(chunk.placement.offloads for chunk in plan.rank_plans[0].chunks)
    return plan


def _after_a_backward_pass(mesh):
    model, optimizer = wrap(MLP, _plan(mesh))
    reference = OneProcess(MLP, model.data_world_size)
    model.forward_backward(*MLP.arguments(0, model.data_rank))
    reference.forward_backward(0)
    return model, optimizer, reference


@pytest.mark.parametrize("mesh", ["split", "tightest split", thorough("tightest")])
@pytest.mark.parametrize("part", ["weight", "gradient"])
@on_ranks(2)
def test_writes_arrive(mesh, part):
    for write in ARRIVING:
        model, optimizer, reference = _after_a_backward_pass(mesh)
        with torch.no_grad():
            for parameter in (*model.parameters(), *reference.model.parameters()):
                write(parameter if part == "weight" else parameter.grad)
        where = f"write {ARRIVING.index(write)}, {write.__name__}"
        assert_close(model.gradients(), reference.gradients(), msg=lambda text, where=where: f"{where}: {text}")
        optimizer.step()
        reference.step()
        assert_close(model.state_dict(), reference.weights(), msg=lambda text, where=where: f"{where}: {text}")
        model.close()


@pytest.mark.parametrize("mesh", ["split", "tightest split"])
@on_ranks(2)
def test_a_grad_scaler_unscales_split_gradients(mesh):
    model, optimizer = wrap(MLP, _plan(mesh))
    reference, scaler = OneProcess(MLP), torch.amp.GradScaler(gpu_device().type)
    scaler.scale(model(MLP.draw(0))).backward()
    scaler.unscale_(optimizer)
    reference.forward_backward(0)
    assert_close(model.gradients(), reference.gradients())
    scaler.step(optimizer)
    reference.step()
    assert_close(model.state_dict(), reference.weights())


@on_ranks(2)
def test_writes_that_cannot_arrive_raise_and_change_nothing():
    model, _, reference = _after_a_backward_pass("tightest split")
    weight = model.down.weight.data
    refused = {
        "through a view": [
            lambda: weight[:, 5].detach().zero_(),
            lambda: weight[:, 5].data.zero_(),
            lambda: weight.diagonal().view(torch.int32).zero_(),
            lambda: torch.atleast_2d(weight).zero_(),
            lambda: _unscale(weight[:, 5]),
        ],
        "changes the shape": [lambda: weight.unsqueeze_(0)],
        "hand out the memory": [weight.data_ptr, lambda: torch.from_dlpack(weight).zero_()],
    }
    for message, writes in refused.items():
        for write in writes:
            with pytest.raises(ElixirError, match=message):
                write()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy(force=True)[0] = 0
    assert_close(model.state_dict(), reference.weights())
    assert type(plain := copy.deepcopy(weight)) is torch.Tensor and plain.data_ptr()


@pytest.mark.parametrize("mesh", ["split", "tightest"])
@on_ranks(2)
def test_swapping_a_parameter_for_another_tensor_raises(mesh):
    model, _, reference = _after_a_backward_pass(mesh)
    with pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(model.up.weight, nn.Parameter(_ramp(model.up.weight)))
    assert_close(model.state_dict(), reference.weights())
