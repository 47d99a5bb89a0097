"""Under a 16-bit precision, float targets keep their values, and what the layers read is cast."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import models
from elixir_planner import Plan, search
from elixir_runtime import ElixirModule, ElixirOptimizer, check, gpu_device, seed_all
from elixir_runtime.verify.check import find_plan
from parity import adamw, thorough, tightest, world
from ranks import on_ranks

LOSSES = {
    "mse": functional.mse_loss,
    "huber": functional.huber_loss,
    "module": nn.SmoothL1Loss(),
    "by hand": lambda prediction, target: (prediction - target).abs().mean(),
    "normalised": lambda prediction, target: functional.binary_cross_entropy(prediction.abs() / 16, target / 4096),
}


class Regression(models.Stack):
    def __init__(self, loss="mse"):
        super().__init__(2)
        self.loss = LOSSES[loss]

    def predict(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)[:, 0]

    def forward(self, x, target, unused=None):
        self.arrived = x.dtype, target.dtype, unused is not None and unused.dtype
        return self.loss(self.predict(x), target.view(-1))


def _years():
    return torch.tensor([1001.0, 2023.0] * 4) + 2 * models.rank()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("precision", ["bf16", thorough("fp16")])
@on_ranks(2)
def test_a_float_target_keeps_its_values(loss, precision):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    seed_all(0)
    inner, x, target = Regression(loss), models.features(), _years() + 0.25
    plan = tightest(inner, (x, target, x[0].clone()), precision=precision)
    model = ElixirModule(inner, plan)
    seed_all(0)
    plain = Regression(loss).to(gpu_device(), dtype)
    expected = plain.loss(plain.predict(x.to(gpu_device(), dtype)).float(), target.to(gpu_device()))
    for found in (model(x, target, x[0]), model(unused=x[0], target=target, x=x)):
        assert inner.arrived == (dtype, torch.float32, dtype)
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)
        found.backward()
    assert all(grad.isfinite().all() and grad.any() for grad in model.gradients().values())
    assert not torch.overrides.has_torch_function((x,))  # No mode is left behind.


class Diffusion(models.Stack):
    """Its time step is embedded in fp32 and then cast. Its targets come in a list with a dict for each sample."""

    def forward(self, batch):
        angles = batch["time"][:, None] * torch.linspace(0, 1, 32, device=batch["time"].device)
        self.arrived = [batch["time"], *(each["noise"] for each in batch["targets"])]
        hidden = self.blocks[0](batch["x"] + angles.sin().to(self.head.weight.dtype))
        return (self.head(hidden) - torch.stack(self.arrived[1:])).square().mean()


def _diffusion_batch(rows):
    targets = [{"noise": torch.full((4,), 1001.0)} for _ in range(rows)]
    return ({"x": models.features(rows=rows), "time": torch.full((rows,), 999.0), "targets": targets},)


def test_time_steps_and_nested_targets_keep_their_values_under_a_saved_plan(tmp_path):
    inner = Diffusion(1)
    search(inner, _diffusion_batch(3), precision="bf16", solver="greedy").save(tmp_path / "plan.json")
    model = ElixirModule(inner, Plan.load(tmp_path / "plan.json"))
    with torch.no_grad():
        model(*_diffusion_batch(5))
    assert [tensor.unique().item() for tensor in inner.arrived] == [999.0] + [1001.0] * 5
    assert json.loads(model.plan.to_json())["uncast_inputs"] == ["batch.targets[].noise", "batch.time"]


class FollowsItsInput(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight.to(x.dtype)).sum()


class Asserts(nn.Linear):
    def forward(self, x):
        assert x.dtype == self.weight.dtype
        return super().forward(x).sum()


@pytest.mark.parametrize("kind", [FollowsItsInput, Asserts])
def test_features_are_cast_however_the_model_treats_them(kind):
    model = ElixirModule(inner := kind(32, 4), search(inner, models.features(), precision="bf16", solver="greedy"))
    assert model(models.features()).dtype == torch.bfloat16


class Pooling(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) * mask


def test_an_input_that_would_widen_a_prediction_is_cast_with_a_note():
    batch = (models.features(), torch.ones(8, 1))
    model = ElixirModule(inner := Pooling(32, 4), plan := search(inner, batch, precision="bf16", solver="greedy"))
    assert model(*batch).dtype == torch.bfloat16
    assert any("input mask is cast to bf16" in note for note in plan.notes)


class Forcing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x, targets, forces=False):
        self.arrived = [target.dtype for target in targets]
        return sum(functional.mse_loss(self.layer(target if forces else x), target) for target in targets)


def test_targets_of_a_longer_list_keep_their_values_and_may_meet_a_layer_on_another_branch():
    x = models.features()
    model = ElixirModule(inner := Forcing(), search(inner, (x, [x + 1, x + 2]), precision="bf16", solver="greedy"))
    model(x, [x + 1, x + 2, x + 3], forces=True).backward()
    assert inner.arrived == [torch.float32] * 3 and model.gradients()["layer.weight"].any()
    assert not model.unwrap().layer._forward_pre_hooks


class Towers(nn.ModuleList):
    def forward(self, target, **features):
        return functional.mse_loss(sum(layer(x) for layer, x in zip(self, features.values(), strict=True)), target)


def test_many_inputs_are_decided_in_one_more_trace(caplog):
    batch = {"target": torch.ones(2, 4), **{f"x{number}": torch.ones(2, 4) for number in range(20)}}
    with caplog.at_level("DEBUG", "elixir_planner"):
        plan = search(Towers(nn.Linear(4, 4) for _ in range(20)), batch, precision="bf16", solver="greedy")
    assert plan.uncast_inputs == ("target",) and caplog.text.count("tracing again") == 1


@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"pipeline": 2, "microbatches": 2}], ids=["tensor", "pipeline"])
@on_ranks(2)
def test_targets_keep_their_values_on_a_mesh_and_in_a_check(mesh):
    build, batch = partial(Regression, "huber"), (torch.ones(8, 32), torch.tensor([1001.0, 2023.0] * 4))
    plan = find_plan(build(), batch, nproc=world(), precision="bf16", solver="greedy", **mesh)
    assert check(build(), batch, plan, steps=1).compared
    model = ElixirModule(build(), plan)
    loss = model.forward_backward(batch)
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(1511.5, abs=2)
    assert plan.uncast_inputs == ("target",)


def test_a_long_accumulation_in_16_bits_is_warned_of_once(recwarn):
    for precision, passes, warned in (("bf16", 63, 0), (None, 70, 0), ("bf16", 70, 1)):
        inner, x = nn.Linear(4, 4), torch.ones(2, 4)
        model = ElixirModule(inner, search(inner, x, precision=precision, solver="greedy"))
        optimizer = ElixirOptimizer(model, adamw(inner.parameters()))
        recwarn.clear()
        for _ in range(2):
            for _ in range(passes):
                model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert sum("summed in 16 bits" in str(warning.message) for warning in recwarn) == warned
