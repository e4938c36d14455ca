"""This module holds `evaluate`, which scores models and given translations on test corpora."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from mtdist.config.commands.evaluate import EvaluationConfig
from mtdist.config.parsing.resolve import resolve
from mtdist.config.sections.corpora import CorpusEntry
from mtdist.data.readers.corpus import TextCorpus
from mtdist.data.readers.opening import open_corpus
from mtdist.decoding.saved_translations import choose_files, save_translations
from mtdist.decoding.systems import GivenSystem, ModelSystem, Systems, open_systems
from mtdist.errors import ConfigError, DataError
from mtdist.metrics.bleu_tokenizers import require_installed
from mtdist.metrics.evaluation_scores import Evaluation, score_systems
from mtdist.metrics.evaluation_sets import EvaluationSet, find_unseen_lines, read_evaluation_set
from mtdist.metrics.given_translations import line_up
from mtdist.text.tokenizer import LanguagePair


def evaluate(
    systems: Systems,
    test_file: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    **options: Any,
) -> list[Evaluation]:
    """Score the systems on each direction of each test corpus, as `mtdist evaluate` does.

    `systems` is a path, a list of systems, or a dict of them by name. A system is the path of a
    model or of a file of translations, or a list of translations. `options` are the command's
    flags: `evaluate(["base.pt", "tuned.pt"], "test.tsv", train_file="train.tsv", beam=4)`.
    """
    config = resolve(EvaluationConfig, [], options | {"test_file": test_file})
    require_installed(config.tokenization.sacrebleu_tokenizer)
    opened = open_systems(systems, config)
    models = [system for system in opened if isinstance(system, ModelSystem)]
    directions = _choose_directions(models, config)
    test_sets = _read_test_sets(opened, directions, config)
    translations = {
        system: line_up(system.name, system.sentences, test_sets)
        if isinstance(system, GivenSystem)
        else {}
        for system in opened
    }
    training = _open_corpora(config.train_file or (), directions, config)
    files = choose_files(opened, test_sets, training, config.save_translations)
    unseen = find_unseen_lines(test_sets, training) if training else {}

    for model in models:
        for test_set, lines in model.translate(test_sets, config.translator):
            if files:
                save_translations(lines, files[model, test_set])
            translations[model][test_set] = test_set.select_scored(lines)
    return [
        score_systems(
            test_set,
            [(s.name, translations[s][test_set]) for s in opened if test_set in translations[s]],
            unseen.get(test_set),
            config.tokenization.sacrebleu_tokenizer,
        )
        for test_set in test_sets
    ]


def _choose_directions(
    models: Sequence[ModelSystem], config: EvaluationConfig
) -> list[LanguagePair]:
    """Return the directions that the options name. The models supply what those leave open."""
    if config.lang_pairs:
        return [LanguagePair(*pair.split("-")) for pair in config.lang_pairs]
    languages, directions = config.translator.dictionaries, []
    for entry in config.test_file:
        source = entry.source or languages.source_lang
        target = entry.target or languages.target_lang
        offered = [p for model in models for p in model.tokenizer.list_directions(source, target)]
        if not (found := [LanguagePair(source, target)] if source and target else offered):
            raise ConfigError(f"{entry.path} needs its languages: give -s and -t, or --lang-pairs.")
        directions += found
    return directions


def _open_corpora(
    entries: Iterable[CorpusEntry], directions: Iterable[LanguagePair], config: EvaluationConfig
) -> list[TextCorpus]:
    wanted = list(dict.fromkeys(directions))
    return [corpus for entry in entries for corpus in open_corpus(entry, wanted, config.format)]


def _read_test_sets(
    systems: Sequence[GivenSystem | ModelSystem],
    directions: Sequence[LanguagePair],
    config: EvaluationConfig,
) -> list[EvaluationSet]:
    """Read the test sets. Each needs a system, and each model needs a test set."""
    corpora = _open_corpora(config.test_file, directions, config)
    held = dict.fromkeys(corpus.languages for corpus in corpora)
    if config.lang_pairs and (missing := [pair for pair in directions if pair not in held]):
        raise DataError(f"--lang-pairs names {missing[0]}, but no test corpus holds it.")
    unserved = set(held)
    for system in systems:
        pairs = list(filter(system.translates, held) if isinstance(system, ModelSystem) else held)
        if isinstance(system, ModelSystem) and not pairs:
            raise DataError(
                f"{system.name} translates {system.tokenizer.languages}, but the test sets are "
                f"{','.join(map(str, held))}. Leave it out, or add a --test-file for it."
            )
        unserved.difference_update(pairs)
    if unserved:
        raise DataError(f"No model translates {min(unserved)}. Leave that direction out.")
    checks = not config.no_alignment_check
    return [read_evaluation_set(corpus, checks_alignment=checks) for corpus in corpora]
