"""Runs one rank's model by its plan. The layers above use the engine through the methods here.

The engine makes its parts and connects them:

- `Unsharder` brings a chunk's full weights to the device, and `GradReducer` averages its gradient into the shards.
- `Executor` tells those two when, by following the plan's schedule.
- `AutogradHooks` notices the start and the end of a backward pass, and hands each gradient to the executor.
- `EarlyUpdates` lets a chunk's update start during backward.
- `ParamIO` reads and writes single parameters, for edits, state dicts and checkpoints.
- `Negotiator` keeps the collectives of all of them in one order on every rank.

Whoever touches the shards between passes does so inside `Engine.quiesced`.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Literal

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.plan import Plan
from elixir_planner.utils.torch_compat import backward_fills_all_grads, in_backward
from elixir_runtime.comm.errors import errors_on_all_ranks
from elixir_runtime.comm.mesh_groups import MeshGroups
from elixir_runtime.comm.negotiation import Negotiator, Request, RequestKind
from elixir_runtime.memory.allocator import Allocator, trim_heap
from elixir_runtime.memory.buffer_pool import Allocation, BufferPool
from elixir_runtime.memory.disk import DiskFile
from elixir_runtime.memory.disk_queue import DiskQueue
from elixir_runtime.memory.flat_param import FlatParam, ParamSlot
from elixir_runtime.memory.streams import Streams
from elixir_runtime.utils.torch_compat import never_compile

from . import bind
from .autograd_hooks import AutogradHooks
from .buffer_sync import BufferSync
from .early_updates import EarlyUpdates
from .executor import Executor
from .grad_reduce import GradReducer
from .lazy_source import Source
from .lazy_tensor import LazyTensor
from .model_checks import ParameterWatch, check_frozen
from .param_io import GRAD, WEIGHT, ParamIO
from .unshard import Unsharder


class Engine:
    def __init__(self, module: nn.Module, plan: Plan, ranks: MeshGroups, overlap: bool, disk: DiskFile | None) -> None:
        comm, device, self._ranks = ranks.data, ranks.device, ranks
        self.module, self.plan, self.comm, self.device = module, plan, comm, device
        self.closed = False
        self.is_unwrapped = False  # The model has its weights back. The engine may still serve other ranks.
        self._forward_depth = 0
        self.memory = Allocator(device, disk)
        # torchrun sets one thread per rank, which would leave the cores idle during the CPU's update.
        self.streams = streams = Streams(device, overlap, ranks.hosts.own_cores)
        self._negotiator = negotiator = Negotiator(comm)
        self.lock = negotiator.lock
        self.flat_params = bind.make_flat_params(module, plan, comm.rank, self.memory)
        self.unfilled: list[ParamSlot] = []  # Parameters that came from the meta device.
        self.slots = [slot for flat_param in self.flat_params for slot in flat_param.slots]
        self._parameter_watch = ParameterWatch(module, self.slots)
        weight_pool, self._grad_pool = BufferPool(streams.compute), BufferPool(streams.compute)
        self.disk_queue = DiskQueue(streams)
        self.weights = Unsharder(self.flat_params, weight_pool, streams, comm, self.disk_queue, plan.tile_numel)
        self.gradients = GradReducer(self.flat_params, self._grad_pool, streams, comm)
        self.early_updates = early = EarlyUpdates(comm)
        self._executor = Executor(plan, self.flat_params, self.weights, self.gradients, early, streams, negotiator)
        self.access = ParamIO(self.slots, self.weights, self.gradients, self._executor, streams, negotiator)
        self._buffers = BufferSync(module, streams, negotiator)
        self.staging = self.memory.zeros("device", 0, torch.uint8)
        self._backward = AutogradHooks(self.access, self._executor, self.gradients, streams, negotiator)
        negotiator.describe = self._describe
        negotiator.serving = self._serving

    def take_over(self) -> None:
        """Move the model's weights into the shards and its buffers to the device, and hook its gradients."""
        never_compile(LazyTensor.__torch_dispatch__)
        self.unfilled = bind.bind(self.module, self.slots, self.comm, self.device, self.access, self._lazy_tensor)
        bind.move_buffers(self.module, self.plan, self.device)
        self._backward.attach({s: self._lazy_tensor(s, GRAD) for s in self.slots if s.flat_param.chunk.trainable})

    def _lazy_tensor(self, slot: ParamSlot, what: int = WEIGHT) -> LazyTensor:
        return LazyTensor(Source(self, slot, what), slot.meta)

    def allocate(self) -> None:
        """Allocate all but the weights. This comes after `take_over`, which frees the model's own copy of those."""
        plan = self.plan
        trim_heap()
        self.weights.pool.allocate(self.memory, plan.weight_cache_bytes)
        self._grad_pool.allocate(self.memory, plan.grad_cache_bytes)
        self.staging = self.memory.zeros("device", plan.staging_bytes, torch.uint8)
        self.disk_queue.allocate(self.memory, plan.disk_buffer_bytes)
        for flat_param in self.flat_params:
            flat_param.allocate_gradient(plan.nproc)
        self.streams.synchronize()  # The streams do not wait for the zeroing and copying above.
        self._negotiator.start_progress_thread()

    @contextlib.contextmanager
    def _serving(self) -> Iterator[bool]:
        """Around a turn of the progress thread. Yields whether it may act for this rank.

        During a backward pass, its work must queue behind the gradients that are being computed.
        """
        with self.streams.aside(), torch.cuda.stream(self._backward.stream if self._backward.running else None):
            yield self._executor.yield_pass()

    def _describe(self, request: Request) -> str:
        if request.kind in (RequestKind.READ, RequestKind.WRITE):
            part = "the gradient of " if request.detail == GRAD else ""
            verb = "reading" if request.kind == RequestKind.READ else "editing"
            return f"{verb} {part}{self.slots[request.subject].name}"
        if request.kind in (RequestKind.FETCH, RequestKind.REDUCE):
            verb = "fetching" if request.kind == RequestKind.FETCH else "reducing"
            return f"{verb} {self.flat_params[request.subject].name}"
        return {
            RequestKind.FORWARD: "starting a forward pass",
            RequestKind.BUFFERS: "copying rank 0's buffers",
            RequestKind.BACKWARD: "starting a backward pass",
            RequestKind.END_BACKWARD: "ending a backward pass",
            RequestKind.STEP: "in optimizer.step()",
            RequestKind.BARRIER: "loading or saving",
            RequestKind.VOTE: "in train_step()",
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

    @contextlib.contextmanager
    def quiesced(
        self,
        doing: str,
        among: Literal["rank", "replica", "world"] = "rank",
        *,
        writes: bool = False,
        strict: bool = True,
    ) -> Iterator[None]:
        """Inside, no pass is under way, the progress thread stays out, and autograd is off.

        Args:
            doing: What the caller is at, for the error that ranks get if they are at different things.
            among: Who must make the same call. With "rank", this rank may be alone. "replica" waits for the ranks that
                share one copy of the model. "world" waits for all ranks, and then for every transfer and update.
            writes: Wait for the data ranks at the end too, so that none reads a shard that another is still writing.
            strict: Refuse a model that is closed or unwrapped, or in which a frozen weight was made trainable. Code
                that wraps or unwraps the model turns this off.
        """
        with self.lock, torch.no_grad():
            self._finish_passes(strict)
            if among != "rank":
                self._ranks.barrier(doing)
            if among == "world":
                self.barrier()
                with errors_on_all_ranks(self._ranks.world, doing, (ElixirError,)):  # Such as one rank's disk.
                    self.synchronize()
            yield
            if writes:
                self.barrier()

    def _finish_passes(self, strict: bool = True) -> None:
        """Carry out what is left of the last pass's schedule, even if an exception ended that pass."""
        if strict:
            self.check_open()
        self._backward.recover()
        self._executor.finish_pass()
        if strict:
            check_frozen(self.flat_params)

    def barrier(self) -> None:
        """Inside `quiesced`: wait until every data rank is here. Until all have left again, nobody reads a shard."""
        self._executor.finish_pass()  # Reading a weight may have started one.
        self._negotiator.ask(Request(RequestKind.BARRIER))
        self._buffers.forget()

    def vote(self, value: int) -> list[int]:
        """Between passes, on every data rank: the value of each."""
        if self.comm.size == 1:
            return [value]
        with self.lock:
            self._finish_passes()
            self._backward.collect_edits()  # This rank may have to serve another's backward pass meanwhile.
            return self._negotiator.vote(value)

    def prepare_update(self) -> None:
        """Inside `quiesced`, on every data rank: give each shard its weights and its final, averaged gradient."""
        for slot in self.slots:
            slot.write_back()
        self._parameter_watch.check()
        self._backward.finalize_gradients()
        self._buffers.forget()
        self._forward_depth = 0  # torch runs no forward hook after a KeyboardInterrupt.

    def synchronize(self) -> None:
        """Block until every queued transfer, kernel and update has finished."""
        self.streams.synchronize()

    def recover(self) -> None:
        """If an exception ended the last backward pass, finish its collectives so that the ranks stay in step."""
        with self.lock:
            self._backward.recover()

    @contextlib.contextmanager
    def syncing_gradients(self, enabled: bool) -> Iterator[None]:
        """Whether backward passes inside average all gradients. If not, those that stay on the device wait."""
        before, self._backward.syncing = self._backward.syncing, enabled
        try:
            yield
        finally:
            self._backward.syncing = before

    @contextlib.contextmanager
    def scaled_by(self, loss_scale: float) -> Iterator[None]:
        """Backward passes inside start from a loss that was multiplied by `loss_scale`."""
        self._backward.loss_scale = loss_scale
        try:
            yield
        finally:
            self._backward.loss_scale = 1.0

    @contextlib.contextmanager
    def microbatching(self) -> Iterator[bool]:
        """For micro-batches that overlap: buffers are copied once, now, and gradients are not averaged unless it asks.

        Yields whether its last backward pass should average them, which it should not under `no_sync()`.
        """
        with self.lock:
            self._finish_passes()
            self.sync_buffers()
        syncing, due, self._buffers.due = self._backward.syncing, self._buffers.due, False
        try:
            with self.syncing_gradients(False):
                yield syncing
        finally:
            self._buffers.due = due

    def enter_backward(self) -> None:
        """Join the other data ranks' backward pass, even if this rank's reaches no parameter."""
        self._backward.enter()

    def summing_in_fp32(self, loss: torch.Tensor) -> contextlib.AbstractContextManager[None]:
        """Around the backward pass of several micro-batches, whose gradients autograd would add up in 16 bits."""
        return self._backward.wide_sums.collecting(loss)

    @property
    def backward_passes(self) -> int:
        return self._executor.backward_passes

    @property
    def counts(self) -> Counter[str]:
        """Of fetches, prefetches, misses and late reductions."""
        return self._executor.counts

    def slots_with_sharded_grad(self) -> list[ParamSlot]:
        """Those whose `.grad` shows the shards: the user has neither cleared nor replaced it."""
        return [slot for slot, lazy in self._backward.lazy_tensors.items() if slot.parameter.grad is lazy]

    def use(self, flat_param: FlatParam) -> Allocation:
        """The chunk's full weights, ready for the current stream. The first use in a backward pass starts that pass."""
        # `autograd.grad` makes no `.grad`, so a rank may run it alone, like a forward pass.
        if in_backward() and backward_fills_all_grads():
            self._backward.enter()
        elif self._backward.running:
            self._backward.recover()
        return self._executor.use(flat_param)

    def pass_by(self, block: str) -> None:
        """The model has come to this block, in forward or in backward. See `landmarks`."""
        with self.lock:
            self._executor.pass_by(block, "backward" if in_backward() else "forward")

    def holds(self, flat_param: FlatParam, allocation: Allocation) -> bool:
        return self.weights.present(flat_param) is allocation

    def broadcast_buffers(self) -> None:
        """Inside `quiesced`: give every data rank rank 0's buffers."""
        self._buffers.sync()

    def sync_buffers(self) -> None:
        """Before a forward pass through the wrapper, as DDP does."""
        with self.lock:
            if self._buffers.due:
                self._finish_passes(strict=torch.is_grad_enabled())
                self._buffers.sync()
            self._buffers.due = torch.is_grad_enabled() and self._backward.syncing

    @property
    def is_in_pass(self) -> bool:
        return self._forward_depth > 0 or in_backward()

    def enter_forward(self) -> None:
        if in_backward():  # The user's checkpoint is recomputing the whole model.
            return
        self._forward_depth += 1
        if self._forward_depth == 1:
            with self.lock:
                self.check_open()
                # PEFT sets `requires_grad` on a frozen adapter while that serves as a reference, under `no_grad()`.
                self._finish_passes(strict=torch.is_grad_enabled())
                self._executor.begin_forward()

    def leave_forward(self) -> None:
        if not in_backward():
            self._forward_depth = max(self._forward_depth - 1, 0)
            if self._forward_depth == 0 and not self.closed:
                with self.lock:
                    self._executor.finish_pass()
                    self.streams.last_compute = self.streams.compute.record_event()

    def free_training_state(self) -> None:
        """Give up the gradients and the optimizer state. Afterwards weights can only be read."""
        self._backward.close()
        self.memory.unpin()
        for flat_param in self.flat_params:
            flat_param.free_training_state()

    def close(self) -> None:
        with self.lock:
            with contextlib.suppress(ElixirError):  # Closing must work after any failure.
                if not self.comm.are_lost:  # Another rank may still be reading this one's shards.
                    self._backward.recover()
                    self._executor.finish_pass()
                    self._negotiator.ask(Request(RequestKind.CLOSE))
            self.closed = True
            self._negotiator.close()
            self.streams.close()
            self._executor.close()
            self._backward.close()
            bind.unbind(self.slots, self._lazy_tensor)
            self.memory.close()
            self.comm.close()
            for flat_param in self.flat_params:
                flat_param.close()
            self.weights.close()
            self.disk_queue.close()
            self.gradients.close()
            self._buffers.forget()
            self.staging.untyped_storage().resize_(0)  # Optimizers hold views of it.
        trim_heap()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
