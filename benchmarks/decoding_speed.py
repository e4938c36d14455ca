"""This benchmark compares the speed and the output of beam search with fairseq's, on one model.

Run it as `python -m benchmarks.decoding_speed RAW`, after scripts/fairseq_env.sh and with nothing
else running. It first trains the model, since beam search is only as quick as its hypotheses are
to end. It exits with 1 if mtdist misses its target.
"""

import re
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import contest
from tests.support.processes import MTDIST, Processes

TARGET = 2.0
TRAINING = (
    f"--config multi30k {contest.SHAPES['tiny']} --activation-fn relu --dropout 0.12 "
    "--label-smoothing 0.1 --rdrop-alpha 0 --distributed-world-size 2 --max-epoch 4 "
    "--disable-validation --precision auto"
)
FLAGS = "data-bin --path fairseq/model.pt --gen-subset valid --beam 5 --max-tokens 4096"


def prepare_model(raw: Path, processes: Processes) -> None:
    training = ("train", contest.preprocess(raw, processes), *TRAINING.split())
    processes.mtdist(*training).finish(seconds=3600)
    processes.mtdist(
        *"export checkpoints/checkpoint_last.pt --to fairseq -o fairseq".split()
    ).finish()


def decode(command: list[str], processes: Processes) -> tuple[float, dict[str, str]]:
    """Return a program's sentences a second, not counting loading, and its output."""
    place = [] if torch.cuda.is_available() else ["taskset", "-c", *contest.pick_cores(1)]
    output = processes.start(*place, *command, *FLAGS.split()).finish(seconds=900).output
    rate = float(re.search(r"\(([\d.]+) sentences/s", output)[1])
    return rate, dict(re.findall(r"^H-(\d+)\t\S+\t(.*)", output, re.MULTILINE))


def main() -> None:
    arguments = contest.make_parser(__doc__, rounds=3).parse_args()
    on_gpu = torch.cuda.is_available()
    commands = {
        "fairseq": contest.make_fairseq_command(arguments.fairseq_env, "generate", on_gpu=on_gpu),
        "mtdist": [*MTDIST, "generate"],
    }
    rates, hypotheses = {name: [] for name in commands}, {}
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        prepare_model(arguments.raw, processes)
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                rate, hypotheses[name] = decode(command, processes)
                rates[name].append(rate)

    where = torch.cuda.get_device_name() if on_gpu else f"one core of {contest.describe_cpu()}"
    print(f"Beam 5 in fp32 on {where}, torch {torch.__version__}; medians (min-max)")
    for name, own in rates.items():
        print(f"{name:9}{contest.format_spread(own, '.1f')} sentences a second")
    ratios = [mine / theirs for theirs, mine in zip(*rates.values(), strict=True)]
    same = len(hypotheses["fairseq"].items() & hypotheses["mtdist"].items())
    is_met = statistics.median(ratios) >= TARGET and same == len(hypotheses["fairseq"]) > 0
    print(f"{same} of {len(hypotheses['fairseq'])} hypotheses are the same")
    verdict = f"{TARGET}x {'met' if is_met else 'MISSED'}"
    print(f"{contest.format_spread(ratios, '.2f')} times fairseq: {verdict}")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
