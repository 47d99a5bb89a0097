"""Fine-tune a pretrained language model on Python's own documentation, with the Trainer of Transformers.

python examples/trainer.py out
torchrun --standalone --nproc-per-node 2 examples/trainer.py out
"""

import argparse
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from elixir_runtime import ElixirTrainer

parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--device-memory", default="80%")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
rows = [tokenizer(text, truncation=True, max_length=64) for text in topics.values()]

trainer = ElixirTrainer(  # This was Trainer.
    model=AutoModelForCausalLM.from_pretrained(options.model),
    args=TrainingArguments(options.output, max_steps=options.steps, per_device_train_batch_size=2, save_strategy="no"),
    train_dataset=rows,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    device_memory=options.device_memory,  # Optional. The default is what is free.
)
trainer.train()
trainer.save_model()

if trainer.is_world_process_zero():
    print(trainer.elixir.plan)
    prompt = tokenizer('The "with" statement', return_tensors="pt").to(trainer.args.device)
    print(tokenizer.decode(trainer.model.eval().generate(**prompt, max_new_tokens=12, use_cache=True)[0]))
