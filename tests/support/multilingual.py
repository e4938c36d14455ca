"""This module trains a tiny model from text, which translates English into two toy languages."""

from functools import cache
from typing import NamedTuple

from mtdist.checkpoint.file import Checkpoint, read_checkpoint
from tests.support.exports import our_best
from tests.support.in_process import InProcessRuns

QUICK = (
    *("--precision", "fp32", "--cpu", "--disable-validation"),
    *("--max-tokens", 300, "--micro-batches-per-update", 1),
)
SENTENCES = ["The dog sees a cat.", "Some birds do not like 😀 <2xx> <span1> <2yy>."]
TARGETS = ("xx", "yy")


class TrainedModel(NamedTuple):
    path: object
    text: object
    """The prefix of the corpus, which also has the untrained languages zz and ru."""
    checkpoint: Checkpoint

    def search(self, sentences, target):
        """Return the best hypothesis of each sentence, found without any command's help."""
        tokenizer = self.checkpoint.tokenizer
        tag = tokenizer.list_tokens("source").index(f"<2{target}>")
        return our_best(self.checkpoint, [[tag, *ids] for ids in tokenizer.encode(sentences)])

    def translate(self, sentences, target):
        return [self.checkpoint.tokenizer.decode(h.tokens) for h in self.search(sentences, target)]


@cache
def train_multilingual(toy_text):
    (folder := toy_text.with_name("multilingual")).mkdir()
    english, toy = ((toy_text / f"valid.{code}").read_text().splitlines() for code in ("en", "xx"))
    sides = {
        "en": english,
        "xx": toy,
        "yy": [f"Ÿ {line[::-1].strip('.')} 😀" for line in toy],
        "zz": [" ".join(reversed(line.split())) for line in toy],
        "ru": ["".join(chr(0x430 + ord(c) % 32) if c != " " else c for c in s) for s in toy],
    }
    for code, lines in sides.items():
        (folder / f"text.{code}").write_text("\n".join(lines) + "\n", "utf-8")
    InProcessRuns(folder, None).train(
        *("text", "--lang-pairs", "en-xx,en-yy", "--no-alignment-check", "--no-cleaning", *QUICK),
        *("--encoder-embed-dim", 32, "--encoder-layers", 1, "--decoder-layers", 1),
        *("--max-update", 70, "--optimizer", "adam", "--lr", 0.02, "--rdrop-alpha", 0),
        *("--dropout", 0, "--max-target-positions", 60),
    ).finish()
    path = folder / "checkpoints" / "checkpoint_last.safetensors"
    return TrainedModel(path, folder / "text", read_checkpoint(path))
