"""Trains a model on a mesh, and in one process on the data of every data rank, and compares the two."""

from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.distributed as dist
from torch.nn import functional

import mesh_models
from elixir_planner.modeling.step import call_model, loss_of
from elixir_planner.utils.pytree import map_tensors
from elixir_runtime import ElixirModule, ElixirOptimizer, gpu_device, seed_all
from elixir_runtime.verify.check import find_plan, from_every_rank
from parity import adamw, world

MAX_NORM = 0.1  # Every step of these models clips.
# Split sums add up in another order than whole ones, which fp32 shows in the sixth digit.
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@dataclass(frozen=True)
class Task:
    """`draw(seed)` gives a batch. With `labels`, the loss is computed outside the model."""

    build: object
    draw: object
    labels: object = None

    def model(self, seed=0):
        seed_all(seed)
        return self.build()

    def arguments(self, step, data_rank):
        seed = 100 * step + data_rank
        if self.labels is None:
            return (self.draw(seed),)
        return (
            self.draw(seed),
            self.labels(seed),
            lambda output, target: functional.cross_entropy(output.float(), target),
        )

    @cache  # noqa: B019  Searching takes longer than training.
    def plan(self, **options):
        return find_plan(self.model(), self.draw(0), nproc=world(), **{"solver": "greedy", **options})


LLAMA = Task(mesh_models.llama, mesh_models.tokens)
LORA = Task(mesh_models.lora, mesh_models.tokens)
GPT2 = Task(mesh_models.gpt2, mesh_models.tokens)
VIT = Task(mesh_models.vit, mesh_models.images, mesh_models.classes)


def is_first():
    return not dist.is_initialized() or dist.get_rank() == 0


class OneProcess:
    """Plain PyTorch. It takes the micro-batches of all data ranks in turn."""

    def __init__(self, task, data_ranks=1, microbatches=1):
        self.task, self.data_ranks, self.microbatches = task, data_ranks, microbatches
        self.model = task.model().to(gpu_device())
        self.optimizer = adamw(self.model.parameters())

    def forward_backward(self, step):
        """Returns each data rank's mean loss."""
        losses = torch.zeros(self.data_ranks)
        for rank in range(self.data_ranks):
            inp, *rest = map_tensors(self.task.arguments(step, rank), lambda tensor: tensor.to(gpu_device()))
            for number in range(self.microbatches):
                part = partial(map_tensors, change=lambda tensor, n=number: tensor.chunk(self.microbatches)[n])
                output = call_model(self.model, part(inp))
                loss = (rest[1](output, part(rest[0])) if rest else loss_of(output)) / self.microbatches
                (loss / self.data_ranks).backward()
                losses[rank] += loss.item()
        return losses

    def gradients(self):
        return {name: p.grad.cpu() for name, p in self.model.named_parameters() if p.grad is not None}

    def weights(self):
        return {key: value.cpu() for key, value in self.model.state_dict().items()}

    def step(self):
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def wrap(task, plan, **options):
    """Ranks start from different weights, and the wrapper takes rank 0's."""
    inner = task.model(dist.get_rank() if dist.is_initialized() else 0)
    plain = adamw(inner.parameters())
    model = ElixirModule(inner, plan, **{"timeout": 60, **options})
    return model, ElixirOptimizer(model, plain, max_norm=MAX_NORM)


def assert_alike_everywhere(tensors):
    sums = [float(tensor.double().sum()) for tensor in tensors.values()]
    assert all(other == sums for other in from_every_rank(sums))


def compare(task, steps=2, accumulation=1, run=None, **options):
    """Returns the trained ElixirModule. Only rank 0 runs the reference, and the others must equal rank 0."""
    plan = task.plan(**options)
    model, optimizer = wrap(task, plan)
    reference = OneProcess(task, model.data_world_size, plan.microbatches) if is_first() else None
    for step in range(steps):
        for number in range(step * accumulation, (step + 1) * accumulation):
            loss = (run or ElixirModule.forward_backward)(model, *task.arguments(number, model.data_rank))
            losses = from_every_rank((model.data_rank, float(loss)))
            if reference:
                expected = reference.forward_backward(number).tolist()
                assert_close([loss for _, loss in losses], [expected[rank] for rank, _ in losses])
        gradients = model.gradients()
        optimizer.step()
        optimizer.zero_grad()
        weights = model.state_dict()
        assert_alike_everywhere(gradients)
        if reference:
            assert_close(gradients, reference.gradients())
            assert MAX_NORM < (norm := reference.step())
            assert_close(optimizer.grad_norm, norm)
            assert_close(weights, reference.weights())
    return model
