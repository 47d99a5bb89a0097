"""The jobs on which predictions are checked. `fitted` marks those that the cost model was tuned on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from workloads import WORKLOADS, Batch, Classifier, Llama

META, HOST = torch.device("meta"), torch.device("cpu")
Built = tuple[nn.Module, Batch]


@dataclass(frozen=True)
class Job:
    build: Callable[[], Built]
    budget: str  # "least" is the smallest that the search accepts.
    fitted: bool = False
    compile: bool = False
    accumulation: int = 1  # Above 1, the job runs through `train_step`.


def _workload(name: str, **changes: int) -> Callable[[], Built]:
    model = replace(WORKLOADS[name].model, **changes)
    device, dtype = (META, torch.bfloat16) if isinstance(model, Llama) else (HOST, torch.float32)
    return lambda: (model.build(device, dtype), model.batch(HOST))


def _transformer(name: str, vocabulary: int, shape: tuple[int, int], **sizes: Any) -> Callable[[], Built]:
    def build() -> Built:
        import transformers

        kind, tokens = getattr(transformers, name), torch.randint(1, vocabulary, shape)
        with META:
            model = kind(kind.config_class(vocab_size=vocabulary, use_cache=False, **sizes))
        return model.train(), {"input_ids": tokens, "labels": tokens}

    return build


def _vit(batch_size: int, **sizes: Any) -> Built:
    from transformers import ViTConfig, ViTForImageClassification

    with META:
        model = ViTForImageClassification(ViTConfig(num_labels=1000, **sizes))
    images = torch.randn(batch_size, 3, 224, 224, dtype=torch.bfloat16)
    return model.train(), {"pixel_values": images, "labels": torch.randint(1000, (batch_size,))}


def _torchvision(name: str, batch_size: int, device: torch.device = META) -> Built:
    from torchvision.models import get_model

    with device:
        model = Classifier(get_model(name).to(memory_format=torch.channels_last))
    images = torch.randn(batch_size, 224, 224, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    return model, {"images": images, "labels": torch.randint(1000, (batch_size,))}


def _lora() -> Built:
    from peft import LoraConfig, get_peft_model

    base, batch = _workload("large")()
    return get_peft_model(base, LoraConfig(r=16, target_modules=["q_proj", "v_proj"])), batch


_GPT2 = _transformer("GPT2LMHeadModel", 50257, (8, 1024), n_embd=3072, n_layer=32, n_head=24)
_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_BERT = _transformer("BertForMaskedLM", 30522, (64, 512), **_LARGE)
_T5_SIZES = {"d_model": 1024, "d_ff": 4096, "num_layers": 24, "num_heads": 16, "decoder_start_token_id": 0}
_T5 = _transformer("T5ForConditionalGeneration", 32128, (32, 512), **_T5_SIZES)
_OPT_SIZES = {"hidden_size": 2048, "ffn_dim": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
_OPT = _transformer("OPTForCausalLM", 50272, (8, 2048), **_OPT_SIZES)
_GPT2_XL = _transformer("GPT2LMHeadModel", 50257, (16, 1024), n_embd=1600, n_layer=48, n_head=25)
_QWEN_SIZES = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12}
_QWEN = _transformer(
    "Qwen2ForCausalLM", 151_936, (4, 2048), num_key_value_heads=2, tie_word_embeddings=True, **_QWEN_SIZES
)
_HUGE = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
_BLOOM = _transformer("BloomForCausalLM", 250_880, (4, 1024), hidden_size=2048, n_layer=24, n_head=16)
_PYTHIA_SIZES = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 32, "num_attention_heads": 32}
_PYTHIA = _transformer("GPTNeoXForCausalLM", 50304, (8, 2048), **_PYTHIA_SIZES)
_MIXTRAL_SIZES = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
_MIXTRAL = _transformer("MixtralForCausalLM", 32000, (4, 2048), **_MIXTRAL_SIZES)
_GEMMA = _transformer("Gemma2ForCausalLM", 256_000, (2, 2048))
_BART = _transformer("BartForConditionalGeneration", 50265, (32, 512))
_PHI = _transformer("Phi3ForCausalLM", 32064, (4, 2048))
_OLMO_SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 16}
_OLMO = _transformer("Olmo2ForCausalLM", 100_352, (4, 4096), **_OLMO_SIZES)
_QWEN3_SIZES = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
_QWEN3 = _transformer("Qwen3ForCausalLM", 151_936, (4, 2048), num_key_value_heads=8, **_QWEN3_SIZES)
_STABLELM = _transformer("StableLmForCausalLM", 50304, (4, 2048))

JOBS = {
    "fits": Job(_workload("fits"), "76GiB", fitted=True),
    "capped": Job(_workload("capped"), "24GiB", fitted=True),
    "streamed": Job(_workload("streamed"), "8GiB", fitted=True),
    "large": Job(_workload("large"), "76GiB", fitted=True),
    "gpt2-3072x32": Job(_GPT2, "40GiB", fitted=True),
    "bert-large": Job(_BERT, "76GiB", fitted=True),
    "t5-large": Job(_T5, "24GiB", fitted=True),
    "resnet50": Job(_workload("resnet50"), "76GiB", fitted=True),
    "fits-least": Job(_workload("fits"), "least", fitted=True),
    "vit-large": Job(partial(_vit, 128, **_LARGE), "16GiB", fitted=True),
    "lora-6.7b": Job(_lora, "16GiB", fitted=True),
    "opt-1.3b": Job(_OPT, "24GiB", fitted=True),
    "resnet152": Job(partial(_torchvision, "resnet152", 256), "12GiB", fitted=True),
    "bert-large-least": Job(_BERT, "least", fitted=True),
    "vit-huge": Job(partial(_vit, 128, patch_size=14, **_HUGE), "20GiB", fitted=True),
    "gpt2-xl": Job(_GPT2_XL, "24GiB"),
    "qwen2-1.5b": Job(_QWEN, "32GiB"),
    "wide-resnet101": Job(partial(_torchvision, "wide_resnet101_2", 256), "14GiB"),
    "bloom-1.7b": Job(_BLOOM, "32GiB"),
    "pythia-2.8b": Job(_PYTHIA, "32GiB"),
    "mixtral-1.8b": Job(_MIXTRAL, "40GiB"),
    "densenet201": Job(partial(_torchvision, "densenet201", 256), "20GiB"),
    "fits-compiled": Job(_workload("fits"), "76GiB", fitted=True, compile=True),
    "fits-least-compiled": Job(_workload("fits"), "least", fitted=True, compile=True),
    "qwen2-1.5b-compiled": Job(_QWEN, "32GiB", compile=True),
    "gpt2-xl-compiled": Job(_GPT2_XL, "32GiB", fitted=True, compile=True),
    "vit-large-compiled": Job(partial(_vit, 128, **_LARGE), "16GiB", compile=True),
    "fits-32k": Job(_workload("fits", sequence=32_768, batch_size=1), "24GiB", fitted=True),
    "fits-32k-least": Job(_workload("fits", sequence=32_768, batch_size=1), "least"),
    "fits-32k-least-compiled": Job(_workload("fits", sequence=32_768, batch_size=1), "least", compile=True),
    "accumulated": Job(_workload("accumulated"), "8GiB", accumulation=8),
    "fits-x4": Job(_workload("fits", batch_size=1), "6GiB", accumulation=4),
    "gemma2-2.6b": Job(_GEMMA, "24GiB"),
    "bart-large": Job(_BART, "16GiB", fitted=True),
    "phi3-3.8b": Job(_PHI, "24GiB"),
    "olmo2-1.5b-compiled": Job(_OLMO, "16GiB", compile=True),
    # It has no reset_parameters().
    "convnext-large": Job(partial(_torchvision, "convnext_large", 128, HOST), "16GiB", fitted=True),
    "qwen3-2b-compiled": Job(_QWEN3, "24GiB", compile=True),
    "stablelm-2.8b": Job(_STABLELM, "24GiB"),
    "resnext101": Job(partial(_torchvision, "resnext101_32x8d", 128), "10GiB"),
}
