"""Runs mtdist's GPU path on one card, compares it with the CPU, and writes a report."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from mtdist.cluster.interfaces import LOOPBACK, open_listener
from mtdist.data.toy_language import write_toy_corpus

TOTAL_SECONDS = 570
COMMAND_SECONDS = 180
MODEL = (
    "data-bin --arch transformer_tiny --encoder-ffn-embed-dim 128 --share-all-embeddings "
    "--encoder-attention-heads 4 --decoder-attention-heads 4 --encoder-normalize-before "
    "--decoder-normalize-before --label-smoothing 0.1 --adam-betas 0.9,0.98 --lr 0.01 "
    "--lr-scheduler inverse_sqrt --warmup-updates 100 --clip-norm 1 --no-epoch-checkpoints"
)
# Without dropout, whose masks differ between a CPU and a GPU.
SHORT_RUN = f"train {MODEL} --dropout 0 --max-tokens 512 --max-update 20 --log-interval 1"
LONG_RUN = f"train {MODEL} --dropout 0.05 --max-tokens 1024 --max-epoch 4 --eval-bleu"
TOLERANCES = {"fp32": 0.002, "bf16": 0.03, "fp16": 0.01}


class CheckError(Exception):
    pass


class NotRunError(Exception):
    pass


def require(condition: object, finding: str) -> str:
    if not condition:
        raise CheckError(finding)
    return finding


class GpuCheck:
    """Each public method is a check: it returns what it found, or raises."""

    def __init__(self, folder: Path, on_gpu: bool) -> None:
        self._folder, self._on_gpu = folder, on_gpu
        self._deadline = time.monotonic() + TOTAL_SECONDS

    def reference_on_the_cpu(self) -> str:
        write_toy_corpus(self._folder / "text", {"train": 12000, "valid": 200})
        self._run(
            "preprocess -s en -t xx --trainpref text/train --validpref text/valid "
            "--joined-dictionary --spm-vocab-size 400 --spm-model-type bpe"
        )
        self._run(f"{SHORT_RUN} --cpu --precision fp32 --update-freq 2 --save-dir cpu")
        first, *_, last = (record["loss"] for record in self._records("cpu", "train_inner"))
        return require(last < first, f"the loss went from {first:.3f} to {last:.3f}")

    def doctor(self) -> str:
        return self._run("doctor")[0]

    def each_precision_follows_the_cpu(self) -> str:
        findings = []
        for precision in TOLERANCES:
            flags = f"--precision {precision} --fp16-init-scale 4 --update-freq 2"
            self._run(f"{SHORT_RUN} {flags} --save-dir short-{precision}")
            findings.append(self._compare_with_cpu(f"short-{precision}", precision))
        return "\n".join(findings)

    def training_learns_in_16_bits(self) -> str:
        findings = []
        for precision in ("bf16", "fp16") if self._on_gpu else ("bf16",):
            self._run(f"{LONG_RUN} --precision {precision} --save-dir {precision}")
            bleu = self._records(precision, "valid")[-1]["bleu"]
            findings.append(require(bleu >= 80, f"{precision}: validation BLEU {bleu:.1f}"))
        return "\n".join(findings)

    def decoding_equals_the_cpus(self) -> str:
        translate = "translate bf16/checkpoint_last.pt -i text/valid.en"
        outputs = (self._run(f"{translate} {flag}")[0].splitlines() for flag in ("", "--cpu"))
        same = [a == b for a, b in zip(*outputs, strict=True)]
        return require(sum(same) >= 0.99 * len(same), f"{sum(same)} of {len(same)} lines are equal")

    def two_ranks_over_nccl(self) -> str:
        self._run_pair(
            f"{SHORT_RUN} --precision fp32 --no-fallback --save-dir nccl", two_hosts=True
        )
        backend = self._records("nccl", "start")[-1]["backend"]
        require(backend == "nccl", f"the backend was {backend}")
        return self._compare_with_cpu("nccl", "fp32")

    def a_real_nccl_failure_ends_over_gloo(self) -> str:
        # NCCL refuses two ranks on one card of one host.
        self._run_pair(f"{SHORT_RUN} --precision fp32 --save-dir gloo", two_hosts=False)
        start = self._records("gloo", "start")[-1]
        finding = f"backend {start['backend']}, because {start['reason']}"
        require(start["backend"] == "gloo" and "NCCL error" in start["reason"], finding)
        return f"{finding}\n{self._compare_with_cpu('gloo', 'fp32')}"

    def offloading_and_checkpointing_follow_the_cpu(self) -> str:
        flags = "--precision fp32 --update-freq 2 --cpu-offload --checkpoint-activations"
        self._run(f"{SHORT_RUN} {flags} --save-dir offloaded")
        return self._compare_with_cpu("offloaded", "fp32")

    def sharding_follows_the_cpu(self) -> str:
        """Over gloo too, where saving and validating must do without the coalesced all-gather."""
        findings, sharded = [], f"{SHORT_RUN} --precision fp32 --ddp-backend fully_sharded"
        for backend, flags in (("nccl", "--checkpoint-activations"), ("gloo", "--cpu-offload")):
            command = f"{sharded} {flags} --distributed-backend {backend} --no-fallback"
            self._run_pair(f"{command} --save-dir sharded-{backend}", two_hosts=True)
            findings.append(f"{backend}, {self._compare_with_cpu(f'sharded-{backend}', 'fp32')}")
        return "\n".join(findings)

    def bench_over_nccl(self) -> str:
        table = self._run_pair("bench -b 8 -e 16M -f 8 -n 5 --no-fallback", two_hosts=True)
        return f"{table}Two ranks take turns on one card, so these rates say nothing about a link."

    def training_speed(self) -> str:
        if not self._on_gpu:
            raise NotRunError
        flags = "--max-tokens 8192 --max-update 100 --log-interval 50 --disable-validation"
        self._run(f"train data-bin --share-all-embeddings {flags} --no-save --save-dir speed")
        speed = self._records("speed", "train_inner")[-1]["wps"]
        precision = self._records("speed", "start")[-1]["precision"]
        return f"--arch transformer, 400 pieces, {precision}: {speed:,.0f} target tokens a second"

    def compiling_follows_the_cpu(self) -> str:
        if not self._on_gpu:
            raise NotRunError
        flags = "--precision fp32 --update-freq 2 --compile --save-dir compiled"
        log = self._run(f"{SHORT_RUN} {flags}")[0]
        require("without --compile" not in log, log[-3000:])
        return self._compare_with_cpu("compiled", "fp32")

    def _compare_with_cpu(self, run: str, precision: str) -> str:
        pairs = zip(*(self._records(name, "train_inner") for name in (run, "cpu")), strict=True)
        errors = [abs(a[key] / b[key] - 1) for a, b in pairs for key in ("loss", "gnorm")]
        finding = f"{precision}: loss and gradient norm are within {max(errors):.2%} of the CPU's"
        return require(max(errors) <= TOLERANCES[precision], finding)

    def _records(self, run: str, event: str) -> list[dict[str, Any]]:
        lines = (self._folder / run / "metrics.jsonl").read_text().splitlines()
        return [record for record in map(json.loads, lines) if record["event"] == event]

    def _run_pair(self, command: str, *, two_hosts: bool) -> str:
        if not self._on_gpu:
            raise NotRunError
        with open_listener(LOOPBACK) as unused:
            address = f"tcp://{LOOPBACK}:{unused.getsockname()[1]}"
        command += f" --distributed-init-method {address} --distributed-world-size 2"
        ranks = {
            # With a host id each, NCCL lets the ranks share the card, and talks over sockets.
            f"{command} --distributed-rank {rank}": {
                "NCCL_HOSTID": f"host{rank * two_hosts}",
                "NCCL_IB_DISABLE": "1",
            }
            for rank in (0, 1)
        }
        return self._run(*ranks, environments=ranks)[0]

    def _run(self, *commands: str, environments: Mapping[str, dict[str, str]] = {}) -> list[str]:
        """Run mtdist commands side by side, and return what each printed."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if self._on_gpu else ""
        deadline = min(self._deadline, time.monotonic() + COMMAND_SECONDS)
        with ExitStack() as stack:
            started = []
            for command in commands:
                out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
                process = subprocess.Popen(
                    [sys.executable, "-m", "mtdist", *command.split()],
                    cwd=self._folder,
                    env=os.environ
                    | {"CUDA_VISIBLE_DEVICES": visible}
                    | environments.get(command, {}),
                    stdout=out,
                    stderr=err,
                )
                stack.callback(process.wait)
                stack.callback(process.kill)
                started.append((command, process, out, err))
            outputs = []
            for command, process, out, err in started:
                try:
                    status = process.wait(max(0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    status = "none in time"
                out.seek(0)
                err.seek(0)
                outputs.append(out.read())
                tail = f"{outputs[-1][-3000:]}\n{err.read()[-3000:]}"
                require(status == 0, f"mtdist {command}\nexit status: {status}\n{tail}")
        return outputs


def outcome_of(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return "passed", check()
    except NotRunError:
        return "not run", "This needs a GPU."
    except (CheckError, OSError, ValueError) as error:
        return "FAILED", str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu_check_report.md"))
    parser.add_argument(
        "--rehearse", action="store_true", help="try this script itself, on the CPU"
    )
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU; 'mtdist doctor' may say why")

    card = "the CPU, as a rehearsal" if arguments.rehearse else torch.cuda.get_device_name()
    sections, failures = [f"# mtdist on {card}, torch {torch.__version__}"], 0
    with tempfile.TemporaryDirectory() as folder:
        checks = GpuCheck(Path(folder), on_gpu=not arguments.rehearse)
        for name in (name for name in vars(GpuCheck) if not name.startswith("_")):
            started = time.monotonic()
            verdict, finding = outcome_of(getattr(checks, name))
            failures += verdict == "FAILED"
            heading = f"{name.replace('_', ' ')}: {verdict} ({time.monotonic() - started:.0f} s)"
            print(heading, flush=True)
            sections.append(f"## {heading}\n\n```\n{finding.strip()}\n```")
            arguments.report.write_text("\n\n".join(sections) + "\n")
    print(f"{failures} failed. The report is in {arguments.report}.")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
