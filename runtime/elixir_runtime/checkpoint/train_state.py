"""The parts of a running job that a checkpoint is taken from and loaded into."""

from typing import NamedTuple

from torch.optim import Optimizer

from elixir_runtime.engine.param_map import ParamMap
from elixir_runtime.memory.flat_param import ParamSlot
from elixir_runtime.optim.grad_scaler import LossScale
from elixir_runtime.optim.state import ShardedState
from elixir_runtime.optim.state_view import StateView


class OptimizerState(NamedTuple):
    plain: Optimizer  # The user's own, which has the parameter groups.
    view: StateView
    members: list[list[ParamSlot]]  # This rank's trainable parameters in each group.

    @property
    def sharded(self) -> ShardedState:
        return self.view.state

    @property
    def slots(self) -> list[ParamSlot]:
        return [slot for slots in self.members for slot in slots]


class TrainState(NamedTuple):
    param_map: ParamMap
    loss_scale: LossScale
    optimizer: OptimizerState | None
