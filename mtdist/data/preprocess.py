"""Parallel text to a data-bin. Every pass streams, so memory does not grow with the corpus."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from mtdist.config.preprocess import PreprocessConfig
from mtdist.data.data_bin import dictionary_path, subwords_path
from mtdist.data.index_formats import TokenCoding
from mtdist.data.indexed import Block, write_indexed
from mtdist.data.split_files import split_prefix
from mtdist.errors import DataError
from mtdist.files import staged_folder
from mtdist.text.dictionary import UNK, Dictionary
from mtdist.text.lines import COMPRESSED_SUFFIXES, in_chunks, read_lines, read_sentences
from mtdist.text.subwords import SubwordModel
from mtdist.text.vocabulary import Vocabulary, VocabularyPair, split

logger = logging.getLogger(__name__)

SOURCE, TARGET = 0, 1
_CHUNK_LINES = 2000
_SUSPICIOUS_UNKNOWN_SHARE = 0.2


def preprocess(config: PreprocessConfig) -> None:
    splits = {name: _parallel_files(prefix, config) for name, prefix in _prefixes(config).items()}
    with staged_folder(config.destdir) as staging:
        vocabularies = _vocabularies(splits.get("train", []), config)
        for side, vocabulary in enumerate(vocabularies):
            _write_vocabulary(vocabulary, staging, config.destdir)
            for name, files in splits.items():
                prefix = split_prefix(staging, name, vocabularies.languages, vocabulary.language)
                chunks = _encode(files[side], vocabulary, config)
                coding = TokenCoding.fairseqs("mmap", len(vocabulary.dictionary))
                write_indexed(prefix, map(Block.of, chunks), coding)
    logger.info("Wrote preprocessed data to %s", config.destdir)


def _prefixes(config: PreprocessConfig) -> dict[str, Path]:
    prefixes = {"train": config.trainpref} if config.trainpref else {}
    for name, listed in (("valid", config.validpref), ("test", config.testpref)):
        prefixes |= {f"{name}{i or ''}": prefix for i, prefix in enumerate(listed or ())}
    return prefixes


def _parallel_files(prefix: Path, config: PreprocessConfig) -> list[Path]:
    """The source and target files of a split, read once so that any fault in them shows now."""
    files = [_find_text(f"{prefix}.{lang}") for lang in (config.source_lang, config.target_lang)]
    counts = [sum(1 for _ in read_lines(file, config.encoding)) for file in files]
    if counts[SOURCE] != counts[TARGET]:
        raise DataError(
            f"{files[SOURCE]} has {counts[SOURCE]} lines, but {files[TARGET]} has "
            f"{counts[TARGET]}. Line N of one must translate line N of the other."
        )
    if not counts[SOURCE]:
        raise DataError(f"{files[SOURCE]} and {files[TARGET]} are empty.")
    return files


def _find_text(name: str) -> Path:
    for suffix in ("", *COMPRESSED_SUFFIXES):
        if Path(name + suffix).exists():
            return Path(name + suffix)
    raise DataError(
        f"There is no file {name}, plain or compressed. "
        "A prefix is the path of the text without its '.LANG' ending."
    )


def _vocabularies(train_files: Sequence[Path], config: PreprocessConfig) -> VocabularyPair:
    options = config.dictionaries
    given_models = config.subwords.spm_model or ()
    subwords = [SubwordModel.load(given_models[i]) if given_models else None for i in (0, -1)]
    dictionaries = []
    for sides in [[SOURCE, TARGET]] if options.joined_dictionary else [[SOURCE], [TARGET]]:
        if config.subwords.spm_vocab_size:
            files = [train_files[side] for side in sides]
            logger.info("training sentencepiece on %s", " and ".join(map(str, files)))
            text = chain.from_iterable(read_sentences(file, config.encoding) for file in files)
            model = SubwordModel.train(text, config.subwords)
            for side in sides:
                subwords[side] = model

        if given := next(
            filter(None, ((options.srcdict, options.tgtdict)[s] for s in sides)), None
        ):
            dictionary = Dictionary.load(given)
        else:
            counts: Counter[str] = Counter()
            for side in sides:
                counts.update(_count_symbols(train_files[side], subwords[side], config))
            threshold = (options.thresholdsrc, options.thresholdtgt)[sides[0]]
            size = (options.nwordssrc, options.nwordstgt)[sides[0]]
            dictionary = Dictionary.from_counts(counts, threshold, size, options.padding_factor)
        dictionaries += [dictionary] * len(sides)
    languages = (config.source_lang, config.target_lang)
    return VocabularyPair(*map(Vocabulary, languages, dictionaries, subwords))


def _count_symbols(
    file: Path, subwords: SubwordModel | None, config: PreprocessConfig
) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for chunk in in_chunks(read_sentences(file, config.encoding), _CHUNK_LINES):
        counts.update(chain.from_iterable(split(chunk, subwords, config.workers)))
    if subwords is None:
        return counts
    # A new model's pieces all get an id, so that other text finds none unknown. A given model may
    # be far larger than this corpus needs.
    keep_unseen = config.subwords.spm_vocab_size is not None
    return {piece: counts[piece] for piece in subwords.pieces() if keep_unseen or counts[piece]}


def _write_vocabulary(vocabulary: Vocabulary, staging: Path, destdir: Path) -> None:
    language, dictionary = vocabulary.language, vocabulary.dictionary
    existing = dictionary_path(destdir, language)
    if existing.exists() and Dictionary.load(existing) != dictionary:
        raise _would_change(existing, "keep the dictionaries with --srcdict and --tgtdict")
    dictionary_path(staging, language).write_bytes(dictionary.as_text().encode())
    if vocabulary.subwords:
        existing = subwords_path(destdir, language)
        if existing.exists() and existing.read_bytes() != vocabulary.subwords.serialized:
            raise _would_change(existing, f"keep it with --spm-model {existing}")
        subwords_path(staging, language).write_bytes(vocabulary.subwords.serialized)
    logger.info("[%s] Dictionary: %d types", language, len(dictionary))


def _would_change(existing: Path, alternative: str) -> DataError:
    return DataError(
        f"{existing} exists and would change, which would spoil the data made with it.\n"
        f"Choose another --destdir, or {alternative}."
    )


def _encode(
    file: Path, vocabulary: Vocabulary, config: PreprocessConfig
) -> Iterator[list[list[int]]]:
    sentences = tokens = unknowns = 0
    for chunk in in_chunks(read_sentences(file, config.encoding), _CHUNK_LINES):
        encoded = vocabulary.encode(chunk, config.workers)
        sentences += len(encoded)
        tokens += sum(map(len, encoded))
        unknowns += sum(ids.count(UNK) for ids in encoded)
        yield encoded
    share = unknowns / tokens
    logger.info(
        f"[{vocabulary.language}] {file}: {sentences} sents, {tokens} tokens, "
        f"{100 * share:.3}% replaced (by <unk>)"
    )
    if share > _SUSPICIOUS_UNKNOWN_SHARE:
        logger.warning(
            f"{share:.0%} of {file} is unknown to the dictionary. Is it split into subwords as "
            "the dictionary's text was? Raw text needs --spm-model or --spm-vocab-size."
        )
