"""The trace has the attention kernel that the plan's card will run.

Nothing is mocked but torch's version. The expected kernels are from `sdp_utils.cpp`, and on a GPU from torch itself.
"""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.torch_version import TorchVersion

from elixir_planner import search
from elixir_planner.tracing import attention
from elixir_planner.tracing.tracer import trace_step

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Attention(nn.Module):
    def __init__(self, dtype=BF16, groups=4, width=64, masked=False, dropout=0.0):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width, dtype=dtype))
        self.groups, self.masked, self.dropout = groups, masked, dropout

    def arguments(self, x):
        query, length = x * self.gain, x.shape[2]
        mask = torch.ones(length, length, dtype=torch.bool, device=x.device).tril() if self.masked else None
        return query, query[:, : self.groups], query[:, : self.groups], mask, self.dropout, not self.masked

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*self.arguments(x), enable_gqa=self.groups < 4).sum()

    def sample(self, length=256):
        return torch.zeros(1, 4, length, len(self.gain), dtype=self.gain.dtype)


def traced_kernel(model, capability):
    names = [op.name for op in trace_step(model, model.sample(), None, None, capability).ops]
    fused = [name.split("_")[4] for name in names if "scaled_dot_product" in name]
    assert fused in ([], fused[:1] * 2), "forward and backward use one kernel"
    return fused[0] if fused else "math"


@pytest.mark.parametrize(
    ("capability", "options", "kernel"),
    [
        (75, {}, "math"),
        (75, {"dtype": FP16}, "efficient"),
        (80, {}, "flash"),
        (80, {"masked": True}, "efficient"),
        (80, {"dtype": FP32}, "efficient"),
        (80, {"width": 224}, "flash"),
        (86, {"width": 224}, "efficient"),
        (86, {"width": 256}, "flash"),
        (120, {"width": 256, "dropout": 0.1}, "efficient"),
        (90, {}, "cudnn"),
        (100, {"masked": True, "groups": 2}, "cudnn"),
        (90, {"width": 256}, "flash"),
        (90, {"dtype": FP32}, "efficient"),
    ],
)
def test_the_kernel_depends_on_the_card(capability, options, kernel, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert traced_kernel(Attention(**options), capability) == kernel


@pytest.mark.parametrize(("release", "kernel"), [("2.11.0", "math"), ("2.14.1+cu130", "efficient")])
def test_grouped_queries_with_a_mask_depend_on_the_release(release, kernel, monkeypatch):
    model = Attention(groups=2, masked=True)
    monkeypatch.setattr(torch, "__version__", TorchVersion(release))
    assert attention.choose_kernel(attention.Call(*model.arguments(model.sample())), 89) == kernel


@pytest.mark.parametrize(
    ("release", "dropout", "kernel"), [("2.11.0", 0.1, "cudnn"), ("2.14.1", 0.1, "flash"), ("2.14.1", 0.125, "cudnn")]
)
def test_dropout_on_a_hopper_card_depends_on_the_release(release, dropout, kernel, monkeypatch):
    model = Attention(dropout=dropout)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "__version__", TorchVersion(release))
    assert attention.choose_kernel(attention.Call(*model.arguments(model.sample())), 90) == kernel


def test_the_users_choice_of_kernels_counts():
    with sdpa_kernel(SDPBackend.MATH):
        assert traced_kernel(Attention(), 90) == "math"


def test_a_plan_for_a_card_without_bf16_has_room_for_the_scores():
    model, length = Attention(), 4096
    old, new = (search(model, model.sample(length), hardware=card, solver="greedy") for card in ("t4", "a100"))
    assert old.predicted.device_bytes > new.predicted.device_bytes + 4 * length**2 * FP32.itemsize


@pytest.mark.gpu
def test_torch_picks_the_same_kernels_on_this_card():
    major, minor = torch.cuda.get_device_capability()
    names = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION", "efficient": "EFFICIENT_ATTENTION", "math": "MATH"}
    for options in itertools.product((BF16, FP32), (2, 4), (64, 128), (False, True), (0.0, 0.1)):
        model = Attention(*options).cuda()
        arguments = model.arguments(model.sample().cuda())
        real = SDPBackend(torch._fused_sdp_choice(*arguments, enable_gqa=model.groups < 4))
        ours = attention.choose_kernel(attention.Call(*arguments), 10 * major + minor)
        assert names[ours] == real.name, options
