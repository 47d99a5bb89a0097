"""Imported once by the fork server, so that each rank starts in a moment."""

import peft  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.pipelining  # noqa: F401
import torchvision  # noqa: F401
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import elixir_runtime  # noqa: F401
