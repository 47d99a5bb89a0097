"""ElixirStrategy against Lightning's DDP strategy."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import models
from elixir_planner import ElixirError
from elixir_runtime import ElixirStrategy, gpu_device, seed_all
from elixir_runtime.verify.check import from_every_rank
from parity import adamw, least_bytes, placed, world
from ranks import run_ranks


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.stack, self.mean, self.losses = models.Stack(), MeanMetric(), []

    def forward(self, x):
        return self.stack(x)

    def training_step(self, batch, batch_idx):
        loss = self(batch)
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.mean.update(self(batch))
        self.log("val_loss", self.mean)

    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Launched(LightningEnvironment):
    """The ranks are running already, and may share one GPU."""

    def local_rank(self):
        return models.rank()


def loader(step=0):
    return DataLoader(torch.randn(40, 32, generator=torch.Generator().manual_seed(step)), batch_size=4)


def make(strategy, folder, **options):
    if world() > 1:
        strategy.parallel_devices, strategy.cluster_environment = [gpu_device()] * world(), Launched()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 2, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2, **quiet, **options}
    checkpoints = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    seed_all(0)
    return lightning.Trainer(strategy=strategy, devices=1, callbacks=[checkpoints], **options), Model()


def fit(strategy, folder, ckpt_path=None, **options):
    trainer, model = make(strategy, folder, **options)
    trainer.fit(model, loader(), loader(1), ckpt_path=ckpt_path)
    seen = {"losses": model.losses, "validated": trainer.validate(model, loader(2), verbose=False)}
    return {**seen, "weights": dict(trainer.strategy.lightning_module_state_dict())}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, check_device=False)


def offloaded(**options):
    return ElixirStrategy(placed()(Model(), models.features(rows=4), **options))


def follows_ddp(folder):
    expected = fit(DDPStrategy(), folder / "ddp")
    budget = least_bytes(Model(), models.features(rows=4), 2, accumulation=2, solver="greedy")
    strategy = ElixirStrategy(device_memory=budget + 4096, solver="greedy")  # Lightning's step holds a little more.
    assert_same(fit(strategy, folder / "elixir"), expected)
    assert any(chunk.placement.offloads for chunk in strategy.elixir.plan.chunks)

    # Each strategy resumes from the other's checkpoint.
    expected["losses"] = expected["losses"][5:]
    assert_same(fit(offloaded(), folder / "a", folder / "ddp/epoch=0.ckpt"), expected)
    assert_same(fit(DDPStrategy(), folder / "b", folder / "elixir/epoch=0.ckpt"), expected)
    assert_same(Model.load_from_checkpoint(folder / "elixir/epoch=1.ckpt").state_dict(), expected["weights"])

    # Tensor ranks both load every batch.
    trainer, model = make(ElixirStrategy(tensor=2, solver="greedy"), folder / "tensor", max_epochs=1)
    trainer.fit(model, loader())
    assert len(model.losses) == 10 and from_every_rank(model.losses) == [model.losses] * 2
    assert_same(Model.load_from_checkpoint(folder / "tensor/epoch=0.ckpt").state_dict(), trainer.model.state_dict())


def test_two_ranks_follow_ddp_and_share_its_checkpoints(tmp_path):
    run_ranks(2, follows_ddp, tmp_path)


def other_settings(folder):
    for number, options in enumerate([{"gradient_clip_val": None}, {"gradient_clip_algorithm": "value"}]):
        options = {"max_epochs": 1, "gradient_clip_val": 0.05, **options}
        assert_same(
            fit(offloaded(), folder / f"a{number}", **options), fit(DDPStrategy(), folder / f"b{number}", **options)
        )

    trainer, model = make(ElixirStrategy(solver="greedy"), folder / "c")
    before = trainer.validate(model, loader(), verbose=False)[0]["val_loss"]
    trainer.fit(model, loader())
    assert trainer.validate(model, loader(), verbose=False)[0]["val_loss"] < before
    assert len(trainer.predict(model, loader())) == 10
    assert model.device == gpu_device()

    for precision, name in [("bf16-mixed", "bf16"), ("16-true", "fp16")]:
        whole = fit(strategy := ElixirStrategy(solver="greedy"), folder / name, precision=precision)
        assert strategy.elixir.plan.precision == name and whole["losses"][-1] < whole["losses"][0] / 2
        resumed = ElixirStrategy(strategy.elixir.plan)
        rest = fit(resumed, folder / f"{name}-rest", folder / name / "epoch=0.ckpt", precision=precision)
        assert_same(rest["weights"], whole["weights"])
        assert resumed.elixir._runtime.loss_scale == strategy.elixir._runtime.loss_scale


@pytest.mark.thorough
def test_clipping_validating_first_and_precisions(tmp_path):
    run_ranks(1, other_settings, tmp_path)


def refusals(folder):
    with pytest.raises(ElixirError, match="DoublePrecision"):
        make(ElixirStrategy(), folder, precision="64-true")
    with pytest.raises(ElixirError, match="cannot be used with pipeline="):
        ElixirStrategy(pipeline="auto")
    with pytest.raises(ElixirError, match="no option device_memry"):
        ElixirStrategy(device_memry="1GiB")
    for strategy, options, name in [
        (ElixirStrategy(), {"sync_batchnorm": True}, "sync_batchnorm"),
        (offloaded(), {"precision": "bf16-mixed"}, 'precision="bf16"'),
        (ElixirStrategy(), {"gradient_clip_val": None, "accumulate_grad_batches": 1}, "manual optimization"),
    ]:
        trainer, model = make(strategy, folder, **options)
        model.automatic_optimization = name != "manual optimization"
        with pytest.raises(ElixirError, match=name):
            trainer.fit(model, loader())


def test_refusals(tmp_path):
    run_ranks(1, refusals, tmp_path)


def takes_the_stock_loss_scale(folder):
    fit(DDPStrategy(), folder, max_epochs=1)
    saved = torch.load(path := folder / "epoch=0.ckpt", weights_only=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)  # Lightning has one only on a GPU.
    torch.save(saved | {"MixedPrecision": scaler.state_dict()}, path)
    fit(strategy := offloaded(precision="fp16"), folder, path, precision="16-true")
    assert strategy.elixir._runtime.loss_scale.scale == 64


@pytest.mark.thorough
def test_a_stock_checkpoint_gives_its_loss_scale(tmp_path):
    run_ranks(1, takes_the_stock_loss_scale, tmp_path)
