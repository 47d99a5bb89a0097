"""Puts the parts together for one model and one plan."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.plan import Plan
from elixir_planner.utils import system
from elixir_planner.utils.torch_compat import in_backward
from elixir_runtime.comm.groups import Communicator
from elixir_runtime.comm.negotiation import Negotiator, Request, RequestKind
from elixir_runtime.memory.allocator import Allocator, trim_heap
from elixir_runtime.memory.buffer_pool import Allocation, BufferPool
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot
from elixir_runtime.memory.streams import Streams
from elixir_runtime.utils.env import local_world_size

from . import bind
from .autograd_hooks import AutogradHooks
from .buffer_sync import BufferSync
from .executor import Executor
from .grad_reduce import GradReducer
from .lazy_source import Source
from .lazy_tensor import LazyTensor
from .param_io import GRAD, WEIGHT, ParamIO
from .unshard import Unsharder


class Engine:
    def __init__(self, module: nn.Module, plan: Plan, comm: Communicator, device: torch.device, overlap: bool) -> None:
        self.module, self.plan, self.comm, self.device = module, plan, comm, device
        self.closed = False
        self.is_unwrapped = False  # The model has its weights back. The engine may still serve other ranks.
        self._forward_depth = 0
        self.memory = Allocator(device)
        # torchrun sets one thread per rank, which would leave the cores idle during the CPU's update.
        self.streams = streams = Streams(device, overlap, max(system.core_count() // local_world_size(comm.size), 1))
        self.negotiator = negotiator = Negotiator(comm)
        self.lock = negotiator.lock
        self.flat_params = bind.make_flat_params(module, plan, comm.rank, self.memory)
        self.unfilled: list[ParamSlot] = []  # Parameters that came from the meta device.
        self.slots = [slot for flat_param in self.flat_params for slot in flat_param.slots]
        weight_pool, self._grad_cache = BufferPool(streams.compute), BufferPool(streams.compute)
        self.weights = Unsharder(self.flat_params, weight_pool, streams, comm)
        self.gradients = GradReducer(self.flat_params, self._grad_cache, streams, comm)
        self.executor = Executor(plan, self.flat_params, self.weights, self.gradients, streams, negotiator)
        self.access = ParamIO(self.slots, self.weights, self.gradients, self.executor, streams, negotiator)
        self.buffers = BufferSync(module, streams, negotiator)
        self.staging = self.memory.zeros("device", 0, torch.uint8)
        self.backward = AutogradHooks(self.access, self.executor, self.gradients, streams, negotiator)
        negotiator.describe = self._describe
        negotiator.serving = self._serving

    def take_over(self) -> None:
        """Move the model's weights into the shards and its buffers to the device, and hook its gradients."""
        self.unfilled = bind.bind(self.module, self.slots, self.comm, self.device, self.access, self._lazy_tensor)
        bind.move_buffers(self.module, self.plan, self.device)
        self.backward.attach({s: self._lazy_tensor(s, GRAD) for s in self.slots if s.flat_param.chunk.trainable})

    def _lazy_tensor(self, slot: ParamSlot, what: int = WEIGHT) -> LazyTensor:
        return LazyTensor(Source(self, slot, what), slot.meta)

    def allocate(self) -> None:
        """All but the weights, now that the model's own copy of those is gone."""
        plan = self.plan
        trim_heap()
        self.weights.pool.allocate(self.memory, plan.weight_cache_bytes)
        self._grad_cache.allocate(self.memory, plan.grad_cache_bytes)
        self.staging = self.memory.zeros("device", plan.staging_bytes, torch.uint8)
        for flat_param in self.flat_params:
            flat_param.allocate_gradient(plan.nproc)
        self.streams.synchronize()  # The lanes do not wait for the zeroing and copying above.
        self.negotiator.start_progress_thread()

    @contextlib.contextmanager
    def _serving(self) -> Iterator[bool]:
        """For the watcher: whether it may act for this rank. In backward it must queue behind the gradients."""
        with self.streams.aside(), torch.cuda.stream(self.backward.stream if self.backward.running else None):
            yield self.executor.yield_pass()

    def _describe(self, request: Request) -> str:
        if request.kind in (RequestKind.READ, RequestKind.WRITE):
            part = "the gradient of " * (request.detail == GRAD)
            verb = "reading" if request.kind == RequestKind.READ else "editing"
            return f"{verb} {part}{self.slots[request.subject].name}"
        if request.kind in (RequestKind.FETCH, RequestKind.REDUCE):
            verb = "fetching" if request.kind == RequestKind.FETCH else "reducing"
            return f"{verb} {self.flat_params[request.subject].slots[0].name}"
        return {
            RequestKind.FORWARD: "starting a forward pass",
            RequestKind.BUFFERS: "copying rank 0's buffers",
            RequestKind.BACKWARD: "starting a backward pass",
            RequestKind.END_BACKWARD: "ending a backward pass",
            RequestKind.STEP: "in optimizer.step()",
            RequestKind.BARRIER: "loading or saving",
            RequestKind.CLOSE: "closing the model",
            RequestKind.AWAY: "serving another rank",
        }[request.kind]

    def check_open(self) -> None:
        if self.is_unwrapped:
            raise ElixirError(
                "this ElixirModule is closed, since its model was unwrapped, and its optimizers' state is gone. "
                "Use the plain model, or wrap it again and make a new optimizer"
            )
        if self.closed:
            raise ElixirError("this ElixirModule is closed. Wrap a new model")

    def rest(self) -> None:
        """Before anything between passes: finish what is under way, and take in what the user has changed."""
        self.check_open()
        self.backward.recover()
        self.executor.finish_pass()
        bind.check_frozen(self.flat_params)

    def prepare_update(self) -> None:
        """Meet the other ranks. Afterwards every shard holds its weights and its final, averaged gradient."""
        self.rest()
        bind.write_back(self.module, self.slots)
        self.backward.settle()
        self.buffers.forget()
        self._forward_depth = 0  # torch runs no forward hook after a KeyboardInterrupt.

    def barrier(self) -> None:
        """Wait until every rank is here. Until all have left again, nobody reads a shard."""
        self.rest()
        self.negotiator.ask(Request(RequestKind.BARRIER))
        self.buffers.forget()

    def use(self, flat_param: FlatParam) -> Allocation:
        # `autograd.grad` makes no `.grad`, so a rank may run it alone, like a forward pass.
        if in_backward() and torch.autograd._is_checkpoint_valid():
            self.backward.enter()
        elif self.backward.running:
            self.backward.recover()
        return self.executor.use(flat_param)

    def holds(self, flat_param: FlatParam, allocation: Allocation) -> bool:
        return self.weights.present(flat_param) is allocation

    def sync_buffers(self) -> None:
        """Before a forward pass through the wrapper, as DDP does."""
        with self.negotiator.lock:
            if self.buffers.due:
                self.rest()
                self.buffers.sync()
            self.buffers.due = torch.is_grad_enabled() and self.backward.syncing

    @property
    def is_in_pass(self) -> bool:
        return self._forward_depth > 0 or in_backward()

    def enter_forward(self) -> None:
        if in_backward():  # The user's checkpoint is recomputing the whole model.
            return
        self._forward_depth += 1
        if self._forward_depth == 1:
            with self.negotiator.lock:
                self.rest()
                self.executor.begin_forward()

    def leave_forward(self) -> None:
        if not in_backward():
            self._forward_depth = max(self._forward_depth - 1, 0)
            if self._forward_depth == 0 and not self.closed:
                with self.negotiator.lock:
                    self.executor.finish_pass()
                    self.streams.settled = self.streams.compute.record_event()

    def free_training_state(self) -> None:
        """Give up the gradients and the optimizer state. Afterwards weights can only be read."""
        self.backward.close()
        self.memory.unpin()
        for flat_param in self.flat_params:
            flat_param.state.clear()
            flat_param.grad, flat_param.full_grad = flat_param.grad.new_empty(0), None
            flat_param.grad_pieces, flat_param.grad_targets = {}, {}

    def free_weights(self, flat_param: FlatParam) -> None:
        """Give up a chunk's host memory. Nothing reads the chunk afterwards."""
        flat_param.weights, flat_param.extra = flat_param.weights.new_empty(0), None

    def close(self) -> None:
        with self.negotiator.lock:
            with contextlib.suppress(ElixirError):  # Closing must work after any failure.
                if not self.comm.are_lost:  # Another rank may still be reading this one's shards.
                    self.backward.recover()
                    self.executor.finish_pass()
                    self.negotiator.ask(Request(RequestKind.CLOSE))
            self.closed = True
            self.negotiator.close()
            self.streams.close()
            self.backward.close()
            bind.unbind(self.slots, self._lazy_tensor)
            self.memory.close()
            self.comm.close()
            for flat_param in self.flat_params:
                vars(flat_param).clear()
            for part in (self.weights, self.gradients, self.executor, self.access, self._grad_cache):
                vars(part).clear()
            self.buffers.forget()
            self.staging.untyped_storage().resize_(0)  # Optimizers hold views of it.
        trim_heap()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
