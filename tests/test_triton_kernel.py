"""The GPU's Adam kernel, compiled for a GPU that need not be there, and compared with torch where one is."""

import pytest
import torch

from elixir_planner.placement import master_dtype
from elixir_runtime.core import masters
from elixir_runtime.update import adam
from elixir_runtime.update.operands import Operands

triton = pytest.importorskip("triton")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.mark.parametrize(("weights", "extra"), [("fp32", "fp32"), ("bf16", "i16"), ("fp16", "fp32")])
def test_it_compiles_for_hopper(weights, extra):
    from triton.backends.compiler import GPUTarget

    from elixir_runtime.update.adam_triton import _adam

    types = [f"*{name}" for name in (weights, extra, weights, "fp32", "fp32", "fp64")] + ["i32"]
    types += ["fp32"] * len(adam.Hyper._fields) + ["constexpr"] * 3
    constants = {"IS_BF16": weights == "bf16", "IS_FP16": weights == "fp16", "BLOCK": 2048}
    source = triton.compiler.ASTSource(_adam, dict(zip(_adam.arg_names, types, strict=True)), constants)
    assert "sqrt.rn" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES.values())
def test_it_follows_torch(dtype):
    torch.manual_seed(0)
    reference = torch.randn(5056, device="cuda").to(dtype).float()
    optimizer = torch.optim.AdamW([reference], lr=1e-2)
    extra = master_dtype(dtype) and torch.zeros_like(reference, dtype=master_dtype(dtype))
    weights, state = reference.to(dtype, copy=True), (torch.zeros_like(reference), torch.zeros_like(reference))
    kernel, factor = adam.find_kernel(reference.device, dtype), reference.new_tensor(0.25, dtype=torch.float64)
    for step in range(1, 6):
        grad = torch.randn_like(weights)
        reference.grad = grad.float() * 0.25
        optimizer.step()
        hyper = adam.hyperparameters(torch.optim.AdamW, optimizer.defaults, step)
        kernel(Operands(weights, extra, grad, state), hyper, factor, 1)
    torch.testing.assert_close(masters.join(weights, extra), reference)
