"""What test_training.py needs of fairseq, in one process: `python record_training.py JOBS RATES`.

JOBS is JSON. Each command line of its `runs` is trained, for its log. For each of its `schedules`,
every update's learning rate goes to RATES, with epochs that end in the given validation `scores`.
"""

import json
import sys
from pathlib import Path

import torch
from fairseq import optim, options
from fairseq.optim.lr_scheduler import build_lr_scheduler
from fairseq.trainer import Trainer
from fairseq_cli import train


def rates_of(flags, scores, updates_in_epoch):
    """The calls that fairseq-train makes, to a trainer with no model."""
    settings = options.parse_args_and_arch(options.get_training_parser(), flags)
    settings.total_num_update = float(getattr(settings, "total_num_update", 0))  # Hydra would
    trainer, rates = Trainer.__new__(Trainer), []
    trainer.quantizer = None
    trainer._optimizer = optim.build_optimizer(settings, [torch.zeros(1, requires_grad=True)])
    trainer._lr_scheduler = build_lr_scheduler(settings, trainer._optimizer)
    trainer.set_num_updates(0)
    for epoch, score in enumerate(scores, start=1):
        trainer.lr_step_begin_epoch(epoch)
        for _ in range(updates_in_epoch):
            rates.append(trainer.get_lr())
            trainer.set_num_updates(len(rates))
        trainer.lr_step(epoch, score)
    return rates


def main(jobs_file, rates_file):
    jobs = json.loads(jobs_file.read_text())
    rates = [
        rates_of(flags, jobs["scores"], jobs["updates_in_epoch"]) for flags in jobs["schedules"]
    ]
    rates_file.write_text(json.dumps(rates))
    for flags in jobs["runs"]:
        sys.argv = ["fairseq-train", *flags]
        train.cli_main()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
