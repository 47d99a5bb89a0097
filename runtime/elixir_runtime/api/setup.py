"""Takes a model over: checks it against the plan and the ranks first, and hands it back after a later failure."""

import os
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.versions import other_releases
from elixir_planner.plan.schema import FORMAT_VERSION, Plan
from elixir_planner.utils import serde
from elixir_runtime.checkpoint.hf.load import Pretrained
from elixir_runtime.checkpoint.meta_init import initialise
from elixir_runtime.comm.groups import Peers
from elixir_runtime.comm.mesh_groups import Ranks
from elixir_runtime.engine.engine import Engine
from elixir_runtime.engine.param_map import Shares
from elixir_runtime.parallel import apply
from elixir_runtime.utils.env import gpu_device, init_distributed

from .unwrap import Unwrapper


def start(
    model: nn.Module,
    plan: Plan,
    group: dist.ProcessGroup | None,
    overlap: bool,
    timeout: float,
    pretrained: Pretrained,
) -> Shares:
    if not isinstance(plan, Plan):
        raise ElixirError(f"the plan must come from search() or Plan.load(path), and is a {type(plan).__name__}")
    if not timeout > 0:
        raise ElixirError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if isinstance(model, nn.Module) and any(getattr(p, "_is_planned", False) for p in model.parameters()):
        raise ElixirError("this model has been wrapped before. Call unwrap() on its ElixirModule first")
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        init_distributed()
    size = dist.get_world_size(group) if dist.is_initialized() else 1
    if size != plan.nproc:
        raise ElixirError(
            f"the plan is for nproc={plan.nproc}, but the world size is {size}. "
            f"Search with nproc={size}, or start with `torchrun --nproc-per-node {plan.nproc}`"
        )
    device = gpu_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    peers = Peers(group, device, timeout)
    if size > 1:  # Ranks that searched with different amounts of free memory have different plans.
        text = peers.share_text("" if peers.rank else plan.to_json(), 0, "wrapping the model")
        plan = serde.from_json(Plan, text, FORMAT_VERSION)
    _check_everywhere(model, plan, peers, pretrained.check)
    if releases := other_releases(model, plan):
        warnings.warn(
            f"{releases}. The result is right, but memory may run out: search with the same releases", stacklevel=3
        )
    shares = Shares(model, plan, ranks := Ranks(peers, plan.grid, device))
    local = model if ranks.replica.size == 1 else apply.localise(shares)
    shares.attach(Engine(local, plan.rank_plans[ranks.place.stage], ranks.data, device, overlap))
    if ranks.replica.size > 1:
        apply.show_whole(shares)
        ranks.share_random_state("wrapping the model")
    for share in shares.by_name.values():
        share.note_marks()
    buffers = [(owner, dict(owner._buffers)) for owner in model.modules()]
    _allocate_everywhere(shares)
    try:
        with shares.engine.agreement.lock:
            initialise(shares, pretrained.fill(shares))
            shares.engine.buffers.sync()
    except ElixirError:
        if not peers.are_lost:
            for owner, before in buffers:
                owner._buffers.update({name: b for name, b in before.items() if b is not None and b.is_meta})
            _hand_back(shares)
        raise
    return shares


def _allocate_everywhere(shares: Shares) -> None:
    failure = None
    try:
        shares.engine.allocate()
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:  # Mapping host memory fails with the last.
        failure = error
    mine = torch.tensor([failure is not None], dtype=torch.uint8, device="cpu")
    failed = shares.ranks.everyone.exchange(mine, "wrapping the model")
    if failed.any():
        _hand_back(shares)
        raise failure or ElixirError(f"rank {int(failed.argmax())} has no room for the plan. Search with less memory")


def _hand_back(shares: Shares) -> None:
    """All ranks have failed together. What came without values goes back to the meta device."""
    with shares.engine.agreement.lock, torch.no_grad():
        Unwrapper(shares).return_weights(is_joint=True, without=shares.unfilled())
    shares.engine.close()
    shares.ranks.close()


def _check_everywhere(model: nn.Module, plan: Plan, peers: Peers, check: Callable[[], None]) -> None:
    problem = ""
    try:
        apply.check_match(model, plan)
        check()
    except ElixirError as error:
        problem = str(error)
    failed = peers.exchange(torch.tensor([bool(problem)], dtype=torch.uint8, device="cpu"), "wrapping the model")
    if failed.any():
        rank = int(failed.argmax())
        problem = peers.share_text(problem, rank, "wrapping the model")
        peers.close()
        raise ElixirError(problem if failed.all() else f"on rank {rank}, {problem}")
