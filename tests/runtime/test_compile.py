"""Compiled blocks are one graph under every placement, give DDP's gradients, and are compiled once."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import models
from elixir_planner import ElixirError, search
from elixir_planner.modeling import compilation
from elixir_runtime import gpu_device
from parity import OFFLOADED, ROUTES, Averaged, by_turns, compare, placed, plain_loop, sgd, thorough, tightest, wrap
from ranks import on_ranks


class Counting:
    """A backend that counts the graphs that `backend` compiles, and their runs."""

    def __init__(self, backend="aot_eager"):
        self._compile, self.graphs, self.runs = torch._dynamo.lookup_backend(backend), 0, 0

    def __call__(self, graph, inputs):
        compiled = self._compile(graph, inputs)
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def _compiled_stack(in_place, depth=4):
    def build():
        torch.compiler.reset()
        model = models.Stack(depth)
        model.backend = Counting()
        for index, block in enumerate(model.blocks):
            if in_place:
                block.compile(backend=model.backend, fullgraph=True)
            else:
                model.blocks[index] = torch.compile(block, backend=model.backend, fullgraph=True)
        return model

    return build


def _wide(step=0):
    return models.features(step, rows=64)


_BY_TURNS = by_turns(*ROUTES.values())


@on_ranks(2)
def test_a_block_is_one_graph_under_every_placement():
    plans = [placed(route) for route in ROUTES.values()]
    for model in compare(_compiled_stack(in_place=False), plain_loop(steps=2), plans=plans):
        assert (model.backend.graphs, model.backend.runs) == (2, 2 * 4)  # The first block's input needs no gradient.
        assert model.memory_stats()["misses"] == 0


@pytest.mark.parametrize("in_place", [True, thorough(False)])
@on_ranks(2)
def test_a_block_is_one_graph_in_every_mode(in_place):
    modes = ["offload", "recompute", "recompute+offload"]
    plans = [placed(_BY_TURNS, mode) for mode in modes]
    for mode, model in zip(modes, compare(_compiled_stack(in_place), plain_loop(_wide), _wide(), plans), strict=True):
        again = sum("recompute" in block.mode for block in model.plan.blocks if block.name.startswith("blocks"))
        assert (model.backend.graphs, model.backend.runs) == (2, 3 * (4 + again))
        assert (model.memory_stats()["offloaded_activation_bytes"] > 0) == ("offload" in mode)
        assert (again > 0) == ("recompute" in mode)


@on_ranks(2)
def test_ranks_that_branch_differently():
    def build():
        torch.compiler.reset()
        model = models.Routed(4)
        model.backend = Counting()
        for block in model.blocks:
            block.compile(backend=model.backend, fullgraph=True)
        return model

    def loop(run):
        for step, paths in enumerate([([0, 1], [3, 2, 3]), ([0, 1, 2, 3], [2])]):
            run(models.features(step), path=paths[models.rank()]).backward()
            run.step()

    for model in compare(build, loop, plans=[placed(depth=0), placed(mode="recompute")]):
        assert model.backend.graphs == 2 and (model.memory_stats()["misses"] > 0 or models.rank() == 0)


@on_ranks(1)
def test_a_block_compiles_again_while_its_weights_have_gradients():
    def loop(run):
        for step, rows in enumerate((8, 7)):
            run(models.features(step, rows=rows)).backward()
        run.step()

    plans = [placed(ROUTES["resident"]), placed(_BY_TURNS)]
    for model in compare(_compiled_stack(in_place=True), loop, plans=plans, reference=Averaged):
        assert model.backend.graphs == 4


class _SquareMlp(nn.Module):
    """Its tensors have one shape, so that torch's checkpoint cannot tell when it is given the wrong ones."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.down(torch.tanh(self.up(x)))


class _Checkpointing(nn.Module):
    def __init__(self, backend, in_place):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(32), _SquareMlp()
        if in_place:
            self.mlp.compile(backend=backend, fullgraph=True)
        else:
            self.mlp = torch.compile(self.mlp, backend=backend, fullgraph=True)

    def forward(self, x):
        return x + checkpoint(self.mlp, self.norm(x), use_reentrant=False)


@pytest.mark.parametrize("in_place", [True, False])
@on_ranks(2)
def test_a_compiled_part_under_the_blocks_own_checkpoint(in_place):
    def build():
        torch.compiler.reset()
        model = models.Stack()
        model.backend = Counting()
        model.blocks = nn.ModuleList(_Checkpointing(model.backend, in_place) for _ in range(4))
        return model

    def square(step=0):
        return models.features(step, rows=32)

    for model in compare(build, plain_loop(square, steps=2), square(), [placed(), placed(_BY_TURNS)]):
        assert (model.backend.graphs, model.backend.runs) == (1, 2 * 2 * 4)


class _Viewing(models.Residual):
    def __init__(self):
        super().__init__()
        nn.init.normal_(self.norm.bias)

    def forward(self, x):
        weight = self.norm.bias
        views = weight.view(4, 8).diagonal(), weight.unfold(0, 8, 4)[5], weight[7:23], weight.as_strided((16,), (2,))
        return super().forward(torch.tanh(sum(x * view.repeat(32 // len(view)) for view in views)))


@pytest.mark.thorough
@on_ranks(1, timeout=280)
def test_blocks_share_a_graph_of_views_of_weights_at_different_offsets():
    def build():
        torch.compiler.reset()
        model = models.Stack()
        model.blocks = nn.ModuleList(_Viewing() for _ in range(4))
        return model

    def placement(chunk):
        return OFFLOADED if any(member.name.startswith("blocks.1.") for member in chunk.members) else ROUTES["resident"]

    (model,) = compare(build, plain_loop(steps=2), plans=[placed(placement)], optimizer=sgd, compile=True)
    assert model.plan.compiled_blocks and any(block.norm.bias.storage_offset() for block in model.blocks)


@on_ranks(1)
def test_evaluation_and_unwrapping_keep_the_users_compilation():
    model, _ = wrap(_compiled_stack(in_place=True, depth=2), placed())
    x = models.features().to(gpu_device())
    with torch.inference_mode():
        before = model(x).item()
    backend, plain = model.backend, model.unwrap()
    assert backend.runs == 2
    assert plain(x.cpu()).item() == pytest.approx(before) and backend.runs == 4


def _graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks(1, timeout=280)
def test_the_plan_compiles_identical_blocks_once_and_any_length_twice(backend):
    def loop(run):
        counts = []
        for step, length in enumerate([24, 24, 20, 17, 23]):
            before = _graphs()
            run(models.tokens(step, length=length)).backward()
            run.step()
            counts.append(_graphs() - before)
        assert not run.is_elixir or [bool(count) for count in counts] == [True, False, True, False, False]
        assert not run.is_elixir or max(counts) == 3  # A layer, the last norm and the loss.

    def build():
        return models.llama(use_cache=False)

    plans = [placed(_BY_TURNS, "recompute")]
    chosen = torch._dynamo.lookup_backend(backend)
    with mock.patch("torch._dynamo.lookup_backend", lambda _: chosen):  # Inductor takes a minute on a CPU.
        (model,) = compare(build, loop, models.tokens(length=24), plans, compile=True)
    assert set(model.plan.compiled_blocks) >= {f"model.layers.{index}" for index in range(4)}
    assert [each.name for each in model.plan.tiled] == ["lm_head"]


def test_a_block_that_the_user_compiled_is_not_cut_into_tiles():
    model = models.llama(use_cache=False, num_hidden_layers=2)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    tiled = [each.name for each in search(model, models.tokens(), tile=True, solver="greedy").tiled]
    assert "model.layers.1.mlp" in tiled and not any(name.startswith("model.layers.0") for name in tiled)


def test_a_graph_for_changing_lengths_prefers_flash_attention():
    first_choices = []

    def inductor(module, inputs):
        first_choices.append(torch._C._get_sdp_priority_order()[0])
        return module.forward

    others = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    with mock.patch.object(compilation, "inductor", inductor), sdpa_kernel(others, set_priority=True):
        compilation.compile_blocks([block := models.Residual()])
        for rows in (4, 5, 6):
            block(models.features(rows=rows))
        first_choices.append(torch._C._get_sdp_priority_order()[0])
    assert first_choices == [int(others[0]), int(others[1]), int(others[0])]


@on_ranks(1, timeout=280)
def test_inductors_kernels_read_offloaded_weights():
    def build():
        model = models.Stack(3)
        model.blocks.insert(0, nn.Linear(32, 32))  # So that every block's input needs a gradient.
        return model

    before = _graphs()
    (model,) = compare(build, plans=[placed(mode="recompute")], compile=True)
    assert model.plan.compiled_blocks == ("blocks.1", "blocks.2", "blocks.3")
    assert _graphs() - before == 2 and model.memory_stats()["loans"] > 0  # One for the search, and one to train.


@pytest.mark.thorough
@on_ranks(2, timeout=280)
def test_the_tightest_compiled_plan_on_two_ranks():
    (model,) = compare(models.llama, plain_loop(models.tokens), models.tokens(), [tightest], compile=True)
    assert any("use_cache=False" in note for note in model.plan.notes)


@on_ranks(1)
def test_compiling_the_wrapper_around_compiled_blocks():
    def loop(run):
        compiled = torch.compile(run.model, backend="eager") if run.is_elixir else run.model
        for step in range(2):
            compiled(models.features(step).to(gpu_device())).backward()
            run.step()

    (model,) = compare(_compiled_stack(in_place=False), loop, plans=[placed(OFFLOADED)], reference=Averaged)
    assert model.backend.runs == 2 * 4


def test_bad_options_are_refused():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(4, 4)
    with pytest.raises(ElixirError, match="compile must be True or False, not 'yes'"):
        search(model, x, compile="yes")
    with pytest.raises(ElixirError, match="does not work with tensor"):
        search(model, x, 2, tensor=2, compile=True)
