"""Train a LoRA adapter. The base model is built on the meta device, and its weights are streamed into place.

python examples/lora.py adapter
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

from elixir_runtime import ElixirTrainer

parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
rows = [tokenizer(text, truncation=True, max_length=64) for text in topics.values()]

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))

trainer = ElixirTrainer(
    model=model,
    args=TrainingArguments(
        options.output, max_steps=options.steps, per_device_train_batch_size=2, learning_rate=1e-3, save_strategy="no"
    ),
    train_dataset=rows,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    weights=options.model,
)
trainer.train()
trainer.save_model()  # Only the adapter. Load it with peft.AutoPeftModelForCausalLM.from_pretrained(output).
