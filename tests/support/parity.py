"""Runs one training loop twice, under DDP and under a plan, and compares what it saw."""

import contextlib
import copy
import itertools
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import models
from elixir_planner import InfeasibleError, search
from elixir_planner.api import prepare
from elixir_planner.plan.placement import Placement
from elixir_planner.solver import config
from elixir_planner.solver.driver import fixed_placement, layouts
from elixir_planner.solver.space import Assignment, SearchSpace
from elixir_planner.solver.workload import TracedWorkload
from elixir_planner.utils.pytree import map_tensors
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, seed_all

OFFLOADED = Placement(3, "host", "host", "host", "host")
ROUTES = {
    "resident": Placement(0),
    "sharded": Placement(3),
    "streamed state": Placement(1, state="host"),
    "host update": Placement(2, grads="host", state="host", update="host"),
    "streamed": Placement(3, "host", "host", "host"),
    "offloaded": OFFLOADED,
}


def thorough(*values):
    """A case of a test that only `pytest -m thorough` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


@contextlib.contextmanager
def traced_once():
    """For several searches of one model and step: tracing takes longer than the rest."""
    traces, trace_step = {}, config.trace_step

    def remembered(model, inp, step_fn, precision, gpu, **options):
        if options:
            return trace_step(model, inp, step_fn, precision, gpu, **options)
        key = (repr(model), repr(map_tensors(inp, torch.Tensor.size)), step_fn, precision, gpu)
        if key not in traces:
            traces[key] = trace_step(model, inp, step_fn, precision, gpu)
        return replace(traces[key], notes=list(traces[key].notes))

    with mock.patch.object(config, "trace_step", remembered):
        yield


def least_bytes(model, inp, nproc, **options):
    with pytest.raises(InfeasibleError) as refusal:
        search(model, inp, nproc, device_memory=1, **options)
    return refusal.value.min_device_bytes


@traced_once()
def tightest(model, inp, **options):
    options = {"solver": "greedy", **options}
    return search(model, inp, world(), device_memory=least_bytes(model, inp, world(), **options), **options)


def roomiest(model, inp, **options):
    return search(model, inp, world(), solver="greedy", **options)


def grouped(workload, size):
    """The same trace, for two groups of this size."""
    return TracedWorkload(
        workload.trace, workload.cluster, workload.optimizer, workload.precision, 2 * size, workload.modes, size
    )


def placed(placement=OFFLOADED, mode="keep", depth=1, group_size=1):
    """Makes plans with every chunk and block set by hand. A function as `placement` is given each chunk.

    Blocks that would gain nothing by `mode` are kept, but one at least must take it.
    """

    def make(model, inp, **options):
        workload, budget = prepare(model, inp, world(), **options)
        if group_size > 1:
            workload = grouped(workload, group_size)
        placements = (
            (lambda chunk: fixed_placement(placement(chunk))(chunk))
            if callable(placement)
            else fixed_placement(placement)
        )
        space = SearchSpace(workload, list(layouts(workload))[-1], depth, placements)
        modes = {block: mode if mode in offered else "keep" for block, offered in space.modes.items()}
        assert mode == "keep" or mode in modes.values(), f"no block can take the mode {mode}: use a larger sample"
        return space.plan(Assignment((0,) * len(space.chunks), modes), budget)

    return make


def adamw(parameters):
    # Some gradients are zero but for rounding (a key's bias), and Adam's default epsilon would blow that noise up.
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3, weight_decay=0.1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1e-2, momentum=0.9)


def by_turns(*placements):
    """For `placed`: neighbouring chunks get different placements."""
    given = {}
    return lambda chunk: given.setdefault(chunk.members[0].name, placements[len(given) % len(placements)])


def mixed(model, inp, **options):
    """A prefetching plan in which plain, sharded, streamed and host-updated chunks alternate."""
    deferring = replace(ROUTES["host update"], defers_moments=True)
    turns = by_turns(Placement(3), Placement(0), ROUTES["streamed"], Placement(1), deferring)
    return placed(turns)(model, inp, **options)


PLANS = (tightest, mixed)
_plans = {}


def _plan_for(build, make_plan, inner, sample, optimizer, plain, options):
    """Searching takes longer than training, so tests of one model and the usual sample share their plans."""
    if sample is not None:
        return make_plan(inner, copy.deepcopy(sample), optimizer=plain, **options)
    key = (build, make_plan, optimizer, repr(options), *filter(callable, options.values()))
    if key not in _plans:
        _plans[key] = make_plan(inner, models.features(), optimizer=plain, **options)
    return _plans[key]


def wrap(build, make_plan, sample=None, optimizer=adamw, max_norm=None, wrapping=None, **options):
    """The same model on every rank, wrapped, and its optimizer."""
    seed_all(0)
    inner = build()
    plain = optimizer(inner.parameters())
    plan = _plan_for(build, make_plan, inner, sample, optimizer, plain, options)
    model = ElixirModule(inner, plan, **wrapping or {})
    return model, ElixirOptimizer(model, plain, max_norm=max_norm)


@dataclass
class Run:
    """What a loop is given. `model` is DDP or an ElixirModule, and `inner` the model that it wraps."""

    model: torch.nn.Module
    inner: torch.nn.Module
    optimizer: torch.optim.Optimizer
    max_norm: float | None
    seen: list = field(default_factory=list)

    @property
    def is_elixir(self):
        return isinstance(self.model, ElixirModule)

    def __call__(self, inp, **kwargs):
        inp = map_tensors(inp, lambda tensor: tensor.to(gpu_device()))
        output = self.model(**inp, **kwargs) if isinstance(inp, dict) else self.model(inp, **kwargs)
        return getattr(output, "loss", output)

    def see(self, value):
        self.seen.append(map_tensors(value, lambda tensor: tensor.detach().cpu().clone()))

    def average(self):
        if isinstance(self.model, Averaged):
            self.model.average()

    def see_weights(self):
        self.see(dict((self.model if self.is_elixir else self.inner).state_dict()))

    def see_gradients(self):
        self.average()
        named = self.inner.named_parameters()
        self.see(self.model.gradients() if self.is_elixir else {n: p.grad for n, p in named if p.grad is not None})

    def step(self):
        self.see_gradients()
        if self.max_norm and not self.is_elixir:
            torch.nn.utils.clip_grad_norm_(self.inner.parameters(), self.max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.see_weights()


class Averaged(torch.nn.Module):
    """A reference for loops that DDP refuses or gets wrong: `average` does by hand what DDP is meant to do."""

    def __init__(self, module):
        super().__init__()
        self.module = module
        for tensor in module.state_dict().values():
            dist.broadcast(tensor, 0)

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def no_sync(self):
        return contextlib.nullcontext()

    @torch.no_grad()
    def average(self):
        parameters = list(self.module.parameters())
        used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        dist.all_reduce(used)
        for parameter in itertools.compress(parameters, used.tolist()):
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            dist.all_reduce(grad := grad / world())
            parameter.grad = grad


def plain_loop(batch=models.features, steps=3):
    def loop(run):
        for step in range(steps):
            loss = run(batch(step))
            loss.backward()
            run.see(loss)
            run.step()

    return loop


@traced_once()
def compare(build, loop=None, sample=None, plans=(tightest, roomiest), optimizer=adamw, max_norm=None, **options):
    """Returns the ElixirModule of each plan, for further checks."""
    loop = loop or plain_loop()

    def fresh():
        seed_all(models.rank())  # Ranks start from different weights, and both wrappers take rank 0's.
        return build()

    inner = fresh().to(gpu_device())
    ddp = partial(DistributedDataParallel, find_unused_parameters=options.pop("find_unused", True))
    wrapped = options.pop("reference", ddp)(inner)
    reference = Run(wrapped, inner, optimizer(inner.parameters()), max_norm)
    seed_all(7 + models.rank())
    loop(reference)
    assert reference.seen
    results = []
    for make_plan in plans:
        inner = fresh()
        plain = optimizer(inner.parameters())
        model = ElixirModule(inner, _plan_for(build, make_plan, inner, sample, optimizer, plain, options))
        run = Run(model, inner, ElixirOptimizer(model, plain, max_norm=max_norm), max_norm)
        seed_all(7 + models.rank())
        loop(run)
        torch.testing.assert_close(run.seen, reference.seen, msg=lambda text, plan=model.plan: f"{text}\n{plan}")
        results.append(model)
    return results
