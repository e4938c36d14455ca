"""This package says how each family of models is told its languages. Each has one file."""

from mtdist.text.pretrained.families.bart import Bart
from mtdist.text.pretrained.families.family import Family
from mtdist.text.pretrained.families.llama import Llama
from mtdist.text.pretrained.families.m2m100 import M2M100
from mtdist.text.pretrained.families.madlad import Madlad
from mtdist.text.pretrained.families.marian import Marian
from mtdist.text.pretrained.families.mbart import MBart50
from mtdist.text.pretrained.families.nllb import Nllb
from mtdist.text.pretrained.families.t5 import T5
from mtdist.text.pretrained.families.whisper import Whisper

FAMILIES: tuple[type[Family], ...] = (
    Marian,
    Nllb,
    M2M100,
    MBart50,
    Bart,
    Madlad,
    T5,
    Llama,
    Whisper,
)
"""A model belongs to the first of these that claims it."""
