"""Takes the micro-batches of a Trainer's step through each block together, as `train_step` does.

The Trainer fetches all of a step's batches, and then calls `training_step` for each. The first call runs them all, and
the later ones only return their losses.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from elixir_planner.errors import ElixirError
from elixir_planner.utils.state.code import functions_in, names_in
from elixir_runtime.api.module import ElixirModule
from elixir_runtime.integrations.handle import Handle

# Their steps keep nothing from one micro-batch to the next but metrics.
_KNOWN_PACKAGES = ("transformers.", "elixir_runtime.")
_KNOWN_CLASSES = ("trl.trainer.sft_trainer.SFTTrainer", "trl.trainer.dpo_trainer.DPOTrainer")
_LOSS_METHODS = {"compute_loss", "compute_loss_context_manager", "_compute_loss", "_prepare_inputs", "_prepare_input"}
# The Trainer's loop changes the first two between micro-batches, and a group puts the third off.
_NEEDING_THE_LOOP = {"sync_gradients", "num_input_tokens_seen", "backward"}


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


class GroupingTrainer(Trainer):
    _batches: tuple[Any, ...] = ()  # Those of the step that is about to start.
    _losses: tuple[torch.Tensor, ...] = ()  # Of those that have run ahead of their call.

    @property
    @abstractmethod
    def elixir(self) -> ElixirModule: ...

    def _users_namespaces(self) -> list[Mapping[str, Any]]:
        """What the instance and the subclasses define."""
        names = ((kind, _full_name(kind)) for kind in type(self).__mro__)
        others = [kind for kind, name in names if not name.startswith(_KNOWN_PACKAGES) and name not in _KNOWN_CLASSES]
        return [vars(owner) for owner in (self, *others)]

    def _overridden(self) -> set[str]:
        return {name for namespace in self._users_namespaces() for name in namespace}

    def _named_by_the_loss(self) -> set[str]:
        """The attributes that the user's loss code mentions, itself or in the other methods that it calls."""
        namespaces, pending = self._users_namespaces(), {*_LOSS_METHODS, "compute_loss_func"}
        named = set(pending)
        while pending:
            name = pending.pop()
            for member in (namespace[name] for namespace in namespaces if name in namespace):
                for function in functions_in(member.__func__ if isinstance(member, MethodType) else member):
                    names = names_in(function.__code__)
                    pending |= (names.attributes | names.strings) - named
                    named |= pending
        return named

    def _may_group(self) -> bool:
        """Not if the user's code runs between two micro-batches, since it may look at the model or change it."""
        hooks = (getattr(type(callback), "on_substep_end", None) for callback in self.callback_handler.callbacks)
        is_watched = any(hook not in (None, TrainerCallback.on_substep_end) for hook in hooks)
        if self.args.gradient_accumulation_steps == 1 or is_watched or "training_step" in self._overridden():
            return False
        return _NEEDING_THE_LOOP.isdisjoint(self._named_by_the_loss())

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, count = super().get_batch_samples(*args, **kwargs)
        self._batches, self._losses = tuple(batches), ()
        return batches, count

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        batches, self._batches = self._batches, ()
        if batches and inputs is batches[0] and self.elixir.plan.group_size > 1 and self._may_group():
            self._losses = tuple(self._run_together(model, batches, num_items_in_batch))
        if not self._losses:
            return super().training_step(model, inputs, num_items_in_batch)
        loss, self._losses = self._losses[0], self._losses[1:]
        return loss

    def _metrics_rewinder(self) -> Callable[[], None]:
        """What sets the metrics that TRL's steps add up back to what they are now."""
        if not any(_full_name(kind) in _KNOWN_CLASSES for kind in type(self).__mro__):
            return lambda: None
        trainer: Any = self
        tokens, metrics = trainer._total_train_tokens, trainer._metrics["train"]
        copies = {name: list(values) for name, values in metrics.items()}

        def rewind() -> None:
            trainer._total_train_tokens = tokens
            metrics.clear()
            metrics.update(copies)

        return rewind

    def _run_together(self, model: Any, batches: tuple[Any, ...], count: Any) -> list[torch.Tensor]:
        step, held = super().training_step, list[torch.Tensor]()
        rewinders: list[Callable[[], None]] = []  # One from the start of each micro-batch that has started.

        def forward(numbered: tuple[int, Any]) -> torch.Tensor:
            number, batch = numbered
            if number < len(rewinders):  # Its group was undone.
                rewinders[number]()
            rewinders[number:] = [self._metrics_rewinder()]
            step(model, batch, count)
            if len(held) > 1:
                raise ElixirError(
                    "compute_loss calls accelerator.backward() through code outside the Trainer's class, and a group "
                    "of micro-batches would put that call off. Make the call in a method of the Trainer"
                )
            return held.pop()

        code = [self.compute_loss_func, *(getattr(self, name) for name in sorted(_LOSS_METHODS & self._overridden()))]
        model.train()  # The step makes both calls too, where they would count as a change of state.
        if callable(train := getattr(self.optimizer, "train", None)):
            train()
        self.accelerator.held_losses = held
        try:
            return Handle(self.elixir).accumulate(list(enumerate(batches)), forward, code)
        finally:
            self.accelerator.held_losses = None
