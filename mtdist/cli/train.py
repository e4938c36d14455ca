from mtdist.config.flags import parse_flags
from mtdist.config.train import TrainConfig
from mtdist.training.launch import train


def run(arguments: list[str]) -> None:
    train(parse_flags(TrainConfig, "mtdist train", arguments))
