"""This benchmark compares fine-tuning with Seq2SeqTrainer, on one core and in bf16.

Run it as `python -m benchmarks.finetuning CHAT`, with nothing else running. CHAT holds train.jsonl
and dev.jsonl. It downloads t5-small, needs 16 GB of memory, and exits with 1 if a target is missed.
"""

from benchmarks.finetuning import parts
from benchmarks.finetuning.runner import run_parts

PARTS = {
    "speed": parts.compare_speed,
    "quality": parts.compare_quality,
    "memory": parts.measure_large_model,
    "link": parts.measure_slow_link,
}


if __name__ == "__main__":
    run_parts(__doc__, PARTS)
