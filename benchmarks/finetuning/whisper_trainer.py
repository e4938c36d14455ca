"""This program is the baseline for speech: transformers' Seq2SeqTrainer on Whisper.

It computes the features of its few clips before it starts, so it spends no time on audio.
"""

import argparse
import csv
from itertools import islice
from pathlib import Path

import soundfile
import soxr
import torch
import transformers
from seq2seq_trainer import CountingTrainer

CLIPS = 32


def collate(examples):
    features, labels = zip(*examples, strict=True)
    padded = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
    return {"input_features": torch.stack(features), "labels": padded}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("table", type=Path)
    parser.add_argument("clips", type=int, help="in a pass")
    parser.add_argument("passes", type=int, help="in an update")
    arguments = parser.parse_args()

    processor = transformers.WhisperProcessor.from_pretrained(
        arguments.model, language="de", task="transcribe"
    )
    examples = []
    for row in islice(csv.DictReader(arguments.table.open(), delimiter="\t"), CLIPS):
        samples = soxr.resample(*soundfile.read(arguments.table.parent / row["audio"]), 16000)
        inputs = processor(samples, text=f" {row['de']}", sampling_rate=16000, return_tensors="pt")
        examples.append((inputs.input_features[0], inputs.labels[0, 1:]))  # without the start
    settings = transformers.Seq2SeqTrainingArguments(
        "baseline",
        per_device_train_batch_size=arguments.clips,
        gradient_accumulation_steps=arguments.passes,
        max_steps=10**6,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model)
    CountingTrainer(model, settings, collate, examples).train()


if __name__ == "__main__":
    main()
