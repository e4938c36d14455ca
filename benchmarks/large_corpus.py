"""This benchmark measures time and memory as a corpus grows tenfold.

One part trains from a data-bin, and measures preprocessing, planning and resuming. The other trains
from text, and compares that with `preprocess` and `train`. The benchmark needs Linux and about 6 GB
of disk, and exits with 1 if mtdist misses a target.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from mtdist import load_config
from mtdist.checkpoint.file import read_checkpoint, write_checkpoint
from mtdist.data.process_pool import count_cores
from mtdist.training.data import TrainingData

MTDIST = ["timeout", "3600", sys.executable, "-m", "mtdist"]
LANGUAGES = "-s a -t b".split()
TRAIN = (
    "--cpu --arch transformer_tiny --share-all-embeddings --disable-validation --log-interval 1 "
    "--max-tokens 4096 --update-freq 1"
).split()
# A run from text chooses these for a large corpus.
SUBWORDS = (
    "--spm-vocab-size 16000 --spm-model-type bpe --spm-character-coverage 0.9999 "
    "--spm-sample-lines 300000"
).split()
DATA_BIN_WORDS, TEXT_WORDS, MEAN_LENGTH, CHUNK_PAIRS = 8000, 100_000, 12, 250_000
MAX_GROWTH, MAX_BYTES_PER_PAIR, MAX_RESUME_RATIO = 1.5, 64, 1.2
MAX_START_RATIO, MAX_SECOND_START_RATIO, MAX_MEGABYTES = 1.5, 1.5, 1000

Results = dict[str, tuple[float, float]]
"""Each result is a measured value and its upper limit."""


def write_corpus(prefix: Path, pairs: int, vocabulary: int) -> None:
    """Write pairs of similar lengths, in made-up words that follow Zipf's distribution."""
    generator = np.random.default_rng(0)
    lengths = 2 + generator.poisson(MEAN_LENGTH - 2, pairs)
    for language in ("a", "b"):
        letters = generator.integers(ord("a"), ord("z") + 1, (vocabulary, 10), np.uint8)
        sizes = 2 + np.log(np.arange(1, vocabulary + 1)) * generator.uniform(0.2, 0.6, vocabulary)
        letters[np.arange(10) > sizes[:, None]] = 0  # rare words are longer
        letters[:, -1] = ord(" ")
        with prefix.with_suffix(f".{language}").open("wb") as file:
            for done in range(0, pairs, CHUNK_PAIRS):
                chunk = lengths[done : done + CHUNK_PAIRS]
                ends = (chunk + generator.integers(-1, 2, len(chunk))).cumsum()
                text = letters[(vocabulary ** generator.random(ends[-1])).astype(int)]
                text[ends - 1, -1] = ord("\n")
                file.write(text[text > 0].data)


def time_preprocessing(folder: Path, *flags: str) -> float:
    command = [*MTDIST, "preprocess", *LANGUAGES, "--trainpref", "train", "--joined-dictionary"]
    started = time.perf_counter()
    subprocess.run([*command, *flags], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def plan(folder: Path) -> tuple[float, int]:
    """Return the median seconds that planning an epoch takes, and its micro-batches."""
    data, seconds = TrainingData(load_config(data=folder / "data-bin", disable_validation=True)), []
    corpus = data.open_corpus(epoch=1)
    for epoch in (1, 2, 3):
        started = time.perf_counter()
        count = len(data.plan(epoch).make_micro_batches(corpus, epoch))
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds), count


def train(folder: Path, data: str, *flags: str) -> tuple[float, int]:
    """Return the seconds to the first update, and the peak memory of all processes together."""
    started, first_update, peak = time.perf_counter(), [], 0
    command = [*MTDIST, "train", data, *TRAIN, *flags]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        times = (time.perf_counter() for line in process.stdout if "train_inner" in line)
        reader = threading.Thread(target=first_update.extend, args=[times])
        reader.start()
        while process.poll() is None:
            peak = max(peak, measure_own_bytes(process.pid))
            time.sleep(0.05)
        reader.join()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return first_update[0] - started, peak


def measure_own_bytes(pid: int) -> int:
    """Sum the memory below a process. Pages that forks share count once.

    Mapped files do not count, since the kernel shares their pages and drops them.
    """
    total = 0
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(OSError):  # the process has ended
                usage = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total += 1024 * sum(map(int, re.findall(r"Pss_Anon: +(\d+) kB", usage)))
    return total


def time_resumes(folder: Path, micro_batches: int, rounds: int) -> dict[float, float]:
    checkpoint = read_checkpoint(folder / "checkpoints" / "checkpoint_last.pt", for_training=True)
    seconds: dict[float, list[float]] = {0.01: [], 0.9: []}
    for _ in range(rounds):
        for share, found in seconds.items():
            position = int(share * micro_batches)
            place = {"next_micro_batch": position, "num_updates": position}
            training = replace(
                checkpoint.training, train_state=checkpoint.training.train_state | place
            )
            with tempfile.TemporaryDirectory() as save_dir:
                path = Path(save_dir) / "checkpoint_last.safetensors"
                write_checkpoint(replace(checkpoint, training=training), path)
                flags = ("--save-dir", save_dir, "--max-update", str(position + 1))
                found.append(train(folder, "data-bin", *flags)[0])
    return {share: statistics.median(found) for share, found in seconds.items()}


def measure_data_bin(sizes: tuple[int, int], rounds: int) -> Results:
    rows = []
    print(f"{'pairs':>12}{'preprocess (s)':>16}{'plan (s)':>10}{'own memory (MB)':>17}")
    for pairs in sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_corpus(folder / "train", pairs, DATA_BIN_WORDS)
            preprocessing = time_preprocessing(folder)
            planning, micro_batches = plan(folder)
            _, peak = train(folder, "data-bin", "--max-update", "3")
            rows.append((preprocessing, planning, peak))
            print(f"{pairs:12,}{preprocessing:16.1f}{planning:10.2f}{peak / 1e6:17.0f}", flush=True)
            if pairs == sizes[-1]:
                resumes = time_resumes(folder, micro_batches, rounds)

    small, large = np.array(rows)
    print(f"first update after a resume: {resumes[0.01]:.1f} s at 1%, {resumes[0.9]:.1f} s at 90%")
    return {
        "preprocessing time a pair, large over small": (large[0] / small[0] / 10, MAX_GROWTH),
        "planning time a pair, large over small": (large[1] / small[1] / 10, MAX_GROWTH),
        "bytes of memory for each further pair": (
            (large[2] - small[2]) / (sizes[1] - sizes[0]),
            MAX_BYTES_PER_PAIR,
        ),
        "resume at 90% over resume at 1%": (resumes[0.9] / resumes[0.01], MAX_RESUME_RATIO),
    }


def measure_text(sizes: tuple[int, int], *, only_smaller: bool) -> Results:
    """Time both ways to the first update on the smaller corpus, and watch memory on both."""
    results: Results = {}
    for pairs in sizes[:1] if only_smaller else sizes:
        with tempfile.TemporaryDirectory() as name:
            folder, short_run = Path(name), ("--max-update", "3", "--no-save")
            write_corpus(folder / "train", pairs, TEXT_WORDS)
            flags = (*LANGUAGES, *SUBWORDS, *short_run, "--cache-dir=cache", "--valid-size=1000")
            (first, peak), (second, _) = (train(folder, "train", *flags) for _ in range(2))
            print(
                f"{pairs:,} pairs from text: first update after {first:.1f} s, and after "
                f"{second:.1f} s at a second start",
                flush=True,
            )
            results[f"peak MB from text, {pairs:,} pairs"] = (peak / 1e6, MAX_MEGABYTES)
            if pairs == sizes[0]:
                preprocessing = time_preprocessing(folder, *SUBWORDS, f"--workers={count_cores()}")
                start, _ = train(folder, "data-bin", *short_run)
                print(f"{pairs:,} pairs: preprocess {preprocessing:.1f} s, train {start:.1f} s")
                ratio = first / (preprocessing + start)
                results["first start from text over preprocess and train"] = ratio, MAX_START_RATIO
                results["second start over train alone"] = second / start, MAX_SECOND_START_RATIO
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10_000_000, help="in the larger corpus")
    parser.add_argument("--rounds", type=int, default=5, help="of the two resumes, in turn")
    parser.add_argument("--part", choices=("data-bin", "text"), help="run only this part")
    parser.add_argument("--only-smaller", action="store_true", help="of the two corpora of text")
    arguments = parser.parse_args()
    sizes, results = (arguments.pairs // 10, arguments.pairs), Results()
    if arguments.part != "text":
        results |= measure_data_bin(sizes, arguments.rounds)
    if arguments.part != "data-bin":
        results |= measure_text(sizes, only_smaller=arguments.only_smaller)
    for name, (value, target) in results.items():
        print(f"{name}: {value:.2f} (at most {target}: {'met' if value <= target else 'MISSED'})")
    sys.exit(any(value > target for value, target in results.values()))


if __name__ == "__main__":
    main()
