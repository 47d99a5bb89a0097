"""Plans for `train_step`: the group's size and memory, and the early updates."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import models
from elixir_planner import ElixirError, InfeasibleError, Plan, search
from elixir_planner.api import read_config
from elixir_planner.plan.placement import Placement
from elixir_planner.plan.schema import Action
from elixir_planner.report.explain import explain
from elixir_planner.report.timing import timing_of
from elixir_planner.solver.driver import fixed_placement, layouts
from elixir_planner.solver.grouping import group_sizes
from elixir_planner.solver.space import Assignment, SearchSpace
from elixir_planner.solver.tiling import TilingSearch
from elixir_runtime import ElixirModule, ElixirOptimizer
from elixir_runtime.activations import fingerprints
from parity import least_bytes, thorough, traced_once
from peak_memory import cpu_peak


def _measured_and_predicted(model, batch, mode, size, **options):
    """The most that the CPU's allocator holds in a step beside the chunks, and the plan's figure for that."""
    config = read_config(model, batch(0), hardware="cpu", accumulation=size, optimizer="sgd", **options)
    tiling = TilingSearch(config)
    trace = tiling.workload(1).trace
    workload = config.workload(1, tiling._for_groups(trace)[0] if config.tile else trace, size)
    space = SearchSpace(workload, list(layouts(workload))[-1], 1, fixed_placement(Placement(3, "host", "host", "host")))
    modes = {block: mode if mode in offered else "keep" for block, offered in space.modes.items()}
    plan = space.plan(Assignment((0,) * len(space.chunks), modes), config.budget)
    wrapped = ElixirModule(model, plan, prefetch=False)
    optimizer = ElixirOptimizer(wrapped, torch.optim.SGD(model.parameters(), 0.0), max_norm=1.0)
    optimizer.step = lambda: None
    for _ in range(2):
        wrapped.train_step([batch(number) for number in range(size)], optimizer)
    groups = wrapped.memory_stats()["groups"]
    peak = cpu_peak(lambda: wrapped.train_step([batch(number) for number in range(size)], optimizer))
    assert wrapped.memory_stats()["groups"] == groups + 1 and not wrapped.memory_stats()["misses"]
    wrapped.close()
    return peak, max(plan.predicted.activation_bytes)


def _llama(**options):
    return models.llama(
        **{"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 256, "use_cache": False, **options}
    )


class _Head(nn.Module):
    """`matrix` makes the linear layer's weight of the parameter."""

    def __init__(self, shape, matrix):
        super().__init__()
        self.weight, self.matrix = nn.Parameter(0.05 * torch.randn(shape)), matrix

    def forward(self, x):
        return functional.linear(x, self.matrix(self.weight))


def _with_head(shape, matrix=lambda weight: weight):
    model = _llama(vocab_size=max(shape), intermediate_size=64)
    model.model.embed_tokens, model.lm_head = nn.Embedding(96, 64), _Head(shape, matrix)
    return model


_ROWS, _TOKENS = partial(models.features, rows=2048), partial(models.tokens, rows=1, length=256)
_FEW_TOKENS = partial(models.tokens, rows=1, length=32)
_FP32_SUMS = {"precision": "bf16", "gradient_dtype": "fp32"}


@pytest.mark.parametrize(
    ("build", "batch", "mode", "options", "slack"),
    [
        (partial(models.Stack, 8), _ROWS, "keep", {}, 0.01),
        (partial(models.Stack, 8), _ROWS, "recompute", {}, 0.05),
        (_llama, _TOKENS, "recompute", {}, 0.2),
        thorough(partial(_llama, tie_word_embeddings=True), _FEW_TOKENS, "recompute", {"tile": True}, 0.45),
        (partial(_llama, tie_word_embeddings=True, vocab_size=2049), _FEW_TOKENS, "recompute", {"tile": True}, 0.45),
        thorough(partial(models.Stack, 8), _ROWS, "offload", {}, 1.2),
        thorough(partial(models.Stack, 8), _ROWS, "recompute+offload", {}, 0.25),
        thorough(partial(_llama, use_cache=True), _TOKENS, "keep", {}, 0.1),
        thorough(partial(_llama, use_cache=True), _TOKENS, "recompute", {}, 0.2),
        thorough(partial(_llama, tie_word_embeddings=True), _FEW_TOKENS, "keep", {}, 0.1),
        thorough(partial(_llama, tie_word_embeddings=True), _FEW_TOKENS, "recompute", _FP32_SUMS, 0.1),
    ],
)
def test_the_predicted_peak_covers_that_of_a_real_group(build, batch, mode, options, slack, on_the_cpu, monkeypatch):
    # A spot check of recomputation holds 512 bytes for each saved tensor, which a plan leaves to its reserve.
    monkeypatch.setattr(fingerprints.Schedule, "is_due", lambda *_: False)
    measured, predicted = _measured_and_predicted(build(), batch, mode, 4, **options)
    assert measured <= predicted <= (1 + slack) * measured


@pytest.mark.parametrize(
    ("build", "tile", "length", "slack"),
    [
        (partial(_with_head, (8192, 64)), False, 2, 0.05),
        (partial(_with_head, (8193, 64)), True, 8, 0.05),
        (partial(_with_head, (8193, 64)), True, 512, 0.05),
        (partial(_with_head, (64, 8192), torch.t), True, 8, 0.05),
        (partial(_with_head, (8193, 64), functional.normalize), True, 8, 0.3),
        (partial(_llama, vocab_size=8192), True, 8, 0.05),
        (partial(_llama, hidden_size=512, intermediate_size=4096, num_hidden_layers=2, vocab_size=96), False, 2, 0.05),
    ],
    ids=["plain head", "padded head", "padded tiles", "transposed head", "computed head", "embedding", "blocks"],
)
def test_it_does_where_one_weight_or_tile_makes_the_peak(build, tile, length, slack, on_the_cpu):
    batch = partial(models.tokens, rows=1, length=length)
    measured, predicted = _measured_and_predicted(build(), batch, "keep", 4, tile=tile)
    assert measured <= predicted <= (1 + slack) * measured


def test_group_sizes_leave_no_group_needlessly_large():
    assert [group_sizes(count) for count in (2, 5, 8, 100)] == [[2], [2, 3, 5], [2, 4, 8], [2, 4, 8, 15]]


def _job(depth=6, width=4096, rows=256):
    """Wide enough that moving the weights, and not launching operators, limits the step."""
    with torch.device("meta"):
        return models.Stack(depth, width), torch.empty(rows, width)


_OPTIONS = {"hardware": "rtx4090", "precision": "bf16", "solver": "greedy"}


@pytest.fixture(scope="module")
def plan():
    return search(*_job(), accumulation=8, train_step=True, device_memory="2GiB", **_OPTIONS)


def test_a_group_pays_where_weights_move_and_only_there(plan):
    plain = search(*_job(), accumulation=8, device_memory="2GiB", **_OPTIONS)
    assert plan.group_size > 1 and plan.predicted.step_seconds < 0.7 * plain.predicted.step_seconds
    assert f"{plan.group_size} micro-batches pass through each block together" in explain(plan)
    assert "other micro-batches" in explain(plan) and "edited" not in explain(plan)
    roomy = search(*_job(), accumulation=8, train_step=True, **_OPTIONS)
    assert replace(roomy, train_step=False) == search(*_job(), accumulation=8, **_OPTIONS)


@pytest.mark.parametrize("seed", [*range(3), *map(thorough, range(3, 20))])
@traced_once()
def test_a_plan_for_train_step_fits_wherever_another_does_and_is_no_slower(seed):
    draw = random.Random(seed)
    job, nproc = _job(draw.randint(3, 6), draw.choice([1024, 2048]), draw.choice([64, 1024, 4096])), draw.randint(1, 3)
    options = {**_OPTIONS, "accumulation": draw.choice([1, 2, 5, 40])}
    options["device_memory"] = int(draw.choice([1, 1.2, 2]) * (least := least_bytes(*job, nproc, **options)))
    plain, ours = (search(*job, nproc, train_step=wanted, **options) for wanted in (False, True))
    predicted = ours.predicted
    assert predicted.bound_seconds <= predicted.step_seconds <= plain.predicted.step_seconds
    assert predicted.unclipped_seconds < predicted.step_seconds == pytest.approx(timing_of(ours).step_seconds)
    assert predicted.device_bytes + predicted.reserve_bytes <= options["device_memory"]
    with pytest.raises(InfeasibleError):
        search(*job, nproc, train_step=True, **options | {"device_memory": least - 1})


def test_it_is_saved_whole_and_a_misplaced_update_is_refused(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan
    backward = plan.passes[-1]
    updates = [action for action in backward.actions if action.kind == "update"]
    others = [action for action in backward.actions if action != updates[0]]
    with pytest.raises(ElixirError, match="needed after its update|cannot be updated here"):
        replace(plan, passes=(*plan.passes[:-1], replace(backward, actions=(updates[0], *others))))
    first = replace(plan.passes[0], actions=(*plan.passes[0].actions, Action("update", updates[0].index)))
    with pytest.raises(ElixirError, match="cannot be updated here"):
        replace(plan, passes=(first, *plan.passes[1:]))
    with pytest.raises(ElixirError, match="group_size must be from 1 to 16"):
        replace(plan, group_size=17)


def test_fp16_has_no_early_updates():
    options = {**_OPTIONS, "train_step": True, "device_memory": "2GiB"}
    assert search(*_job(), **options).predicted.unclipped_seconds > 0
    assert search(*_job(), **options | {"precision": "fp16"}).predicted.unclipped_seconds == 0
