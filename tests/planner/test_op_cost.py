"""The arithmetic that the cost model counts for an operator."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from elixir_planner.solver.budget import resolve_hardware
from elixir_planner.tracing.op_cost import seconds_of
from elixir_planner.tracing.tracer import trace_step


def priced(model, x, part, gpu=True):
    return [op for op in trace_step(model, x, None, "bf16", gpu).ops if part in op.name]


def flops(model, x, part, gpu=True):
    return [op.flops for op in priced(model, x, part, gpu)]


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 4, 8])
def test_each_gradient_of_a_convolution_costs_what_forward_does(kind, groups):
    model, x = nn.Sequential(nn.PReLU(), kind(8, 16, 3, stride=2, groups=groups)), torch.randn(2, 8, 9, 9)
    with FlopCounterMode(display=False) as counter:
        model(x)
    forward = counter.get_total_flops()
    assert flops(model, x, "convolution") == [forward, 2 * forward]
    assert flops(model[1], x, "convolution") == [forward, forward]  # The input needs no gradient.


class Exported(nn.Conv2d):
    def forward(self, x):
        """The operator that `torch.jit.trace` records."""
        return torch._convolution(x, self.weight, self.bias, (1, 1), (0, 0), (1, 1), False, (0, 0), 1, *[False] * 4)


def test_a_convolution_has_its_workspace_under_either_name():
    traces = [trace_step(kind(8, 16, 3), torch.randn(2, 8, 9, 9), None, None, True) for kind in (nn.Conv2d, Exported)]
    usual, other = ([(op.flops, op.workspace_bytes) for op in each.ops if op.kind == "convolution"] for each in traces)
    assert usual == other and len(usual) == 2 and all(workspace for _, workspace in usual)


class Attention(nn.PReLU):
    def forward(self, x):
        x = super().forward(x)
        return nn.functional.scaled_dot_product_attention(x, x, x)


def test_attention_on_a_gpu_pays_for_whole_tiles():
    x = torch.randn(2, 3, 257, 80)
    assert flops(Attention(), x, "attention") == flops(Attention(), torch.randn(2, 3, 384, 128), "attention")
    assert flops(Attention(), x, "attention", gpu=False)[0] == 4 * 2 * 3 * 257 * 257 * 80


class Causal(nn.PReLU):
    def forward(self, x):
        x = super().forward(x)
        return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.parametrize(
    ("length", "width", "teraflops"),
    [(512, 128, 177), (1024, 128, 295), (8192, 128, 529), (32_768, 128, 571), (131_072, 128, 542), (32_768, 64, 439)],
)
def test_attention_is_faster_on_longer_and_wider_heads(length, width, teraflops):
    """The rates are an H100's, for forward and backward together. The model's two constants were fitted to them."""
    calibrated = 379.7e12  # The `attention_flops` of the profile that they were fitted with.
    priced = sum(flops(Causal(), torch.empty(1, 1, length, width, device="meta"), "attention"))
    rate = calibrated * (3.5 * 2 * length**2 * width) / priced
    assert rate == pytest.approx(teraflops * 1e12, rel=0.08)


@pytest.mark.parametrize(("vocabulary", "teraflops"), [(50_265, 120), (30_522, 245), (32_000, 714)])
def test_a_product_with_unaligned_rows_is_slow(vocabulary, teraflops):
    """The rates are an H100's, for the three products of an output head."""
    with torch.device("meta"):
        model, x = nn.Sequential(nn.PReLU(), nn.Linear(1024, vocabulary, bias=False)), torch.empty(2048, 1024)
    products, h100 = priced(model, x, "mm"), resolve_hardware("h100")
    assert [op.flops / seconds_of(op, h100) for op in products] == pytest.approx([teraflops * 1e12] * 3, rel=0.03)
    assert not any(op.float_flops for op in priced(model, x, "mm", gpu=False))


def test_only_a_depthwise_convolution_goes_without_tensor_cores():
    x = torch.randn(2, 8, 9, 9)
    for groups in (1, 4, 8):
        ops = priced(nn.Conv2d(8, 8, 7, groups=groups), x, "convolution")
        assert [op.float_flops > op.flops for op in ops] == [groups == 8] * 2


class Reduce(nn.PReLU):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return super().forward(x).mean(self.dim)


REDUCTIONS = [((32_768, 1024), 0), ((4096, 4096), 0), ((1000, 4096), 0), ((32_768, 1024), -1), ((8, 4096, 512), 1)]


def workspace_bytes(shape, dim):
    return priced(Reduce(dim), torch.empty(shape, device="meta"), "mean")[0].workspace_bytes


def test_a_sum_over_many_rows_has_a_workspace():
    assert [workspace_bytes(*case) / 2**20 for case in REDUCTIONS] == [148, 128, 0, 0, 128]


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dim"), [*REDUCTIONS, ((400_000, 192), 0), ((2048, 30_522), 0), ((65_536, 16), 0)])
def test_that_workspace_covers_the_real_one(shape, dim):
    x = torch.ones(shape, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    _result = x.mean(dim)
    used_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert used_bytes <= workspace_bytes(shape, dim) + 2**21  # The allocator rounds up.


@torch.library.custom_op("test_op_cost::mean", mutates_args=())
def own_mean(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.mean(dim)


own_mean.register_fake(lambda x, dim: x.mean(dim))


class Unusual(nn.PReLU):
    def forward(self, x):
        product = torch.mm(x, x.t(), out_dtype=torch.float32)
        return super().forward(x).sum() + product.sum() + own_mean(x, 0).sum()


def test_other_overloads_and_namesakes_of_those_operators_are_traced():
    x = torch.empty(2048, 1023, dtype=torch.bfloat16, device="meta")
    (product,), (mean,) = (priced(Unusual(), x, name) for name in ("mm", "mean"))
    assert product.float_flops > 0 and mean.workspace_bytes < 2 * x.nbytes
