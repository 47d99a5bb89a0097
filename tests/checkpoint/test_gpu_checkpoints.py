"""Saving, resuming, exporting and unwrapping on a GPU, by hand and through the integrations, under offloading plans."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from transformers import AutoModelForCausalLM, Trainer

import mesh_models
import models
import resumable
import test_lightning
from elixir_runtime import ElixirTrainer
from parity import mixed, placed, wrap
from ranks import on_ranks, run_ranks
from test_trainer import assert_same, curve, llama, trained, weights

pytestmark = pytest.mark.gpu


def assert_offloads_from_a_gpu(model):
    stats = model.memory_stats()
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert stats["pinned_bytes"] > 0 and stats["uploaded_weight_bytes"] > 0 and stats["offloaded_gradient_bytes"] > 0


@on_ranks(2)
def test_a_checkpoint_resumes_exactly(tmp_path):
    for placement, background in [("offloaded", False), ("streamed", True)]:
        options = {"placement": placement, "precision": "bf16", "dropout": 0.1}
        whole = resumable.TracedWorkload(**options).train(range(2))
        saving = whole.save(tmp_path / placement, background)
        whole.train(range(2, 4))
        if background:
            saving.result()
        rest = resumable.TracedWorkload(seed=1, **options)
        rest.load(tmp_path / placement)
        resumable.assert_same(rest.train(range(2, 4)).state(), whole.state())
        assert_offloads_from_a_gpu(rest.model)
        whole.model.close()
        rest.model.close()


@on_ranks(2)
def test_exporting_and_unwrapping(tmp_path):
    for number, make_plan in enumerate([placed(), mixed]):
        model, optimizer = wrap(mesh_models.llama, make_plan, models.tokens(), precision="bf16")
        model.forward_backward(models.tokens())
        optimizer.step()
        model.save_pretrained(tmp_path / f"export-{number}")
        if models.rank() == 0:
            model.module.save_pretrained(tmp_path / f"own-{number}")
        dist.barrier()
        assert_offloads_from_a_gpu(model)
        expected, held_bytes = dict(model.state_dict()), model.memory_stats()["held_device_bytes"]
        allocated_bytes = torch.cuda.memory_allocated()
        plain = model.unwrap()
        assert torch.cuda.memory_allocated() <= allocated_bytes - held_bytes
        assert all(tensor.is_cpu for tensor in (*plain.parameters(), *plain.buffers()))
        loaded = [AutoModelForCausalLM.from_pretrained(tmp_path / f"{name}-{number}") for name in ("export", "own")]
        for each in (plain, *loaded):
            resumable.assert_same(dict(each.state_dict()), expected)


@pytest.mark.parametrize("lora", [False, True])
@on_ranks(1)  # Accelerate wants a GPU for each rank.
def test_the_trainer_resumes_and_hands_its_model_on(tmp_path, lora):
    stock = trained(Trainer, tmp_path / "stock", llama(lora))
    trained(ElixirTrainer, tmp_path / "ours", llama(lora), save_strategy="steps", save_steps=2).elixir.close()
    ours = trained(ElixirTrainer, tmp_path / "rest", llama(lora), resume=str(tmp_path / "ours/checkpoint-2"))
    assert_offloads_from_a_gpu(ours.elixir)
    assert_same((curve(ours)[:4], weights(ours)), (curve(stock)[:4], weights(stock)))
    if lora:
        ours.model, stock.model = ours.model.merge_and_unload(), stock.model.merge_and_unload()
        assert type(ours.model.lm_head.weight) is torch.nn.Parameter and ours.model.lm_head.weight.is_cuda
    ours.save_model()
    dist.barrier()
    assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "rest").state_dict()), weights(stock))
    if not lora:
        assert_same(*(weights(trained(Trainer, tmp_path, each.model, max_steps=1)) for each in (ours, stock)))


def lightning_follows_ddp_and_resumes(tmp_path):
    expected = test_lightning.fit(DDPStrategy(), tmp_path / "ddp")
    test_lightning.assert_same(test_lightning.fit(test_lightning.offloaded(), tmp_path / "ours"), expected)
    strategy = test_lightning.offloaded()
    rest = test_lightning.fit(strategy, tmp_path / "rest", tmp_path / "ours/epoch=0.ckpt")
    test_lightning.assert_same(rest, {**expected, "losses": expected["losses"][5:]})
    assert_offloads_from_a_gpu(strategy.elixir)
    plain = strategy.elixir.unwrap()
    assert plain.device.type == "cpu"
    test_lightning.assert_same(dict(plain.state_dict()), expected["weights"])


def test_lightning_follows_ddp_and_resumes(tmp_path):
    run_ranks(2, lightning_follows_ddp_and_resumes, tmp_path)  # Lightning changes its ranks' environment.
