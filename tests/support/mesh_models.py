"""Small versions of real models, each with a function that draws a batch for it."""

import torch
import torchvision
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY = 128


def _generator(seed):
    return torch.Generator().manual_seed(seed)


def tokens(seed, size=4, length=8):
    ids = torch.randint(1, VOCABULARY, (size, length), generator=_generator(seed))
    return {"input_ids": ids, "labels": ids}


def padded_tokens(seed, size=4, length=8):
    mask = torch.ones(size, length, dtype=torch.int64)
    mask[::2, -2:] = 0
    return {**tokens(seed, size, length), "attention_mask": mask}


def images(seed, size=4):
    return torch.randn(size, 3, 32, 32, generator=_generator(seed))


def classes(seed, size=4):
    return torch.randint(10, (size,), generator=_generator(seed))


def features(seed, size=4):
    return torch.randn(size, 16, generator=_generator(seed))


class TwoLinears(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.first, self.first_norm = nn.Linear(16, 32), nn.LayerNorm(32)
        self.second, self.second_norm = nn.Linear(32, 12), nn.LayerNorm(12)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first_norm(self.first(x))
        return checkpoint(lambda x: self.second_norm(self.second(x)), x, use_reentrant=self.reentrant)


def vit():
    model = torchvision.models.VisionTransformer(32, 4, 2, 4, 32, 64, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.2)  # It starts as zeros, which would hide every other gradient.
    return model


def resnet():
    return torchvision.models.resnet18(num_classes=10)


def _sizes(layers):
    return {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": layers, "num_attention_heads": 4}


def llama(layers=2, kv_heads=2, **options):
    options = {"vocab_size": VOCABULARY, "num_key_value_heads": kv_heads, "tie_word_embeddings": True, **options}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_sizes(layers), **options))


def gpt2(dropout=0.0):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **sizes, **drops))


_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=16, **_sizes(2), **_NO_DROPOUT)
    return transformers.BertForMaskedLM(config)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def hf_vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=10, **_sizes(2), **_NO_DROPOUT)
    return transformers.ViTForImageClassification(config)


def labelled_images(seed, size=4):
    return {"pixel_values": images(seed, size), "labels": classes(seed, size)}


def lora():
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)
