"""Models with the shape of Llama 3.1 8B, to ask the planner whether they fit. Nothing is downloaded.

elixir-plan search examples/llama_8b.py:lora --precision bf16 --hardware rtx4090 --host-memory 56GiB
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def full(batch=1, seq=2048):
    """Every weight is trained."""
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (batch, seq))
    return LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def lora(batch=1, seq=2048):
    """Only adapters of rank 8 on the linear layers are trained, as in lora.py."""
    from peft import LoraConfig, get_peft_model

    model, inp = full(batch, seq)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")), inp
