"""This module fits a pretrained tokenizer to the languages and the characters of a run's text."""

import logging
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path

from mtdist.config.choices.pretrained import Advice
from mtdist.data.prepared.preparer import Preparer
from mtdist.data.prepared.survey import CleanedCorpus
from mtdist.errors import ConfigError, DataError
from mtdist.logs import escape_controls
from mtdist.model.pretrained.spec import PretrainedSpec
from mtdist.text.pretrained.language_codes import UnknownLanguageError
from mtdist.text.pretrained.prompt import TEXT
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.text.scripts import normalize_language
from mtdist.text.tokenizer import SIDES, LanguagePair

logger = logging.getLogger(__name__)

_SAMPLE_PAIRS = 200_000  # of each corpus
_MIN_OCCURRENCES, _MAX_NEW_CHARACTERS = 5, 4000
_CHARACTERS_SHOWN = 20


def collect_advice(spec: PretrainedSpec, tokenizer: PretrainedTokenizer) -> Advice:
    """Return what the choices need to know about the model and its task."""
    family, spoken = tokenizer.family, tokenizer.description.spoken_lang
    targets = {normalize_language(pair.target) for pair in tokenizer.language_pairs}
    return Advice(
        family.choose_learning_rate(spec.config),
        family.label_smoothing,
        family.choose_micro_batch(spec.config),
        translates_speech=bool(spoken and targets != {normalize_language(spoken)}),
    )


def extend_tokenizer(
    stored: PretrainedTokenizer,
    preparer: Preparer,
    added_languages: Sequence[str],
    origin: Path,
    *,
    is_continued: bool,
) -> PretrainedTokenizer:
    """Return the tokenizer for the run's directions, with the tags and characters that it lacks."""
    trained = preparer.language_pairs
    tokenizer = stored.with_languages(trained)
    if is_continued and set(trained) != set(stored.language_pairs):
        raise DataError(
            f"{origin} is trained on {stored.languages}, but the text is {tokenizer.languages}.\n"
            "Choose another --save-dir. To start from this model there, pass "
            f"--finetune-from-model {shlex.quote(str(origin))}."
        )
    if not is_continued:
        tokenizer = _add_languages(tokenizer, added_languages)
        tokenizer = _add_characters(tokenizer, preparer.text.cleaned)
    _require_distinct_targets(tokenizer)
    for languages in sorted(preparer.judged_directions.difference(trained)):
        tokenizer.require_same_medium(languages)
        tokenizer.family.require_known(languages)
    for languages in trained:
        _log_prefixes(tokenizer, languages)
    return tokenizer


def _add_languages(tokenizer: PretrainedTokenizer, added: Sequence[str]) -> PretrainedTokenizer:
    if unused := set(added).difference(*tokenizer.language_pairs):
        raise ConfigError(f"--add-languages names {min(unused)}, but no training corpus holds it.")
    if tags := tokenizer.family.list_new_tags(added):
        if not tokenizer.has_shared_vocabulary:
            raise ConfigError("--add-languages needs a model with one vocabulary for both sides.")
        logger.info("new language tags: %s", " ".join(tags))
    tokenizer = tokenizer.with_tokens(tags=tags)
    for languages in tokenizer.language_pairs:
        tokenizer.family.require_trainable(languages, added)
    return tokenizer


def _require_distinct_targets(tokenizer: PretrainedTokenizer) -> None:
    """Refuse two target languages that the model would be asked for in the same way."""
    for first, second in combinations(tokenizer.language_pairs, 2):
        asked = [
            (tokenizer.get_source_frame(pair), tokenizer.get_target_prefix(pair))
            for pair in (first, second)
        ]
        if first.source == second.source and asked[0] == asked[1]:
            finding = f"The model has one code for both {first.target} and {second.target}."
            raise UnknownLanguageError(second.target, finding)


def _add_characters(
    tokenizer: PretrainedTokenizer, corpora: Iterable[CleanedCorpus]
) -> PretrainedTokenizer:
    """Add the frequent characters that would be unknown, and report the others."""
    missing = _count_missing_characters(tokenizer, corpora)
    ranked = sorted(missing, key=lambda character: (-missing[character], character))
    frequent = [c for c in ranked[:_MAX_NEW_CHARACTERS] if missing[c] >= _MIN_OCCURRENCES]
    frequent = frequent if tokenizer.has_shared_vocabulary else []
    if frequent:
        logger.info("the model lacks these characters, which are added: %s", _show(frequent))
    if rare := ranked[len(frequent) :]:
        logger.warning("the model lacks these characters, which stay unknown: %s", _show(rare))
    return tokenizer.with_tokens(characters=frequent)


def _count_missing_characters(
    tokenizer: PretrainedTokenizer, corpora: Iterable[CleanedCorpus]
) -> Counter[str]:
    """Count the characters that have no token, as the tokenizer's normalisation leaves them."""
    vocabulary, unknown, missing = tokenizer.vocabulary, tokenizer.special_ids.unk, Counter[str]()
    for corpus in corpora:
        rows = corpus.pairs.sample_rows(corpus.kept, _SAMPLE_PAIRS)
        for column, side in enumerate(SIDES, 1):
            text = unicodedata.normalize("NFC", "".join(str(row[column]) for row in rows))
            for written, count in Counter(text).items():
                for character in "".join(vocabulary.normalize(written, side).split()):
                    if unknown in vocabulary.split(character, side):
                        missing[character] += count
    return missing


def _show(characters: Sequence[str]) -> str:
    more = len(characters) - _CHARACTERS_SHOWN
    shown = escape_controls(" ".join(characters[:_CHARACTERS_SHOWN]))
    return shown + f" and {more:,} more" * (more > 0)


def _log_prefixes(tokenizer: PretrainedTokenizer, languages: LanguagePair) -> None:
    if prompt := tokenizer.family.render_prompt(languages):
        logger.info("%s: the prompt is %r", languages, TEXT.join(prompt))
        return
    prefixes = tokenizer.family.make_prefixes(languages)
    source, target = ("".join(tokens).replace("▁", " ").strip() for tokens in prefixes)
    parts = [
        f'each {side} begins with "{text}"'
        for side, text in zip(SIDES, (source, target), strict=True)
        if text
    ]
    if parts:
        logger.info("%s, as %s has it: %s", languages, tokenizer.family.name, ", and ".join(parts))
