"""A diffusers training loop under ElixirAccelerator against the stock Accelerator, and diffusers' folders."""

import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator, init_empty_weights
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

import models
from elixir_planner import ElixirError
from elixir_runtime import ElixirAccelerator, ElixirModule, seed_all
from fine_tuning import with_least_memory
from parity import adamw, placed, thorough
from ranks import run_ranks
from test_accelerator import fresh
from test_trainer import assert_same

WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"


def build(name):
    import diffusers

    seed_all(0)
    if name == "vae":
        return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    if name == "dit":
        sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "sample_size": 8}
        return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=10)
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    sizes = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(8, cross_attention_dim=6, mid_block_type=None, **sizes, **blocks)


def add_lora(model):
    """Only some of diffusers' models take adapters themselves."""
    config = LoraConfig(r=2, target_modules=["to_q", "to_v"])
    if not hasattr(model, "add_adapter"):
        return get_peft_model(model, config)
    model.requires_grad_(False).add_adapter(config)
    return model


def loop(kind, name, lora, folder, resume=False, **options):
    from diffusers import DDPMScheduler, EMAModel

    accelerator, noising = fresh(kind, **options), DDPMScheduler(10)
    vae, model = build("vae").requires_grad_(False), add_lora(build(name)) if lora else build(name)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ema, loader = EMAModel(trained, decay=0.5), DataLoader(torch.randn(8, 3, 8, 8), batch_size=2)
    vae = accelerator.prepare_model(vae, evaluation_mode=True)
    model, optimizer, loader = accelerator.prepare(model, adamw(trained), loader)
    ema.to(accelerator.device)
    accelerator.register_for_checkpointing(ema)
    seed_all(models.rank())
    if resume:
        accelerator.load_state(folder)
        ema.to(accelerator.device)  # Accelerate loads such objects to the CPU.
    for epoch in range(int(resume), 2):
        losses = []
        for images in loader:
            latents = vae.encode(images).latent_dist.sample()
            noise, times = torch.randn_like(latents), torch.randint(10, (len(images),), device=latents.device)
            labels = (
                {"class_labels": times.flip(0)} if name == "dit" else {"encoder_hidden_states": images[:, 0, :, :6]}
            )
            loss = F.mse_loss(model(noising.add_noise(latents, noise, times), times, **labels).sample, noise)
            accelerator.backward(loss)
            losses += [loss.item(), accelerator.clip_grad_norm_(trained, 1.0).item()]
            optimizer.step()
            optimizer.zero_grad()
            ema.step(trained)
        if epoch == 0:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    return accelerator, vae, (losses, ema.shadow_params, dict(accelerator.get_state_dict(model)))


def follows_the_stock_loop(name, lora, folder):
    expected = loop(Accelerator, name, lora, folder / "stock")[2]
    (ours, vae, seen), least = with_least_memory(partial(loop, ElixirAccelerator, name, lora, folder / "ours"))
    assert_same(seen, expected)
    assert all(each.memory_stats()["uploaded_weight_bytes"] > 0 for each in (ours.elixir, ours.elixir_of(vae)))
    resumed = loop(ElixirAccelerator, name, lora, folder / "ours", True, device_memory=2 * least, solver="greedy")
    assert_same(resumed[2], expected)
    ours.elixir.save_pretrained(folder / "export", max_shard_size="20kB")
    if lora and name == "dit":
        loaded = PeftModel.from_pretrained(build(name), folder / "export")
    elif lora:
        loaded = build(name)
        loaded.load_lora_adapter(folder / "export", prefix=None, adapter_name="default", use_safetensors=True)
    else:
        loaded = type(ours.elixir.module).from_pretrained(folder / "export")
    assert_same(loaded.state_dict(), expected[2])


@pytest.mark.parametrize(
    ("name", "lora"), [("dit", False), thorough("dit", True), thorough("unet", False), thorough("unet", True)]
)
def test_the_tightest_plan_follows_the_stock_loop_resumes_and_exports(tmp_path, name, lora):
    run_ranks(2, follows_the_stock_loop, name, lora, tmp_path, timeout=280)


def empty_like(stored, folder):
    stored.save_pretrained(folder)
    with init_empty_weights():
        return type(stored).from_config(type(stored).load_config(folder))


def test_weights_come_from_a_pipelines_folder_and_lora_is_exported(tmp_path):
    stored, folder = build("unet"), tmp_path / "pipeline" / "unet"
    empty = add_lora(empty_like(stored, folder))
    (folder.parent / "model_index.json").write_text("{}")
    shutil.copy(folder / WEIGHTS_NAME, folder / "diffusion_pytorch_model.fp16.safetensors")
    plan = placed()(empty, (torch.randn(2, 4, 8, 8), torch.tensor([1, 2]), torch.randn(2, 3, 6)))
    with pytest.raises(ElixirError, match="holds a whole pipeline.*/unet"):
        ElixirModule(empty, plan, weights=folder.parent)
    model = ElixirModule(empty, plan, weights=folder)
    state = model.state_dict()
    base = {key.replace(".base_layer", ""): value for key, value in state.items() if "lora_" not in key}
    torch.testing.assert_close(base, dict(stored.state_dict()), rtol=0, atol=0)
    model.save_pretrained(tmp_path / "adapter")
    empty.save_lora_adapter(tmp_path / "own")
    for name in ("adapter", "own"):
        saved = load_file(tmp_path / name / "pytorch_lora_weights.safetensors")
        assert_same(saved, {key.replace(".default", ""): value for key, value in state.items() if "lora_" in key})


def test_a_vae_loads_from_a_file_with_the_old_names(tmp_path):
    empty, file = empty_like(stored := build("vae"), tmp_path), tmp_path / WEIGHTS_NAME
    save_file({key.replace(".to_k.", ".key."): value for key, value in load_file(file).items()}, file)
    model = ElixirModule(empty, placed()(empty, torch.randn(2, 3, 8, 8)), weights=tmp_path)
    torch.testing.assert_close(dict(model.state_dict()), dict(stored.state_dict()), rtol=0, atol=0)
    empty.save_pretrained(tmp_path / "own")
    assert_same(type(stored).from_pretrained(tmp_path / "own").state_dict(), stored.state_dict())
