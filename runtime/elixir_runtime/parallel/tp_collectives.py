"""The collectives of the tensor axes, as DTensor redistributions over a DeviceMesh for each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard

from elixir_planner.parallel.tp.redistribute import TensorCollectives
from elixir_planner.plan.mesh import Cuts
from elixir_runtime.comm.mesh_groups import MeshGroups
from elixir_runtime.engine.lazy_tensor import LazyTensor
from elixir_runtime.utils.rng import draw_seed, seeded


class MeshCollectives(TensorCollectives):
    def __init__(self, ranks: MeshGroups, is_in_pass: Callable[[], bool] = lambda: True) -> None:
        super().__init__(ranks.grid.tensor, (ranks.place.row, ranks.place.column))
        self._ranks, self._device, self._comm, self._is_in_pass = ranks, ranks.device, ranks.axes, is_in_pass
        self._meshes = [DeviceMesh.from_group(comm.group, ranks.device.type) for comm in ranks.axes if comm.size > 1]

    def _full(self, tensor: torch.Tensor, axis: int, placement: Placement) -> torch.Tensor:
        local = (
            tensor.clone(memory_format=torch.contiguous_format) if type(tensor) is LazyTensor else tensor.contiguous()
        )
        with self._comm[axis].reporting("exchanging the parts of a split tensor"):
            return DTensor.from_local(local, self._meshes[axis], [placement], run_check=False).full_tensor()

    def all_reduce(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return self._full(tensor, axis, Partial())

    def all_gather(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        if not self._is_in_pass():  # Logging on one rank alone must not pair up with the others' next collective.
            self._ranks.barrier("reading a split tensor", tensor_only=True)
        return self._full(tensor.unsqueeze(0), axis, Shard(0))

    @contextmanager
    def own_randomness(self, cuts: Cuts) -> Iterator[None]:
        """The seed comes from the shared generator, which so stays in step, and which a checkpoint replays."""
        row, column = (place if cut else 0 for place, cut in zip(self.places, cuts, strict=True))
        with seeded(draw_seed() + row * self.sizes[1] + column, self._device):
            yield
