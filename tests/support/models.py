"""Small models, and batches for them that differ by rank and by step."""

import os

import torch
from torch import nn


def rank():
    return int(os.environ.get("RANK", 0))


def generator(step):
    return torch.Generator().manual_seed(1000 * step + rank())


def features(step=0, rows=8, width=32):
    return torch.randn(rows, width, generator=generator(step))


def tokens(step=0, rows=2, length=16):
    ids = torch.randint(1, 96, (rows, length), generator=generator(step))
    return {"input_ids": ids, "labels": ids}


class Residual(nn.Module):
    def __init__(self, width=32, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(torch.tanh(self.up(self.norm(x)))))


class Stack(nn.Module):
    """Returns its loss."""

    def __init__(self, depth=4, width=32, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Residual(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x).square().mean()


class Routed(Stack):
    """Runs the blocks that `path` lists."""

    def forward(self, x, path=None):
        for index in range(len(self.blocks)) if path is None else path:
            x = self.blocks[index](x)
        return self.head(x).square().mean()


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 96, "n_positions": 512, "n_embd": 32, "n_layer": 4, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**{**sizes, "bos_token_id": 0, "eos_token_id": 0, **options}))


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**{**sizes, **heads, **options}))
