"""This benchmark fine-tunes Whisper on the CPU in fp32, alone and beside `Seq2SeqTrainer`.

Run it as `python -m benchmarks.finetuning.speech DIGITS`, with nothing else running. DIGITS holds
train.tsv and test.tsv, with the columns audio and de. It downloads whisper-tiny and whisper-small,
and exits with 1 if a target is missed.
"""

import sys
from pathlib import Path

from benchmarks import contest
from benchmarks.finetuning.runner import (
    RUN_SECONDS,
    TIMED,
    run_parts,
    start_on_one_core,
    time_in_turns,
)
from tests.support.notebook import run_cells
from tests.support.processes import MTDIST
from tests.support.runs import records

TINY, SMALL = "openai/whisper-tiny", "openai/whisper-small"
COMMON = "-s audio -t de --cpu --precision fp32".split()
ROUNDS = 8
CELL = """
import mtdist
mtdist.train(mtdist.load_config(
    data={table!r}, s="audio", t="de", finetune_from_model={model!r}, precision="fp32", cpu=True,
    distributed_world_size={ranks}, ddp_backend="fully_sharded", save_dir={folder!r}, no_save=True,
    batch_size=1, micro_batches_per_update=2, max_update=3, log_interval=1, disable_validation=True,
))
"""


def make_command(digits, *flags):
    corpus = digits / "train.tsv"
    return [*contest.MTDIST_TRAIN, corpus, *COMMON, "--finetune-from-model", TINY, *flags]


def compare_speed(digits, processes):
    """Time updates of the size that mtdist chooses, which is two passes of two clips."""
    baseline = Path(__file__).with_name("whisper_trainer.py")
    commands = {
        "Seq2SeqTrainer": [sys.executable, baseline, TINY, digits / "train.tsv", 2, 2],
        "mtdist": make_command(digits, *TIMED),
    }
    speeds = time_in_turns(processes, commands, dict.fromkeys(commands, 1), ROUNDS)
    yield from ((f"{name}: {speed}", None) for name, speed in speeds.items())
    theirs, ours = speeds.values()
    ratio = theirs.seconds / theirs.updates / (ours.seconds / ours.updates)
    yield f"{ratio:.2f} times the clips a second, target 1:", ratio >= 1
    ratio = ours.peak_megabytes / theirs.peak_megabytes
    yield f"{ratio:.2f} times the memory, target 1:", ratio <= 1


def measure_accuracy(digits, processes):
    training = make_command(digits, "--max-epoch", 2, "--validate-interval", 1)
    start_on_one_core(processes, training).finish(seconds=RUN_SECONDS)
    rows = [line.split("\t") for line in (digits / "test.tsv").read_text().splitlines()[1:]]
    (processes.folder / "paths").write_text("".join(f"{digits / path}\n" for path, _ in rows))
    translate = [*MTDIST, "translate", "checkpoints/checkpoint_best.pt", "-i", "paths", "--cpu"]
    found = start_on_one_core(processes, translate).finish(seconds=RUN_SECONDS).stdout.splitlines()
    right = sum(line == word for line, (_, word) in zip(found, rows, strict=True))
    yield f"{right} of {len(rows)} test clips are right, target 85%:", right >= 0.85 * len(rows)


def compare_sharded(digits, processes):
    """Train whisper-small from a notebook's cells, on two sharded ranks and then on one."""
    fields = {"table": str(digits / "train.tsv"), "model": SMALL}
    folders = {ranks: processes.folder / f"ranks{ranks}" for ranks in (2, 1)}
    cells = (CELL.format(ranks=n, folder=str(folder), **fields) for n, folder in folders.items())
    run_cells(cells, processes.folder, RUN_SECONDS)
    sharded, alone = ([r["loss"] for r in records(f, "train_inner")] for f in folders.values())
    are_equal = len(alone) == 3 and all(
        abs(a - b) < 2e-3 for a, b in zip(sharded, alone, strict=True)
    )
    yield f"losses on two sharded ranks: {sharded}; in one process: {alone}:", are_equal


if __name__ == "__main__":
    parts = {"speed": compare_speed, "quality": measure_accuracy, "sharded": compare_sharded}
    run_parts(__doc__, parts)
