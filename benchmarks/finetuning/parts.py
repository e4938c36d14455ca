"""Each part of the benchmark yields its findings, with whether each meets its target."""

import json
import re
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks import contest
from benchmarks.finetuning.runner import RUN_SECONDS, TIMED, start_on_one_core, time_in_turns
from mtdist.data.toy_language import write_toy_corpus
from mtdist.interop.loading import load_checkpoint
from tests.support.hosts import ADDRESSES, TwoHosts
from tests.support.pretrained import write_tiny_model
from tests.support.processes import MTDIST, free_port

MODEL = "google-t5/t5-small"
QUALITY_TOKENS = 100_000
# Grouping sorts 50 batches at a time by length, so only a multiple of 50 is a fair sample.
ROUNDS, UPDATES_IN_A_TURN = 5, {"random": 1, "grouped": 10, "mtdist": 10}
NLLB_SHAPE = {"vocab_size": 256206, "d_model": 1024, "max_position_embeddings": 1024}
for stack in ("encoder", "decoder"):
    NLLB_SHAPE |= {f"{stack}_layers": 12, f"{stack}_ffn_dim": 4096, f"{stack}_attention_heads": 16}


def make_command(chat, *flags, model=MODEL):
    arguments = (chat / "train.jsonl", "-s", "en", "-t", "de", "--finetune-from-model", model)
    return [*contest.MTDIST_TRAIN, *arguments, "--cpu", "--precision", "bf16", *flags]


def make_baseline(chat, *flags):
    program = Path(__file__).with_name("seq2seq_trainer.py")
    return [sys.executable, program, MODEL, chat / "train.jsonl", "baseline", *flags]


def compare_speed(chat, processes):
    # These flags give the mean tokens of 64 pairs, from the same pairs.
    batch = "--max-tokens 1240 --micro-batches-per-update 1 --no-cleaning".split()
    commands = {
        "random": make_baseline(chat),
        "grouped": make_baseline(chat, "--group-by-length"),
        "mtdist": make_command(chat, *batch, *TIMED),
    }
    speeds = time_in_turns(processes, commands, UPDATES_IN_A_TURN, ROUNDS)
    yield from ((f"{name}: {speed}", None) for name, speed in speeds.items())
    for name, target in (("random", 4.5), ("grouped", 1.5)):
        ratio = speeds["mtdist"].rate / speeds[name].rate
        yield f"{ratio:.2f} times the speed of {name} batches, target {target}:", ratio >= target
    ratio = speeds["mtdist"].peak_megabytes / speeds["random"].peak_megabytes
    yield f"{ratio:.2f} times the memory of random batches, target 0.3:", ratio <= 0.3


def compare_quality(chat, processes):
    baseline = make_baseline(chat, "--group-by-length", "--tokens", QUALITY_TOKENS)
    output = start_on_one_core(processes, baseline).finish(seconds=RUN_SECONDS).stdout
    yield f"Seq2SeqTrainer {re.search('trained on .*', output)[0]}", None
    # An update of the chosen size has about 820 target tokens.
    limit = (
        "--max-update",
        round(QUALITY_TOKENS / 820),
        "--disable-validation",
        "--log-interval",
        1,
    )
    start_on_one_core(processes, make_command(chat, *limit)).finish(seconds=RUN_SECONDS)
    records = map(json.loads, (processes.folder / "checkpoints/metrics.jsonl").open())
    tokens = sum(record["wpb"] for record in records if record["event"] == "train_inner")
    yield f"mtdist trained on {tokens:.0f} target tokens", None

    systems = ("baseline", MODEL, "checkpoints/checkpoint_last.pt")
    files = ("--test-file", chat / "dev.jsonl", "--train-file", chat / "train.jsonl")
    search = "-s en -t de --beam 1 --max-len-a 2 --max-len-b 20 --precision bf16 --json".split()
    evaluating = start_on_one_core(processes, [*MTDIST, "evaluate", *systems, *files, *search])
    (result,) = json.loads(evaluating.finish(seconds=RUN_SECONDS).stdout)["test_sets"]
    theirs, untouched, ours = (system["bleu"] for system in result["unseen"])
    yield f"greedy BLEU on unseen dev lines: {untouched['score']:.2f} before fine-tuning", None
    scores = f"{ours['score']:.2f} against {theirs['score']:.2f} (p = {ours['p_value']:.3f})"
    yield f"mtdist against Seq2SeqTrainer: {scores}:", ours["score"] >= theirs["score"]


def measure_large_model(chat, processes):
    """Take an update of NLLB-600M's shape, with random weights and a small real tokenizer."""
    write_toy_corpus(text := processes.folder / "text", {"train": 2000})
    (text / "train.xx").rename(text / "train.de")
    (text / "train.xx").symlink_to("train.de")
    model = write_tiny_model("nllb", processes.folder / "model", text)
    config = transformers.AutoConfig.from_pretrained(model, **NLLB_SHAPE)
    with torch.no_grad():
        transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(model)
    run = (text / "train", "-s", "en", "-t", "de", "--finetune-from-model", model, "--cpu")
    run += ("--max-tokens", 1024, "--micro-batches-per-update", 1, *TIMED, "--max-update", 1)
    for flags, target in (("fp32 --freeze embeddings", 10), ("bf16 --lora-rank 16", 4)):
        command = [*contest.MTDIST_TRAIN, *run, "--precision", *flags.split()]
        peak = _watch_own_memory(start_on_one_core(processes, command)) / 1e9
        yield f"NLLB-600M's shape in {flags}: {peak:.1f} GB, target {target}:", peak <= target


def _watch_own_memory(process):
    """Return the most bytes that one child held, without the files that it had only mapped."""
    peak, deadline = 0, time.monotonic() + RUN_SECONDS
    while process.popen.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.NoSuchProcess):
            sizes = (child.memory_info() for child in process.children())
            peak = max([peak, *(size.rss - size.shared for size in sizes)])
        time.sleep(0.05)
    process.finish()
    return peak


def measure_slow_link(chat, processes):
    hosts, command = TwoHosts(processes), make_command(chat, "--lora-rank", 16, *TIMED)
    hosts.shape("100mbit")
    load_checkpoint(Path(MODEL))  # which downloads it, since the hosts have no other network

    def start(rank, *flags):
        place = (*hosts.on(rank), "taskset", "-c", contest.pick_cores(2)[rank])
        folder = ("--save-dir", tempfile.mkdtemp(dir=processes.folder))
        return processes.start(*place, *command, *folder, *flags, env={"HF_HUB_OFFLINE": "1"})

    apart = [contest.Trainer(start(rank)) for rank in (0, 1)]
    contest.take_turn(apart, 1)
    address = ("--distributed-init-method", f"tcp://{ADDRESSES[0]}:{free_port()}")
    nodes = [
        start(r, *address, "--distributed-world-size", 2, "--distributed-rank", r) for r in (0, 1)
    ]
    together = [contest.Trainer(*nodes)]
    contest.take_turn(together, 1)
    shares = [contest.take_turn(together, 5) / contest.take_turn(apart, 5) for _ in range(9)]
    finding = f"two nodes with LoRA at 100 Mbit/s: {contest.format_spread(shares, '.0%')}"
    yield f"{finding} of two separate runs, target 90%:", statistics.median(shares) >= 0.9
