"""This module turns text into a data-bin, in memory that grows only with the vocabulary."""

import logging
import tempfile
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

from mtdist.config.commands.preprocess import SOURCE, TARGET, PreprocessConfig
from mtdist.data.databin.binarizer import Binarizer
from mtdist.data.databin.destination import LOG_NAME, Destination
from mtdist.data.databin.given_files import CheckpointReader, GivenFiles
from mtdist.data.databin.given_texts import GivenText, GivenTexts
from mtdist.data.databin.text_files import CountedText, TextFile
from mtdist.data.privacy import keep_private
from mtdist.data.process_pool import call_in_worker
from mtdist.data.readers.aligned import require_aligned
from mtdist.errors import ConfigError, DataError
from mtdist.files import staged_folder
from mtdist.text.dictionary import FAIRSEQ_SPECIAL_IDS, Dictionary
from mtdist.text.lines import count_lines
from mtdist.text.pipeline import TextPipeline
from mtdist.text.subword_search import FoundSubwords
from mtdist.text.subwords.sentencepiece import BYTE_PIECES, SentencePieceModel
from mtdist.text.subwords.training import sample_sentences, train_sentencepiece
from mtdist.text.tokenizer import MAX_UNKNOWN_SHARE, measure_unknown_share

logger = logging.getLogger(__name__)


def preprocess(
    config: PreprocessConfig, read_checkpoint: CheckpointReader = lambda path: None
) -> None:
    """Write the data-bin. With `read_checkpoint`, a checkpoint may stand for a dictionary."""
    for note in config.describe_unused_flags():
        logger.warning(note)
    given, is_new = GivenFiles(config, read_checkpoint), not config.destdir.exists()
    with staged_folder(config.destdir) as staging, ExitStack() as scratch_files:
        preprocessor = _Preprocessor(config, given, staging, scratch_files)
        lines = preprocessor.run()
        keep_private(staging, config.destdir, preprocessor.inputs, is_new=is_new)
    if not config.dict_only:
        lines.append(f"Wrote preprocessed data to {config.destdir}")
        logger.info(lines[-1])
    with (config.destdir / LOG_NAME).open("a", encoding="utf-8", errors="surrogateescape") as log:
        log.writelines(f"{line}\n" for line in lines)


class _Preprocessor:
    """This class carries out one run of `mtdist preprocess`. A `side` is SOURCE or TARGET."""

    def __init__(
        self, config: PreprocessConfig, given: GivenFiles, staging: Path, scratch_files: ExitStack
    ) -> None:
        self._config, self._given, self._scratch_files = config, given, scratch_files
        find_text = GivenTexts(config, staging, scratch_files).find
        self._texts = {
            split: [find_text(prefix, side) for side in config.sides]
            for split, prefix in config.prefixes.items()
        }
        self._counted_texts = {
            side: find_text(config.trainpref, side)
            for side in config.counted_sides
            if config.trainpref
        }
        texts = chain(*self._texts.values(), self._counted_texts.values())
        self.inputs = [*(text.path for text in texts), *given.paths]
        self._destination = Destination(config, staging, self.inputs)
        self._subwords = [given.load_subwords(side) for side in (SOURCE, TARGET)]
        self._counted: dict[int, CountedText] = {}
        self._written: dict[str, dict[int, Binarizer]] = {split: {} for split in self._texts}

    def run(self) -> list[str]:
        """Write the files, and return the lines that fairseq would have logged."""
        config = self._config
        if config.subwords.spm_vocab_size:  # training is slow, so faults in the text come first
            for texts in self._texts.values():
                counts = [count_lines(text.read_sentences("checking")) for text in texts]
                require_aligned([text.path for text in texts], counts)
        if config.dictionaries.joined_dictionary:
            dictionaries = [self._make_dictionary([SOURCE, TARGET])] * len(config.sides)
        else:
            dictionaries = [self._make_dictionary([side]) for side in config.sides]
        for side in config.sides:
            self._destination.write_dictionary(side, dictionaries[side])
        for side in config.sides:
            self._write_side(side, dictionaries[side])
            self._destination.write_sentencepiece(side, self._subwords[side])
        for split in self._texts:
            self._align(split)
        return [
            line for side in config.sides for line in self._log_statistics(side, dictionaries[side])
        ]

    def _make_dictionary(self, sides: list[int]) -> Dictionary:
        """Return the given dictionary for `sides`, or count one from their training text."""
        config, options = self._config, self._config.dictionaries
        if given := self._given.load_dictionary(sides):
            return given
        texts = {side: self._counted_texts[side] for side in sides}
        if texts.get(SOURCE) == texts.get(TARGET):
            del texts[TARGET]
        if config.subwords.spm_vocab_size:
            model = self._train_sentencepiece(texts.values())
            for side in sides:
                self._subwords[side] = model
        counts: Counter[str] = Counter()
        for side, text in texts.items():
            counts.update(self._count_symbols(side, text))
        threshold = (options.thresholdsrc, options.thresholdtgt)[sides[0]]
        size = (options.nwordssrc, options.nwordstgt)[sides[0]]
        required = set(BYTE_PIECES) if any(self._subwords[side] for side in sides) else ()
        return Dictionary.from_counts(counts, threshold, size, options.padding_factor, required)

    def _train_sentencepiece(self, texts: Collection[GivenText]) -> SentencePieceModel:
        config = self._config
        paths = dict.fromkeys(str(text.path) for text in texts)
        logger.info("training sentencepiece on %s", " and ".join(paths))
        sentences = chain.from_iterable(text.read_sentences("sampling") for text in texts)
        sample = sample_sentences(sentences, config.subwords.spm_sample_lines)
        return SentencePieceModel(
            call_in_worker(
                lambda: train_sentencepiece(sample, config.subwords).to_bytes(),
                remedy="lower --spm-sample-lines",
            )
        )

    def _count_symbols(self, side: int, text: GivenText) -> dict[str, int]:
        config, subwords = self._config, self._subwords[side]
        scratch_file = None
        if side in config.sides and not config.dict_only:
            scratch_file = tempfile.TemporaryFile(dir=self._destination.staging)  # noqa: SIM115
            self._scratch_files.enter_context(scratch_file)
        file = TextFile(text, subwords.build_segmenter(subwords.symbols) if subwords else None)
        self._counted[side] = CountedText(file, scratch_file)
        counts = self._counted[side].count(config.workers)
        if not (counts or file.head):
            raise DataError(f"{text.path} is empty.")
        if subwords is None:
            return counts
        # A new model's pieces all get an id, so that other text finds none unknown. A given model
        # may be far larger than this corpus needs, but any character may need any of its bytes.
        is_new, byte_pieces = config.subwords.spm_vocab_size is not None, set(BYTE_PIECES)
        pieces = {
            piece: counts.get(piece, 0)
            for piece in subwords.symbols
            if is_new or piece in counts or piece in byte_pieces
        }
        return pieces | counts if file.is_segmented else pieces  # such text may hold tags

    def _write_side(self, side: int, dictionary: Dictionary) -> None:
        """Write one language's splits, and write them again if a better subword model is found."""
        pipeline = TextPipeline(
            self._config.languages[side] or "", dictionary, self._subwords[side]
        )
        for split in self._texts:
            binarizer = self._write_split(split, side, pipeline)
            if not (found := self._find_better_subwords(side, pipeline, binarizer)):
                continue
            better = replace(pipeline, subwords=found.model)
            self._announce_subwords(side, pipeline, binarizer, found)
            if pipeline.subwords:  # the wrong model has spoiled the earlier splits too
                self._subwords[side] = found.model
                for each in self._texts:
                    self._write_split(each, side, better)
                return
            self._write_split(split, side, better)
            if better.sentencepiece:  # a data-bin stores no BPE codes
                pipeline, self._subwords[side] = better, found.model

    def _write_split(self, split: str, side: int, pipeline: TextPipeline) -> Binarizer:
        config = self._config
        text: CountedText | TextFile | None = self._counted.get(side) if split == "train" else None
        if text is None:
            text = TextFile(self._texts[split][side], pipeline.segmenter)
        prefix = self._destination.locate_staged_split(split, side)
        binarizer = self._written[split][side] = Binarizer(
            text, pipeline.dictionary, prefix, config
        )
        binarizer.write()
        return binarizer

    def _find_better_subwords(
        self, side: int, pipeline: TextPipeline, binarizer: Binarizer
    ) -> FoundSubwords | None:
        """Return the dictionary's own subword model, if the text has fewer unknowns with it."""
        file, share, counted = binarizer.file, binarizer.unknown_share, self._counted.get(side)
        if counted and (pipeline.subwords or file is counted.file):
            return None  # the dictionary was counted from text that was split in the same way
        if not pipeline.may_need_other_subwords(file.head, share):
            return None
        for found in self._given.find_subword_models(side, pipeline, file.path):
            if found.model == pipeline.subwords:
                continue
            try:
                encoded = replace(pipeline, subwords=found.model).encode(file.head)
            except ConfigError:  # subword-nmt is missing, and a few unknowns are no reason to stop
                if share > MAX_UNKNOWN_SHARE:
                    raise
                continue
            if measure_unknown_share(encoded, FAIRSEQ_SPECIAL_IDS) < share:
                return found
        return None

    def _announce_subwords(
        self, side: int, pipeline: TextPipeline, binarizer: Binarizer, found: FoundSubwords
    ) -> None:
        """Log why the text is read again with `found`, or refuse if the text is a pipe."""
        share, path = binarizer.unknown_share, binarizer.file.path
        finding = f"{share:.0%} of {path} would be unknown without {found.origin}"
        if not all(texts[side].path.is_file() for texts in self._texts.values()):
            is_sentencepiece = isinstance(found.model, SentencePieceModel)
            remedy = "Give it as --spm-model" if is_sentencepiece else "Apply them first"
            raise DataError(f"{finding}, and a pipe cannot be read again. {remedy}.")
        if pipeline.subwords:
            logger.warning(f"{finding}, which takes the place of --spm-model.")
        else:
            logger.info(f"{finding}, which therefore splits it")

    def _align(self, split: str) -> None:
        """Drop blank last lines that only one side has, and refuse sides of unequal lengths."""
        binarizers = self._written[split].values()
        length = require_aligned(
            [b.file.path for b in binarizers], [b.line_count for b in binarizers]
        )
        for binarizer in binarizers:
            binarizer.drop_blank_end(length)

    def _log_statistics(self, side: int, dictionary: Dictionary) -> list[str]:
        """Log one language's statistics and warnings, and return the lines for the log file."""
        size = f"Dictionary: {len(dictionary)} types"
        binarizers = [written[side] for written in self._written.values()]
        texts = [text for b in binarizers for text in (size, b.summarize())] or [size]
        lines = [f"[{self._config.languages[side]}] {text}" for text in texts]
        for line in lines:
            logger.info(line)
        for binarizer in binarizers:
            binarizer.log_warnings(is_target=side == TARGET)
        return lines
