"""Puts the parts together for one model and one plan."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.plan.schema import Plan
from elixir_planner.utils import system
from elixir_planner.utils.torch_compat import in_backward
from elixir_runtime.comm.groups import Peers
from elixir_runtime.comm.negotiation import Agreement, Kind, Wish
from elixir_runtime.memory.allocator import Memory, trim_heap
from elixir_runtime.memory.buffer_pool import Cache, Lease
from elixir_runtime.memory.flat_param import Slot, Store
from elixir_runtime.memory.streams import Lanes
from elixir_runtime.utils.env import local_world_size

from . import bind
from .autograd_hooks import Backward
from .buffer_sync import Buffers
from .executor import Executor
from .grad_reduce import Gradients
from .lazy_source import Source
from .lazy_tensor import StandIn
from .param_io import GRAD, Access
from .unshard import Weights


class Engine:
    def __init__(self, module: nn.Module, plan: Plan, peers: Peers, device: torch.device, overlap: bool) -> None:
        self.module, self.plan, self.peers, self.device = module, plan, peers, device
        self.closed = False
        self.is_unwrapped = False  # The model has its weights back. The engine may still serve other ranks.
        self._forward_depth = 0
        self.memory = Memory(device)
        # torchrun sets one thread per rank, which would leave the cores idle during the CPU's update.
        self.lanes = lanes = Lanes(device, overlap, max(system.core_count() // local_world_size(peers.size), 1))
        self.agreement = agreement = Agreement(peers)
        self.stores: list[Store] = []
        self.unfilled: list[Slot] = []  # Parameters that came from the meta device.
        self.slots = bind.make_slots(self)
        weight_cache, self._grad_cache = Cache(lanes.compute), Cache(lanes.compute)
        self.weights = Weights(self.stores, weight_cache, lanes, peers)
        self.gradients = Gradients(self.stores, self._grad_cache, lanes, peers)
        self.executor = Executor(plan, self.stores, self.weights, self.gradients, lanes, agreement)
        self.access = Access(self.slots, self.weights, self.gradients, self.executor, lanes, agreement)
        self.buffers = Buffers(module, lanes, agreement)
        bind.bind(self)
        self.staging = self.memory.zeros("device", 0, torch.uint8)
        stand_ins = {s: StandIn(Source(self, s, GRAD), s.meta) for s in self.slots if s.store.chunk.trainable}
        self.backward = Backward(stand_ins, self.executor, self.gradients, lanes, agreement)
        agreement.describe = self._describe
        agreement.serving = self._serving

    def allocate(self) -> None:
        """All but the weights, now that the model's own copy of those is gone."""
        plan = self.plan
        trim_heap()
        self.weights.cache.allocate(self.memory, plan.weight_cache_bytes)
        self._grad_cache.allocate(self.memory, plan.grad_cache_bytes)
        self.staging = self.memory.zeros("device", plan.staging_bytes, torch.uint8)
        for store in self.stores:
            store.allocate_gradient(plan.nproc)
        self.lanes.synchronize()  # The lanes do not wait for the zeroing and copying above.
        self.agreement.start_watcher()

    @contextlib.contextmanager
    def _serving(self) -> Iterator[bool]:
        """For the watcher: whether it may act for this rank. In backward it must queue behind the gradients."""
        with self.lanes.aside(), torch.cuda.stream(self.backward.stream if self.backward.running else None):
            yield self.executor.yield_pass()

    def _describe(self, wish: Wish) -> str:
        if wish.kind in (Kind.READ, Kind.WRITE):
            part = "the gradient of " * (wish.detail == GRAD)
            return f"{'reading' if wish.kind == Kind.READ else 'editing'} {part}{self.slots[wish.subject].name}"
        if wish.kind in (Kind.FETCH, Kind.REDUCE):
            return f"{'fetching' if wish.kind == Kind.FETCH else 'reducing'} {self.stores[wish.subject].slots[0].name}"
        return {
            Kind.FORWARD: "starting a forward pass",
            Kind.BUFFERS: "copying rank 0's buffers",
            Kind.BACKWARD: "starting a backward pass",
            Kind.END_BACKWARD: "ending a backward pass",
            Kind.STEP: "in optimizer.step()",
            Kind.MEET: "loading or saving",
            Kind.CLOSE: "closing the model",
            Kind.AWAY: "serving another rank",
        }[wish.kind]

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
        bind.check_frozen(self)

    def prepare_update(self) -> None:
        """Meet the other ranks. Afterwards every shard holds its weights and its final, averaged gradient."""
        self.rest()
        bind.reclaim(self)
        self.backward.settle()
        self.buffers.forget()
        self._forward_depth = 0  # torch runs no forward hook after a KeyboardInterrupt.

    def meet(self) -> None:
        """Wait until every rank is here. Until all have left again, nobody reads a shard."""
        self.rest()
        self.agreement.ask(Wish(Kind.MEET))
        self.buffers.forget()

    def use(self, store: Store) -> Lease:
        # `autograd.grad` makes no `.grad`, so a rank may run it alone, like a forward pass.
        if in_backward() and torch.autograd._is_checkpoint_valid():
            self.backward.enter()
        elif self.backward.running:
            self.backward.recover()
        return self.executor.use(store)

    def sync_buffers(self) -> None:
        """Before a forward pass through the wrapper, as DDP does."""
        with self.agreement.lock:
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
            with self.agreement.lock:
                self.rest()
                self.executor.begin_forward()

    def leave_forward(self) -> None:
        if not in_backward():
            self._forward_depth = max(self._forward_depth - 1, 0)
            if self._forward_depth == 0 and not self.closed:
                with self.agreement.lock:
                    self.executor.finish_pass()
                    self.lanes.settled = self.lanes.compute.mark()

    def free_training_state(self) -> None:
        """Give up the gradients and the optimizer state. Afterwards weights can only be read."""
        self.backward.close()
        self.memory.unpin()
        for store in self.stores:
            store.state.clear()
            store.grad, store.whole_grad = store.grad.new_empty(0), None
            store.grad_pieces, store.grad_targets = {}, {}

    def free_weights(self, store: Store) -> None:
        """Give up a chunk's host memory. Nothing reads the chunk afterwards."""
        store.weights, store.extra = store.weights.new_empty(0), None

    def close(self) -> None:
        with self.agreement.lock:
            with contextlib.suppress(ElixirError):  # Closing must work after any failure.
                if not self.peers.are_lost:  # Another rank may still be reading this one's shards.
                    self.backward.recover()
                    self.executor.finish_pass()
                    self.agreement.ask(Wish(Kind.CLOSE))
            self.closed = True
            self.agreement.close()
            self.lanes.close()
            self.backward.close()
            bind.unbind(self)
            self.memory.close()
            self.peers.close()
            for store in self.stores:
                vars(store).clear()
            for part in (self.weights, self.gradients, self.executor, self.access, self._grad_cache):
                vars(part).clear()
            self.buffers.forget()
            self.staging.untyped_storage().resize_(0)  # Optimizers hold views of it.
        trim_heap()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
