"""This module loads a checkpoint of mtdist's or of fairseq's. The file's content tells which."""

from dataclasses import replace
from pathlib import Path

from mtdist.checkpoint.file import Checkpoint, read_checkpoint, read_training_options
from mtdist.checkpoint.file_types import is_pickled, is_pretrained
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values
from mtdist.config.sections.data import DataBinConfig
from mtdist.data.databin.reader import DataBin
from mtdist.errors import DataError
from mtdist.interop.fairseq.dictionaries import Languages
from mtdist.interop.fairseq.reader import FairseqFile
from mtdist.interop.fairseq.training_state import ScoreMaker
from mtdist.interop.huggingface.reader import read_pretrained
from mtdist.text.native_tokenizer import as_native
from mtdist.text.tokenizer import Tokenizer


def load_checkpoint(
    path: Path,
    tokenizer: Tokenizer | None = None,
    *,
    languages: Languages = (None, None),
    with_weights: bool = True,
) -> Checkpoint:
    """Load the model and its tokenizer, without the resume state.

    `tokenizer` is the data's, and must fit the model. mtdist's files keep their own tokenizer.
    fairseq's have none, so they take this one, or else the dictionaries of `languages` in the
    file's folder. Without `with_weights`, the weights may be left out.
    """
    if is_fairseq_file(path):
        checkpoint = FairseqFile(path).to_checkpoint(tokenizer, path.parent, languages)
    elif is_pretrained(path):
        checkpoint = read_pretrained(path)
    else:
        checkpoint = read_checkpoint(path, with_weights=with_weights)
    own = checkpoint.tokenizer
    if checkpoint.pretrained:
        if all(languages):
            own.choose_direction(*languages)  # which explains a language that the model lacks
    elif not own.list_directions(*languages):
        raise DataError(
            f"{path} translates {own.languages}. Check --source-lang and --target-lang."
        )
    if tokenizer:
        own.require_same_ids(tokenizer, path)
    return checkpoint


def load_with_data(
    path: Path,
    data: Path | None,
    source: str | None,
    target: str | None,
    *,
    with_weights: bool = True,
) -> tuple[Checkpoint, DataBin | None]:
    """Load a model, and the data-bin if one is named, and check that the two have the same ids.

    The checkpoint decides the direction if it can, and takes over any sentencepiece model that
    only the data-bin has.
    """
    config = DataBinConfig(data=data, source_lang=source, target_lang=target) if data else None
    if is_fairseq_file(path):
        file = FairseqFile(path)
        folder = file.find_dictionary_folder(config.shards[0] if config else None, (source, target))
        checkpoint = file.to_checkpoint(None, folder, (source, target))
    else:
        languages = (None, None) if config else (source, target)
        checkpoint = load_checkpoint(path, languages=languages, with_weights=with_weights)
    if config is None:
        return checkpoint, None
    own = as_native(checkpoint.tokenizer)
    # A data-bin has one direction, which must be asked for if the model has several.
    directed = own
    if len(own.language_pairs) > 1:
        directed = own.with_languages([own.choose_direction(source, target)])
    data_bin = DataBin(config, model_tokenizer=directed)
    directed.require_same_ids(data_bin.tokenizer, path)
    return replace(checkpoint, tokenizer=own.with_subword_models_of(data_bin.tokenizer)), data_bin


def load_for_training(
    path: Path,
    config: TrainConfig,
    tokenizer: Tokenizer,
    make_score: ScoreMaker | None,
    *,
    with_optimizer: bool,
) -> Checkpoint:
    """Load a checkpoint with its resume state, for the run that `config` describes.

    The other arguments supply what another trainer's file lacks: `tokenizer` is the data's, and
    `make_score` is None if the run does not validate. Without `with_optimizer`, the optimizer's
    state may be left out.
    """
    if is_fairseq_file(path):
        file = FairseqFile(path)
        return file.to_resumable_checkpoint(config, tokenizer, make_score, with_optimizer)
    if is_pretrained(path):
        if not config.is_from_text:
            raise DataError(f"{path} splits text in its own way, so train it on the text itself.")
        return read_pretrained(path)
    return read_checkpoint(path, for_training=True)


def load_training_options(path: Path) -> Values:
    """Return the options of the run that trained the model, as far as the file stores them."""
    if is_fairseq_file(path):
        return FairseqFile(path).training_options
    return {} if is_pretrained(path) else read_training_options(path)


def is_fairseq_file(path: Path) -> bool:
    try:
        return is_pickled(path)
    except OSError:  # `read_checkpoint` explains the error
        return False
