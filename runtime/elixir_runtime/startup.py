"""Checks a model, a plan and the ranks against each other, before anything is allocated."""

import os
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from elixir_planner import records
from elixir_planner.errors import ElixirError
from elixir_planner.plan import FORMAT_VERSION, Plan
from elixir_planner.tracing.versions import other_releases

from .core.engine import Engine
from .core.peers import Peers
from .helpers import gpu_device, init_distributed
from .mesh import localising
from .mesh.ranks import Ranks
from .mesh.shares import Shares


def start(
    model: nn.Module,
    plan: Plan,
    group: dist.ProcessGroup | None,
    overlap: bool,
    timeout: float,
    check: Callable[[], None],
) -> Shares:
    """`check` is one more reason to refuse, on every rank, while the model is still untouched."""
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
        plan = records.from_json(Plan, text, FORMAT_VERSION)
    _check_everywhere(model, plan, peers, check)
    if releases := other_releases(model, plan):
        warnings.warn(
            f"{releases}. The result is right, but memory may run out: search with the same releases", stacklevel=3
        )
    shares = Shares(model, plan, ranks := Ranks(peers, plan.grid, device))
    local = model if ranks.replica.size == 1 else localising.localise(shares)
    shares.attach(Engine(local, plan.rank_plans[ranks.place.stage], ranks.data, device, overlap))
    if ranks.replica.size > 1:
        localising.show_whole(shares)
        ranks.share_random_state("wrapping the model")
    for share in shares.by_name.values():
        share.note_marks()
    return shares


def _check_everywhere(model: nn.Module, plan: Plan, peers: Peers, check: Callable[[], None]) -> None:
    problem = ""
    try:
        localising.check_match(model, plan)
        check()
    except ElixirError as error:
        problem = str(error)
    failed = peers.exchange(torch.tensor([bool(problem)], dtype=torch.uint8, device="cpu"), "wrapping the model")
    if failed.any():
        rank = int(failed.argmax())
        problem = peers.share_text(problem, rank, "wrapping the model")
        peers.close()
        raise ElixirError(problem if failed.all() else f"on rank {rank}, {problem}")
