"""This module makes the tokenizer of a new model: one vocabulary for all of its languages."""

import math
from collections.abc import Sequence
from functools import partial

from mtdist.config.sections.tokenizer import SubwordConfig
from mtdist.data.cleaning.spool import Mask, SpooledCorpus
from mtdist.data.process_pool import call_in_worker
from mtdist.text.dictionary import Dictionary
from mtdist.text.directions import list_language_tags
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.pipeline import TextPipeline
from mtdist.text.raw.noise import NoiseMaker
from mtdist.text.subwords.sentencepiece import SentencePieceModel
from mtdist.text.subwords.training import sample_sentences, train_sentencepiece
from mtdist.text.tokenizer import LanguagePair, Tokenizer

_PAIRS_FOR_EACH_NOISY_ONE = 20
_SPARE_IDS = 8  # fine-tuning gives these to the tags of new target languages


def learn_subwords(
    corpora: Sequence[tuple[SpooledCorpus, Mask]], config: SubwordConfig, symbols: Sequence[str]
) -> SentencePieceModel:
    """Train sentencepiece on a sample of the chosen pairs, in which small corpora count more.

    Each of `symbols` becomes a piece, whether or not the text has it.
    """
    roots, lines = [math.sqrt(chosen.sum()) for _, chosen in corpora], list[str]()
    for (corpus, chosen), root in zip(corpora, roots, strict=True):
        rows = corpus.sample_rows(
            chosen, math.ceil(config.spm_sample_lines / 2 * root / sum(roots))
        )
        lines += [side for row in rows for side in row[1:]]
        # A little noise gives pieces to "https://" and to capitals. Other scripts stay bytes.
        noise = NoiseMaker([source for _, source, _ in rows[:2000]])
        for _, source, target in rows[::_PAIRS_FOR_EACH_NOISY_ONE]:
            noisy = noise.add_noise(source, target)
            if all(
                c.isascii() for c in set("".join(noisy).lower()) - set((source + target).lower())
            ):
                lines += noisy
    sample = sample_sentences(lines, len(lines))
    train = partial(train_sentencepiece, sample, config, spells_any_text=True, symbols=symbols)
    return call_in_worker(train, "lower --spm-sample-lines")


def build_tokenizer(model: SentencePieceModel, language_pairs: Sequence[LanguagePair]) -> Tokenizer:
    """Return a tokenizer that has an id for every piece of `model`, and for each language tag."""
    symbols = [*list_language_tags(language_pairs).values(), *model.symbols]
    ranks = {symbol: len(symbols) - index for index, symbol in enumerate(symbols)}
    dictionary = Dictionary.from_counts(ranks, min_fillers=_SPARE_IDS)
    source, target = (TextPipeline(language, dictionary, model) for language in language_pairs[0])
    return NativeTokenizer(source, target).with_languages(language_pairs)
