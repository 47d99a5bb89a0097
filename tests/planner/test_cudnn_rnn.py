"""Plans for a GPU count what cuDNN's recurrent kernels allocate."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from elixir_planner import search
from elixir_planner.tracing.tracer import trace_step
from elixir_planner.utils.units import MIB
from elixir_runtime import ElixirModule, ElixirOptimizer

_SHAPES = [((32, 256, 512), 1024, 2, False), ((16, 1024, 256), 512, 3, True)]
_CUBLAS_MIB = 66
# `torch.cuda.max_memory_allocated()` in a step, less what was allocated before it: H100, torch 2.11, for each shape.
_MEASURED_MIB = {
    (nn.LSTM, None): (840, 2156),
    (nn.LSTM, "fp16"): (428, 1102),
    (nn.GRU, None): (814, 2159),
    (nn.GRU, "bf16"): (415, 1103),
    (nn.RNN, None): (406, 1109),
    (nn.RNN, "bf16"): (211, 578),
}


def mean_output(model, x):
    return model(x)[0].float().mean()


@pytest.mark.parametrize(("kind", "precision"), _MEASURED_MIB)
def test_the_peaks_that_the_constants_were_fitted_to_are_still_predicted(kind, precision):
    for (shape, hidden, layers, bidirectional), measured in zip(_SHAPES, _MEASURED_MIB[kind, precision], strict=True):
        model = kind(shape[-1], hidden, layers, bidirectional=bidirectional, device="meta")
        x = torch.zeros(shape, dtype=torch.float16 if precision else torch.float32)
        plan = search(model, x, step_fn=mean_output, precision=precision, hardware="h100")
        assert measured <= max(plan.predicted.activation_bytes) / MIB - _CUBLAS_MIB <= 1.1 * measured


@pytest.mark.parametrize(("kind", "measured_mib"), [(nn.LSTM, 825), (nn.GRU, 838), (nn.RNN, 714)])
def test_the_workspace_for_an_input_that_is_wider_than_the_hidden_state_is_counted(kind, measured_mib):
    model = kind(2048, 256, 2, bidirectional=True, device="meta")
    plan = search(model, torch.zeros(512, 16, 2048), step_fn=mean_output, hardware="h100")
    assert measured_mib <= max(plan.predicted.activation_bytes) / MIB - _CUBLAS_MIB


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "case", [((64, 192, 1536), 640, 1, True), ((160, 40, 320), 896, 3, False), ((256, 32, 700), 384, 2, True)]
)
def test_the_predicted_peak_covers_the_measured_one_for_shapes_that_were_not_fitted(kind, case):
    shape, hidden, layers, bidirectional = case
    gc.collect()  # What earlier tests left would be taken off the peak.
    plain, x = kind(shape[-1], hidden, layers, bidirectional=bidirectional), torch.zeros(shape)
    model = ElixirModule(plain, plan := search(plain, x, step_fn=mean_output))
    optimizer = ElixirOptimizer(model, torch.optim.AdamW(model.parameters()))
    torch.cuda.reset_peak_memory_stats()
    mean_output(model, x).backward()
    optimizer.step()
    measured = model.memory_stats()["device_bytes"]
    model.close()
    assert 0.8 * plan.predicted.device_bytes <= measured <= plan.predicted.device_bytes + plan.predicted.reserve_bytes


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("options", [{"batch_first": True, "bias": False}, {"proj_size": 3, "bidirectional": True}])
def test_shapes_and_gradients_are_the_real_layers(options, packed):
    shapes = []

    def step(model, x):
        output, (hidden, cell) = model(pack_padded_sequence(x, [5, 4, 2, 2, 1]) if packed else x[:4])
        shapes.append([(output.data if packed else output).shape, hidden.shape, cell.shape])
        return hidden.sum()

    model, x = nn.LSTM(4, 6, 2, dropout=0.1, **options), torch.zeros(5, 5, 4)
    step(model, x)
    trace = trace_step(model, x, step, None, gpu=True)
    assert shapes[-1] == shapes[0]
    everything = set(range(len(trace.weights)))
    assert {index for op in trace.ops for index in op.uses} == everything
    assert {index for op in trace.ops for index in op.grads} == everything
