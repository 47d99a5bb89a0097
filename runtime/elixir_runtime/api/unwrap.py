"""Gives a wrapped model its weights back, as ordinary parameters on the CPU.

Note [Unwrapping alone]: scripts often end with `if rank == 0: model.merge_and_unload()`. So the ranks first find out
whether all of them have come. If so, they free their shards as they go, and close. If not, each rank that does come
takes its copy and keeps its shards, since the others may still read them.
"""

import contextlib
import time
import traceback
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.parallel.pp.remote_tensor import Ghost
from elixir_planner.parallel.tp.tensor import Split
from elixir_planner.utils import system
from elixir_planner.utils.torch_compat import in_backward
from elixir_planner.utils.units import format_bytes
from elixir_runtime.checkpoint.state_dict import read_masters
from elixir_runtime.comm.negotiation import Kind, Wish
from elixir_runtime.engine import bind
from elixir_runtime.engine.param_map import Share, Shares
from elixir_runtime.memory.allocator import trim_heap
from elixir_runtime.memory.flat_param import Slot

_DOING = "in unwrap()"
_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.01


def read_weights(shares: Shares, wanted: list[Share], doing: str) -> dict[Share, torch.Tensor]:
    """Whole copies on the CPU, each rounded once from its master to the dtype that the model came in."""
    masters = read_masters(shares, wanted, doing)
    return {share: masters.pop(share.name).to(share.own_dtype) for share in wanted}


def by_chunk(shares: Shares) -> list[list[Share]]:
    """Every parameter once, in the same order on every rank."""
    groups: dict[int, list[Share]] = {}
    for share in shares.by_name.values():
        groups.setdefault(id(share.chunk), []).append(share)
    return list(groups.values())


def _has_changed_in_kind(slot: Slot) -> bool:
    """A weight that stays on the device can be pointed at data of another shape or dtype, as resizing does."""
    try:
        slot.has_strayed()
    except ElixirError:
        return True
    return False


def _is_being_called(model: nn.Module) -> bool:
    """The engine's own count of calls stays up after a KeyboardInterrupt, when the weights are wanted most."""
    parts = set(map(id, model.modules()))
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is nn.Module._call_impl.__code__)
    return any(id(frame.f_locals["self"]) in parts for frame in frames)


class Unwrapper:
    def __init__(self, shares: Shares) -> None:
        self._shares, self._engine, self._everyone = shares, shares.engine, shares.ranks.everyone
        self._returned: set[Share] = set()  # After an interruption, another call goes on with the rest.
        self._meetings = 0

    @property
    def weight_bytes(self) -> int:
        return sum(share.meta.numel() * share.own_dtype.itemsize for share in self._shares.by_name.values())

    def _wait_for_all(self, key: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._everyone.store.add(key, 0) < self._everyone.size:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def all_ranks_come(self) -> bool:
        """See Note [Unwrapping alone]. All ranks that ask get the same answer, however late they are."""
        everyone, key = self._everyone, f"unwrap/{self._meetings}"
        if everyone.size == 1 or self._shares.ranks.replica.size > 1:
            return True
        answer = b"some"
        with contextlib.suppress(RuntimeError):  # The store is gone, with the rank that kept it.
            everyone.store.add(f"{key}/arrived", 1)
            seen = "all" if self._wait_for_all(f"{key}/arrived", _PATIENCE_SECONDS) else "some"
            answer = everyone.store.compare_set(f"{key}/answer", "", seen)
        if answer == b"all":
            self._meetings += 1
        return answer == b"all"

    def wait_for_the_others(self) -> None:
        """After unwrapping alone, and before anything that needs a plain model on every rank."""
        if not self._wait_for_all("unwrap/finished", self._everyone.timeout_seconds):
            raise ElixirError(
                f"rank {self._everyone.rank} has unwrapped the model, and some rank has not. To train or evaluate it "
                "again, call unwrap(), merge_and_unload() or resize_token_embeddings() on every rank"
            )

    def check(self, is_joint: bool) -> None:
        """Everything that can be refused. Nothing has changed afterwards."""
        engine = self._engine
        if in_backward() or _is_being_called(self._shares.model):
            raise ElixirError("a model cannot be unwrapped inside its forward or backward pass. Do it between steps")
        engine.backward.recover()
        engine.executor.finish_pass()
        copies = self._shares.plan.ranks_per_host if is_joint else 1
        missing = [share for share in self._shares.by_name.values() if share not in self._returned]
        needed_bytes = copies * sum(share.meta.numel() * share.own_dtype.itemsize for share in missing)
        free_bytes = system.host_memory()[0]
        rows = torch.tensor([[needed_bytes, free_bytes]], device="cpu")
        if is_joint:
            self._shares.ranks.meet(_DOING)
            engine.agreement.ask(Wish(Kind.MEET))
            rows[0, 1] += copies * engine.memory.held_bytes["host"]
            rows = self._everyone.exchange(rows[0], _DOING)
        for needed_bytes, free_bytes in rows.tolist():
            if needed_bytes > free_bytes:
                raise ElixirError(
                    f"the plain model needs {format_bytes(needed_bytes)} of host memory on {copies} rank(s), and "
                    f"{format_bytes(free_bytes)} can be had. It is still wrapped, with all its weights. Export it with "
                    "the ElixirModule's save_pretrained(), which needs no whole copy, and load that in one process"
                )

    def return_weights(self, is_joint: bool, without: Collection[Share] = ()) -> None:
        """Those in `without` never got values, and go back to the meta device."""
        shares, engine = self._shares, self._engine
        engine.lanes.synchronize()
        engine.is_unwrapped = True
        if is_joint:
            engine.free_training_state()
        views = bind.views_of(shares.model, [share.parameter for share in shares.by_name.values()])
        for share in without:
            self._install(share, torch.empty_like(share.meta, dtype=share.own_dtype))
        for share in shares.held:
            if share.slot and share not in self._returned and _has_changed_in_kind(share.slot):
                share.slot.is_bound = False
                self._install(share, share.parameter.detach().to("cpu", copy=True))
        for group in by_chunk(shares):
            missing = [share for share in group if share not in self._returned]
            for share, values in read_weights(shares, missing, _DOING).items():
                self._install(share, values)
            if is_joint and (slot := group[0].slot) and group[0].stages[0] == shares.ranks.place.stage:
                engine.free_weights(slot.store)
                trim_heap()
        bind.renew_views(views)
        self._return_the_rest()
        if not is_joint:
            with contextlib.suppress(RuntimeError):
                self._everyone.store.add("unwrap/finished", 1)

    def _install(self, share: Share, values: torch.Tensor) -> None:
        """The user's object gets the values, and the engine keeps what that object was."""
        parameter = share.parameter
        if values.shape == share.meta.shape and values.stride() != share.own_strides:
            values = values.new_empty_strided(values.shape, share.own_strides).copy_(values)
        plain = nn.Parameter(values, parameter.requires_grad)
        kept = {name: value for name, value in vars(parameter).items() if name not in share.marks}
        vars(plain).update({name: value for name, value in share.own_attributes.items() if name in share.marks} | kept)
        if not isinstance(parameter, Split | Ghost):
            parameter.grad = None
        try:
            bind.exchange(parameter, plain, keeps_hooks=not isinstance(parameter, Split))
        except RuntimeError:  # torch cannot swap a tensor that its profiler has recorded.
            for owner in self._shares.model.modules():
                owner._parameters.update({name: plain for name, held in owner._parameters.items() if held is parameter})
        else:
            if share.slot and share.slot.parameter is parameter:
                share.slot.parameter = plain
        self._returned.add(share)

    def _return_the_rest(self) -> None:
        """Buffers, parameters that were added after wrapping, and what a pipeline left in place of results."""
        shares, model = self._shares, self._shares.model
        buffers = read_buffers(shares, _DOING)
        bind.replace_buffers(model, buffers)
        bind.move_unregistered_tensors(model, torch.device("cpu"))
        for parameter in model.parameters():
            if id(parameter) not in shares.by_id and not parameter.is_meta:
                parameter.data, parameter.grad = parameter.data.cpu(), None
        for owner in model.modules():
            attributes: dict[str, Any] = vars(owner)
            attributes.update({name: None for name, held in attributes.items() if isinstance(held, Ghost | Split)})


def read_buffers(shares: Shares, doing: str) -> dict[int, torch.Tensor]:
    """For each buffer's id, its values on the CPU: from the stage that updates it, in the dtype that it came in."""
    buffers = {name: buffer for name, buffer in shares.model.named_buffers() if not buffer.is_meta}
    found = buffers | shares.gather({n: b for n, b in buffers.items() if b.layout == torch.strided}, doing)
    dtypes = {id(owner._buffers.get(name)): dtype for owner, name, dtype in shares.cast_buffers}
    return {id(held): found[name].to("cpu", dtypes.get(id(held), held.dtype)) for name, held in buffers.items()}
