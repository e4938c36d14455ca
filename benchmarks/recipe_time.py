"""This benchmark compares the time of a recipe with that of mtdist 0.1.0's multi30k recipe.

Run it as `python -m benchmarks.recipe_time TOK OLD [FLAGS]`, with nothing else running. OLD is a
checkout of 0.1.0, and FLAGS change today's multi30k recipe. The runs take turns on one core, and
the whole recipes' times follow from their rates.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import contest
from mtdist.config.commands.train import TrainConfig
from mtdist.config.parsing.flags import parse_flags
from tests.support.processes import Processes

OLD_EPOCHS, TARGET, UPDATES_IN_A_TURN = 25, 2.0, 8
SUBWORDS = "-s en -t de --spm-vocab-size 4000 --spm-model-type bpe --joined-dictionary"
FLAGS = (
    "data-bin --config multi30k --cpu --update-freq 2 --no-save --disable-validation "
    "--log-format json --log-interval 1"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tok", type=Path, help="Multi30k's data/task1/tok")
    parser.add_argument("old", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, changes = parser.parse_known_args()
    recipe = parse_flags(TrainConfig, "train", [*FLAGS.split(), *changes]).optimization
    early = recipe.max_epoch * recipe.rdrop_start
    runs = {  # each has its epochs, its flags and its environment
        "0.1.0": (OLD_EPOCHS, [], {"PYTHONPATH": str(arguments.old.absolute())}),
        "before R-Drop": (early, [*changes, "--rdrop-alpha", "0"], {}),
        "with R-Drop": (recipe.max_epoch - early, [*changes, "--rdrop-start", "0"], {}),
    }
    command = ["taskset", "-c", *contest.pick_cores(1), *contest.MTDIST_TRAIN, *FLAGS.split()]
    trainers, rates = {}, {name: [] for name in runs}
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        text = arguments.tok.absolute() / "train.lc.norm.tok"
        processes.mtdist("preprocess", *SUBWORDS.split(), "--trainpref", text).finish()
        for name, (_, flags, env) in runs.items():
            process = processes.start(*command, *flags, "--save-dir", name, env=env)
            trainers[name] = contest.Trainer(process)
            contest.take_turn([trainers[name]], 2 * UPDATES_IN_A_TURN)  # to warm up
        for _ in range(arguments.rounds):
            for name, trainer in trainers.items():
                rates[name].append(contest.take_turn([trainer], UPDATES_IN_A_TURN))

    print(f"On one core of {contest.describe_cpu()}; medians (min-max)")
    for name, (epochs, _, _) in runs.items():
        rate = contest.format_spread(rates[name], ",.0f")
        print(f"{name:15}{epochs:5.1f} epochs at {rate} tokens/s")
    costs = ([runs[name][0] / rate for rate in own] for name, own in rates.items())
    ratios = [old / (before + after) for old, before, after in zip(*costs, strict=True)]
    sys.exit(not contest.report_ratios(ratios, TARGET, "times sooner"))


if __name__ == "__main__":
    main()
