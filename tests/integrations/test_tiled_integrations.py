"""Token tiles under the Trainer and Lightning, in training and in evaluation."""

import lightning
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from transformers import Trainer

import models
from elixir_planner import InfeasibleError
from elixir_runtime import ElixirStrategy, ElixirTrainer, seed_all
from parity import adamw
from ranks import on_ranks
from test_trainer import arguments, assert_same, curve, make, pad, rows, weights
from tile_counts import Counted

TILED = {"tile": True, "solver": "greedy"}


@on_ranks(1)
def test_the_trainer(tmp_path):
    options = {"max_steps": 2, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    seen = []
    with Counted() as counted:
        for kind, keywords in ((Trainer, None), (ElixirTrainer, TILED)):
            trainer = make(kind, tmp_path, keywords=keywords, **options)
            trainer.train()
            seen.append((curve(trainer), weights(trainer), trainer.predict(rows()[:7]).predictions))
    assert_same(*seen)
    assert counted.losses == 4 + 3 and counted.parts


class Writer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = models.llama(num_hidden_layers=1)

    def training_step(self, ids):
        return self.llama(ids, labels=ids).loss

    def validation_step(self, ids):
        output = self.llama(ids, labels=ids)
        self.log_dict({"loss": output.loss, "largest": output.logits.amax()})

    def configure_optimizers(self):
        return adamw(self.parameters())


@pytest.mark.thorough
@on_ranks(1)
def test_lightning():
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
    }
    data, seen = DataLoader(models.tokens(rows=8)["input_ids"], batch_size=4), []
    with Counted() as counted:
        for strategy in (DDPStrategy(), ElixirStrategy(**TILED)):
            seed_all(0)
            trainer = lightning.Trainer(strategy=strategy, devices=1, max_epochs=1, num_sanity_val_steps=0, **quiet)
            trainer.fit(model := Writer(), data)
            seen.append((trainer.validate(model, data, verbose=False), trainer.strategy.lightning_module_state_dict()))
    assert_same(*seen)
    assert counted.losses == 2 + 2


@pytest.mark.thorough
@pytest.mark.parametrize("compile", [False, True])
def test_an_evaluation_gets_room_for_tiles_and_not_for_all_logits(tmp_path, compile):
    def least(**options):
        model, data = models.llama(vocab_size=8192, num_hidden_layers=1), [{"input_ids": torch.ones(512).long()}] * 32
        args = arguments(tmp_path, per_device_train_batch_size=32, per_device_eval_batch_size=32, **options)
        searched = {"device_memory": 1, "solver": "greedy", "hardware": "cpu"}  # A GPU's reserve would blur the bound.
        trainer = ElixirTrainer(model, args, pad, data, data, compile=compile, **searched)
        with pytest.raises(InfeasibleError) as refusal:
            _ = trainer.elixir
        return refusal.value.min_device_bytes

    assert least(eval_strategy="epoch") == least() < 32 * 512 * 8192 * 4
