"""A compiled block is priced by the graphs that will run, and custom kernels are traced without running."""

import pytest
import torch
from torch import nn

import models
from elixir_planner import search
from elixir_planner.api import prepare
from elixir_planner.modeling.eager_tail import with_eager_tail
from elixir_planner.tracing.fake_mode import FakeRunner
from elixir_planner.tracing.op_cost import launches_of, seconds_of
from elixir_planner.utils.torch_compat import tensors_of

_ROWS, _WIDTH = 4096, 256
_TENSOR_BYTES = _ROWS * _WIDTH * 4


class _Chain(nn.Module):
    """Uncompiled, it saves five tensors of its input's size. Compiled, three: those that its products read or give."""

    def __init__(self, is_broken=False):
        super().__init__()
        self.up, self.down, self.is_broken = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH), is_broken

    def forward(self, x):
        hidden = self.up(x)
        return x + self.down((_uncompiled if self.is_broken else _curl)(hidden))


def _curl(x):
    return x.sin().cos().sin() * 2 + 1


_uncompiled = torch.compiler.disable(_curl)


def _stack(**options):
    model = models.Stack(0, _WIDTH)
    model.blocks = nn.ModuleList(_Chain(**options) for _ in range(3))
    return model


def _workload(model, **options):
    return prepare(model, torch.ones(_ROWS, _WIDTH), hardware="h100", **options)[0]


def _saved_tensors(workload):
    """Of the input's size, by the second block."""
    run = workload.activations.runs[1]
    return sum(workload.trace.storages[number].size_bytes for number in {s.storage for s in run.saves}) / _TENSOR_BYTES


def _seconds(workload):
    return sum(op_range.seconds for op_range in workload.op_ranges)


def test_fusion_frees_memory_and_time_but_not_across_a_graph_break():
    plain, fused = _workload(_stack()), _workload(_stack(), compile=True)
    assert (_saved_tensors(plain), _saved_tensors(fused)) == (5, 3)
    assert _seconds(fused) < _seconds(plain)
    assert _saved_tensors(_workload(_stack(is_broken=True), compile=True)) == 5


def test_a_fused_dropout_pays_for_its_random_numbers():
    """On an H100, GPT-2's fused dropout and LayerNorm take 5.4 ps for each element beyond their traffic."""
    model = _stack()
    model.blocks[1].up = nn.Sequential(model.blocks[1].up, nn.Dropout(0.1))
    workload = _workload(model, compile=True)
    (draw,) = [op for op in workload.trace.ops if op.name == "rand"]
    hardware = workload.cluster.hardware
    assert seconds_of(draw, hardware) - hardware.kernel_seconds == pytest.approx(5.4e-12 * _ROWS * _WIDTH, rel=0.05)
    assert launches_of(draw) == 0


@pytest.mark.parametrize(("options", "saved"), [({}, 3), ({"backend": "eager"}, 5), ({"mode": "reduce-overhead"}, 5)])
def test_the_users_own_blocks_are_priced_by_their_backend(options, saved):
    model = _stack()
    model.blocks[0] = torch.compile(model.blocks[0], **options)
    for block in model.blocks[1:]:
        block.compile(**options)
    workload = _workload(model)
    assert _saved_tensors(workload) == saved
    assert workload.trace.plain_weight_blocks == ("blocks.0", "blocks.1", "blocks.2")
    assert all(block._compiled_call_impl is not None and "forward" not in vars(block) for block in model.blocks[1:])


def test_the_search_leaves_no_graph_behind():
    _workload(_stack(is_broken=True), compile=True)
    assert torch._dynamo.eval_frame._debug_get_cache_entry_list(_Chain.forward.__code__) == []


def test_the_tail_of_a_graph_runs_uncompiled_and_is_not_recomputed():
    compiled_targets = []

    def backend(module, inputs):
        compiled_targets.extend(node.target for node in module.graph.nodes)
        return module.forward

    block, x = _Chain(), torch.randn(4, _WIDTH)
    torch.testing.assert_close(torch.compile(block, backend=with_eager_tail(backend))(x), block(x))
    assert compiled_targets.count(nn.functional.linear) == 1

    workload = _workload(_stack(), compile=True)
    trace, run = workload.trace, workload.activations.runs[1]
    replayed = trace.ops[trace.calls[run.call].start : max(save.packed for save in run.saves)]
    assert sum(op.flops > 0 for op in replayed) == 1


@torch.library.custom_op("elixir_tests::scale", mutates_args=())
def _scale(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


_scale.register_fake(torch.empty_like)
_scale.register_autograd(lambda ctx, grad: 2 * grad)


def test_a_custom_operator_gets_an_allowance_and_a_note():
    options = {"hardware": "h100", "step_fn": lambda model, x: _scale(model(x)).sum()}
    workload, _ = prepare(nn.Linear(_WIDTH, _WIDTH), torch.ones(_ROWS, _WIDTH), **options)
    assert [op.workspace_bytes for op in workload.trace.ops if op.name == "scale"] == [2 * _TENSOR_BYTES]
    assert any("cannot see what elixir_tests::scale allocates" in note for note in workload.trace.notes)


def test_a_triton_kernel_is_priced_and_its_output_is_unknown():
    triton = pytest.importorskip("triton")

    @triton.autotune([triton.Config({"size": 64}), triton.Config({"size": 128})], key=[])
    @triton.jit
    def pick(weights, choices, size):
        pass

    class Routed(_Chain):
        def forward(self, x):
            choices = torch.full((_ROWS,), 10**9)  # Out of range, unless the kernel's writes are allowed for.
            pick[(1,)](self.up.weight, choices)
            return super().forward(x) * torch.ones(4, 1)[choices]

    model = _stack()
    model.blocks = nn.ModuleList(Routed() for _ in range(3))
    plan = search(model, torch.ones(_ROWS, _WIDTH), hardware="h100", compile=True)
    assert plan.plain_weight_blocks == ("blocks.0", "blocks.1", "blocks.2") and plan.compiled_blocks == ()
    assert any("Each Triton kernel (pick)" in note for note in plan.notes)
    assert any("launches Triton kernels of its own" in note for note in plan.notes)
    assert max(plan.predicted.activation_bytes) > 256 * 2**20  # What autotuning takes.


class _WideHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 16_384)

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.head(self.body(x)), labels)


def test_the_trace_of_a_compiled_loss_makes_no_real_tensor_as_large_as_the_logits(monkeypatch):
    sizes, run_real = [], FakeRunner._run_real

    def measured(*args):
        result = run_real(*args)
        sizes.extend(tensor.numel() for tensor in tensors_of(result))
        return result

    monkeypatch.setattr(FakeRunner, "_run_real", measured)
    sample = {"x": torch.ones(2048, 8), "labels": torch.zeros(2048, dtype=torch.int64)}
    workload, _ = prepare(_WideHead(), sample, hardware="h100", compile=True)
    assert workload.trace.tiled and 0 < max(sizes) < 2048 * 16_384


class _Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 32)

    def forward(self, x):
        heads = nn.functional.dropout(self.project(x), 0.5).view(1, 2, -1, 16)
        return x + nn.functional.scaled_dot_product_attention(heads, heads, heads).reshape_as(x)


def test_the_traces_gpu_kernels_and_compiled_cpu_code_leave_each_other_alone():
    model, x = models.Stack(), models.features()
    model.blocks = nn.ModuleList(_Attending() for _ in range(2))

    def gradients(block):
        torch.manual_seed(0)
        return torch.autograd.grad(block(x).square().sum(), list(block.parameters()))

    for _ in range(2):
        trace = prepare(model, x, 1, hardware="h100", compile=True)[0].trace
        assert trace.compiled_blocks and "_scaled_dot_product_efficient_attention" in {op.name for op in trace.ops}
        torch.compiler.reset()
        compiled = torch.compile(model.blocks[0], backend="aot_eager")
        torch.testing.assert_close(gradients(compiled), gradients(model.blocks[0]))
