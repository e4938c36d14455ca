"""This program is the baseline: transformers' Seq2SeqTrainer, as its translation example runs it.

After each update it logs the target tokens as mtdist does, so that both are timed alike.
"""

import argparse
import json
from pathlib import Path

import transformers

PROMPT = "translate English to German: "
PAIRS = 64
# Grouping sorts this many batches by length, longest first, so a run should end with a group.
GROUP = 50


class CountingTrainer(transformers.Seq2SeqTrainer):
    """This trainer counts and logs the target tokens of each update."""

    tokens = logged_tokens = 0

    def training_step(self, model, inputs, *arguments, **options):
        self.tokens += int((inputs["labels"] >= 0).sum())
        loss = super().training_step(model, inputs, *arguments, **options)
        if self.accelerator.sync_gradients:  # after an update's last pass
            count, self.logged_tokens = self.tokens - self.logged_tokens, self.tokens
            print(f"| train_inner | {json.dumps({'wpb': count})}", flush=True)
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--tokens", type=int, help="end after this many target tokens")
    parser.add_argument("--group-by-length", action="store_true")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(arguments.model)
    rows = [json.loads(line)["translation"] for line in arguments.corpus.read_text().splitlines()]
    examples = [dict(tokenizer(PROMPT + row["en"], text_target=row["de"])) for row in rows]
    pairs, updates = PAIRS, 10**6
    if arguments.tokens:
        mean_length = sum(len(each["labels"]) for each in examples) / len(examples)
        updates = GROUP * round(arguments.tokens / (GROUP * PAIRS * mean_length))
        pairs = round(arguments.tokens / (updates * mean_length))
    settings = transformers.Seq2SeqTrainingArguments(
        arguments.output,
        per_device_train_batch_size=pairs,
        train_sampling_strategy="group_by_length" if arguments.group_by_length else "random",
        learning_rate=arguments.lr,
        max_steps=updates,  # where the rate has decayed to 0
        bf16=True,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    trainer = CountingTrainer(model, settings, collator, examples, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    print(f"trained on {trainer.tokens} target tokens")


if __name__ == "__main__":
    main()
