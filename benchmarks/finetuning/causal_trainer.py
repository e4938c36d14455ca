"""This program is the baseline for decoder-only models: transformers' Trainer, with PEFT.

It has mtdist's prompt and adapters. Its batches are sorted by length over the whole corpus, which
leaves less padding than the Trainer's own grouping would.
"""

import argparse
import json
from pathlib import Path

import peft
import torch
import transformers
from seq2seq_trainer import CountingTrainer

INSTRUCTION = "Translate this English text into German. Write only the translation.\n"


def encode(tokenizer, row):
    chat = [{"role": "user", "content": INSTRUCTION + row["en"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = tokenizer(row["de"] + tokenizer.eos_token).input_ids
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("pairs", type=int, help="in a batch")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    adapters = peft.LoraConfig("CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    rows = [json.loads(line)["translation"] for line in arguments.corpus.read_text().splitlines()]
    examples = sorted((encode(tokenizer, row) for row in rows), key=lambda e: len(e["labels"]))
    settings = transformers.Seq2SeqTrainingArguments(
        "baseline",
        per_device_train_batch_size=arguments.pairs,
        train_sampling_strategy="sequential",
        max_steps=10**6,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    CountingTrainer(peft.get_peft_model(base, adapters), settings, collator, examples).train()


if __name__ == "__main__":
    main()
