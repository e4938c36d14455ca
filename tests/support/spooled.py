"""This module makes spooled corpora, and text that looks like translations, for tests."""

import random
from itertools import count
from pathlib import Path

from mtdist.data.cleaning.spool import spool_corpus
from mtdist.data.readers.corpus import TextCorpus
from mtdist.text.tokenizer import LanguagePair

WORDS = {
    "en": "the dog sees a small house and thank you for this good morning with water".split(),
    "de": "der hund sieht ein kleines haus und danke dir für diesen guten morgen mit saft".split(),
    "fr": "le chien voit une petite maison et merci toi pour cette bonne matinée avec eau".split(),
    "ru": "вот собака видит один малый дом и спасибо тебе за это доброе утро около воды".split(),
    "zh": list("这狗看一小房和谢你为此好晨与水"),
    "ja": list("この犬が見る小さな家と朝の水を"),
}


def make_pairs(size, source="en", target="de", seed=0):
    """Return sentences of 3 to 24 words, with their translations word by word."""
    generator, pairs = random.Random(seed), []
    for _ in range(size):
        words = generator.choices(range(len(WORDS["en"])), k=generator.randint(3, 24))
        pairs.append(tuple(_spell(words, language) for language in (source, target)))
    return pairs


def spool(folder, pairs, languages="en-de", name="corpus", first_row=1):
    rows = [(number, *pair) for number, pair in zip(count(first_row), pairs)]
    direction = LanguagePair(*languages.split("-"))
    corpus = TextCorpus(Path(name), name, direction, (), "", lambda: iter(rows))
    return spool_corpus(corpus, folder / name)


def _spell(words, language):
    return ("" if language in ("zh", "ja") else " ").join(WORDS[language][n] for n in words)
