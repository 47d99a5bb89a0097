"""The Trainer's checkpoints, out of the shards and into them.

Each is a folder that `from_pretrained` can load. Beside that it holds a sharded checkpoint with the masters and the
optimizer state. With PEFT that would repeat the frozen base each time, so the Trainer's own small files are used.
"""

import shutil
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from elixir_planner.errors import ElixirError
from elixir_runtime.api.checkpoint import load_checkpoint, save_checkpoint
from elixir_runtime.api.module import ElixirModule
from elixir_runtime.checkpoint.hf.peft import base_of
from elixir_runtime.integrations.handle import Handle
from elixir_runtime.integrations.stock_scaler import read_scaler
from elixir_runtime.utils.overrides import Override
from elixir_runtime.utils.torch_compat import incompatible_keys

STATE_FOLDER = "elixir"
PROMPT_ENCODER_NAME = "prompt_encoder.safetensors"
LOSS_SCALE_NAME = "loss_scale.pt"


class SavingTrainer(Trainer):
    _export_dtype: torch.dtype | None  # The model's own, from before the plan cast it.

    @property
    def elixir(self) -> ElixirModule:
        raise NotImplementedError

    def _is_plain(self) -> bool:
        """Whether `model` was unwrapped, merged or replaced since it was wrapped, and holds its own weights."""
        raise NotImplementedError

    def _wrapped(self) -> ElixirModule:
        raise NotImplementedError

    @property
    def _is_peft(self) -> bool:
        return base_of(self.model) is not self.model

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            # The Trainer would take the newest folder even if a kill cut it short. Its state is written last.
            found = Path(self.args.output_dir).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}")
            steps = {path.parent.name.partition("-")[2]: path.parent for path in found if path.stat().st_size}
            if newest := max(filter(str.isdigit, steps), key=int, default=None):
                resume_from_checkpoint = str(steps[newest])
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls this."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir)
        if self._is_plain():
            super().save_model(str(folder), _internal_call)
            return
        self._wrapped().save_pretrained(folder, dtype=self._export_dtype)
        if _internal_call and self._is_peft:
            self._save_prompt_encoders(folder)
        if self.args.should_save:
            is_checkpoint = _internal_call and folder.name.startswith(PREFIX_CHECKPOINT_DIR)
            if is_checkpoint and (self._is_peft or self.args.save_only_model) and (folder / STATE_FOLDER).is_dir():
                shutil.rmtree(folder / STATE_FOLDER)  # An earlier run's, which would be loaded in place of the export.
            if self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
            elif (tokenizer := getattr(self.data_collator, "tokenizer", None)) is not None:
                tokenizer.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_prompt_encoders(self, folder: Path) -> None:
        """PEFT saves only what a prompt encoder computes, from which training could not go on."""
        state = Handle(self.elixir).read_weights("prompt_encoder.", "saving the prompt encoder")
        if state and self.args.should_save:
            save_file({name: values.contiguous() for name, values in state.items()}, folder / PROMPT_ENCODER_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        states = {SCHEDULER_NAME: self.lr_scheduler.state_dict()}
        if self._is_peft:
            states[OPTIMIZER_NAME] = self.optimizer.state_dict()
            if scale := Handle(self.elixir).loss_scale.state_dict():
                states[LOSS_SCALE_NAME] = scale
        else:
            save_checkpoint(Path(output_dir, STATE_FOLDER), self.elixir, self.optimizer)
        if self.args.should_save:
            Path(output_dir, OPTIMIZER_NAME).unlink(missing_ok=True)  # An earlier run's.
            for name, state in states.items():
                torch.save(state, Path(output_dir, name))

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # The Trainer's state comes next, and marks the checkpoint as complete.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """A sharded checkpoint is loaded later, in one go with the optimizer."""
        if not _shards_in(resume_from_checkpoint):
            self._load_export(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if folder := _shards_in(checkpoint):
            load_checkpoint(folder, self.elixir, self.optimizer)
        elif (path := Path(checkpoint, OPTIMIZER_NAME)).is_file():
            # The Trainer would put all of it on the device.
            self.optimizer.load_state_dict(torch.load(path, "cpu", weights_only=True, mmap=True))
        if (path := Path(checkpoint, SCHEDULER_NAME)).is_file():
            self.lr_scheduler.load_state_dict(torch.load(path, weights_only=True))

    def _load_scaler(self, checkpoint: str) -> None:
        scale, path = Handle(self.elixir).loss_scale, Path(checkpoint, LOSS_SCALE_NAME)
        if scale.enabled and not _shards_in(checkpoint):
            scale.load_state_dict(torch.load(path, weights_only=True) if path.is_file() else read_scaler(checkpoint))

    def _load_best_model(self) -> None:
        if folder := _shards_in(self.state.best_model_checkpoint):
            load_checkpoint(folder, self.elixir)
        else:
            self._load_export(self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()  # Rank 0 goes on to delete checkpoints.

    def _load_export(self, folder: str) -> None:
        handle, doing = Handle(self._wrapped()), f"loading weights from {folder}"
        if self._is_peft:
            with handle.errors_on_all_ranks(doing):
                state = _read_adapters(self.model, Path(folder))
            self.elixir.load_state_dict(state, strict=False)
        else:
            handle.load_pretrained(folder, doing)


def _shards_in(checkpoint: str) -> Path | None:
    """The sharded checkpoint, unless there is none or the stock Trainer has saved over it."""
    folder, plain = Path(checkpoint, STATE_FOLDER), Path(checkpoint, OPTIMIZER_NAME)
    if not (folder.exists() and plain.exists()):
        return folder if folder.exists() else None
    older, newer = sorted((plain, folder), key=lambda path: path.stat().st_mtime_ns)
    warnings.warn(
        f"two runs have saved into {checkpoint}. The one that wrote {newer.name} is loaded, since that is newer than "
        f"{older.name}. If a copy has changed their times, delete the one that is out of date",
        stacklevel=2,
    )
    return folder if newer == folder else None


def _read_adapters(model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """The saved values under the model's own keys. PEFT knows those, but its copy would round the masters."""
    from peft import set_peft_model_state_dict

    found: dict[str, torch.Tensor] = {}
    keys = model.state_dict(keep_vars=True).keys()

    def take(prefix: str, _: nn.Module, load: Any, state: dict[str, torch.Tensor], *__: Any, **___: Any) -> Any:
        found.update({prefix + key: value for key, value in state.items()})
        return incompatible_keys([], [])

    with ExitStack() as undo:
        for name, module in model.named_modules():  # Prompt methods load into their encoder's parts.
            if module is model or name.startswith("prompt_encoder."):
                undo.callback(Override(module, "load_state_dict", partial(take, name and f"{name}.")).remove)
        for name, config in model.peft_config.items():
            path = (folder if name == "default" else folder / name) / ADAPTER_SAFE_WEIGHTS_NAME
            if not path.is_file():
                raise ElixirError(f"there is no {path}. Resume from a checkpoint of a run with this adapter")
            set_peft_model_state_dict(model, saved := load_file(path), name)
            if config.is_prompt_learning:
                for key in saved.keys() - keys:
                    found.pop(key, None)
    if (path := folder / PROMPT_ENCODER_NAME).is_file():
        found.update(load_file(path))
    if unknown := found.keys() - keys:
        raise ElixirError(f"the adapter in {folder} has {min(unknown)}, which this model lacks. Use the same config")
    return found
