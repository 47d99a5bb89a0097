"""One step of the user's optimizer, applied to flat pieces of parameters that have the same options and history."""

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe.adam_variants import AdamVariant
from elixir_planner.modeling.optimizer_probe.copies import Options, StateLayout, build, run_step
from elixir_runtime.memory import master_weights
from elixir_runtime.optim.kernels.args import Operands
from elixir_runtime.utils.env import gpu_device

from .kernels import adam, adam_torch

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class Rule:
    """Takes the state from `before` to `after`.

    The options and the attributes must be snapshots, since a scheduler may move on while the update is still under way.
    """

    def __init__(
        self,
        kind: type[torch.optim.Optimizer],
        defaults: Options,
        options: Options,
        before: StateLayout,
        after: StateLayout,
        attributes: Options | None = None,
        variant: AdamVariant | None = None,
    ) -> None:
        self._kind, self._defaults, self._options, self.before, self.after = kind, defaults, options, before, after
        self._attributes = attributes or {}
        self.state_count = max(len(before.keys), len(after.keys))
        self._hyper, self._variant = None, variant
        if variant:
            hyper = adam.hyperparameters(variant.torch_options(options), float(after.scalars["step"]))
            self._hyper = hyper._replace(grid=variant.cpu_grid) if gpu_device().type == "cpu" else hyper
        elif adam.covers(kind, options, before):
            self._hyper = adam.hyperparameters(options, float(after.scalars["step"]))

    def apply(self, operands: Operands, factor: torch.Tensor, scratch_numel: int, threads: int = 1) -> None:
        """`factor` multiplies the gradient. Temporaries stay within `scratch_numel` elements each."""
        weights = operands.weights
        if self._hyper and (kernel := adam.find_kernel(weights.device, weights.dtype, bool(operands.scales))):
            kernel(self._moments_only(operands), self._hyper, factor, threads)
        elif self._hyper and self._variant:
            for tile in self._moments_only(operands).tiles(scratch_numel):
                adam_torch.run(tile, self._hyper, factor)
        else:
            operands.check(self.state_count)  # torch's fused kernels trust their arguments too.
            for tile in operands.tiles(scratch_numel):
                self._apply_with_torch(tile, factor)

    def has_parts(self, operands: Operands) -> bool:
        """Whether `apply_part` for the weights, and later for the moments, has the result of `apply`."""
        return self._hyper is not None and adam.runs_in_parts(operands, self._hyper)

    def apply_part(self, operands: Operands, factor: torch.Tensor, threads: int, part: adam.Part) -> None:
        assert self._hyper is not None
        if part == adam.Part.MOMENTS:
            threads -= threads // 8  # Backward's launches need a core meanwhile, and memory limits so many anyway.
        adam.run_part(self._moments_only(operands), self._hyper, factor, threads, part)

    def _moments_only(self, operands: Operands) -> Operands:
        """The user may have put other tensors into the state, or loaded the two in another order."""
        keys = self._variant.keys if self._variant else adam.KEYS
        if self.after.keys == keys:
            return operands
        return operands._replace(state=tuple(operands.state[self.after.keys.index(key)] for key in keys))

    def _apply_with_torch(self, tile: Operands, factor: torch.Tensor) -> None:
        master = master_weights.join(tile.weights, tile.remainder).detach()
        master.grad = tile.grad.to(master.dtype, copy=True).mul_(factor)
        fused = self._kind in _FUSED and master.is_floating_point()
        optimizer = build(self._kind, self._defaults, [{**self._options, "params": [master]}], self._attributes)
        if fused:
            optimizer.param_groups[0].update(fused=True, foreach=None)
        if self.before:  # On the first step the optimizer makes its own state, which need not be zeros.
            optimizer.state[master] = state = self.before.copied_scalars()
            for key, value in state.items():
                if fused and key == "step":
                    state[key] = torch.full((), float(value), dtype=torch.float32, device=master.device)
                elif isinstance(value, torch.Tensor) and value.dim():
                    state[key] = value.to(master.device, non_blocking=True)
            state.update(zip(self.before.keys, tile.state, strict=False))
        run_step(optimizer)
        self._store_state(optimizer.state[master], tile, master)
        if tile.remainder is not None:
            master_weights.split(master, tile.weights, tile.remainder)
        elif master.data_ptr() != tile.weights.data_ptr():  # The step has assigned `.data`.
            tile.weights.copy_(master)

    def _store_state(self, state: dict[str, torch.Tensor], tile: Operands, master: torch.Tensor) -> None:
        if state.keys() != {*self.after.keys, *self.after.scalars}:
            raise ElixirError(
                f"{self._kind.__name__} cannot be sharded: it kept {[*state]} for a slice of {len(master)} elements, "
                "and other state in a trial of the same step. Make its state depend only on the steps that it has taken"
            )
        moved = [(home, state[key]) for key, home in zip(self.after.keys, tile.state, strict=False)]
        moved = [(home, value) for home, value in moved if value is not home]
        homes = {home.data_ptr() for home, _ in moved}  # A value may lie where another is about to be written.
        for home, value in [(home, v.clone() if v.data_ptr() in homes else v) for home, v in moved]:
            home.copy_(value)
