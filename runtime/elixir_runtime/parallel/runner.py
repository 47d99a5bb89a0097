"""Runs a batch in the plan's micro-batches: through the pipeline if there is one, else one after the other."""

import weakref
from typing import Any

import torch
from torch import nn

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.microbatch import microbatches_of
from elixir_planner.utils.torch_compat import in_backward
from elixir_runtime.engine.param_map import ParamMap

from .microbatch import RunForward, accumulate


class Runner:
    def __init__(self, param_map: ParamMap) -> None:
        self._param_map, self._pipeline = param_map, None
        own = weakref.proxy(param_map)
        param_map.ranks.on_other_seeds = lambda: own.compare_copies()
        if param_map.plan.grid.stages > 1:
            from .pipeline import Pipeline  # torch.distributed.pipelining is slow to import.

            self._pipeline = Pipeline(param_map)

    def run(self, model: Any, batch: Any, run_forward: RunForward, loss_scale: float) -> torch.Tensor:
        """`model` has the `backward` and `no_sync` of an ElixirModule."""
        self._param_map.ranks.barrier("in forward_backward()", batch)
        batches = microbatches_of(batch, self._param_map.plan.microbatches)
        if self._pipeline is None:
            return accumulate(model, batches, run_forward)
        return self._pipeline.run(batches, run_forward, loss_scale)

    def before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """A hook for a model that several ranks share."""
        if self._pipeline is None:
            if not in_backward():
                self._param_map.ranks.barrier("calling the model", (args, kwargs))
        elif not self._pipeline.runner.is_running:
            raise ElixirError(
                "this model is cut into pipeline stages, so it cannot be called. "
                "Use model.forward_backward(inp), which under torch.no_grad() only gives the loss"
            )

    def close(self) -> None:
        if self._pipeline:
            self._pipeline.close()
