"""Reading a checkpoint of either kind, ours or fairseq's. The content tells which, not the name."""

from pathlib import Path

from mtdist.checkpoint.fairseq.dictionaries import Languages
from mtdist.checkpoint.fairseq.reader import FairseqFile
from mtdist.checkpoint.file import Checkpoint, is_pickled, read_checkpoint
from mtdist.config.options import Values, flatten
from mtdist.text.vocabulary import VocabularyPair


def load_checkpoint(
    path: Path,
    vocabularies: VocabularyPair | None = None,
    *,
    for_training: bool = False,
    languages: Languages = (None, None),
) -> Checkpoint:
    """Read the model, and the training state only if it is asked for.

    `vocabularies` are the data's, and must fit the model. Our files keep their own. fairseq's have
    none, so they get these, or else the ones beside the file, among which `languages` choose.
    """
    if is_fairseq_file(path):
        return FairseqFile(path).as_checkpoint(vocabularies, languages, for_training)
    checkpoint = read_checkpoint(path, for_training=for_training)
    if vocabularies:
        checkpoint.vocabularies.require_same_ids(vocabularies, path)
    return checkpoint


def stored_model_options(path: Path) -> Values:
    """The value of every `ModelConfig` option."""
    stored = FairseqFile(path) if is_fairseq_file(path) else read_checkpoint(path)
    return flatten(stored.model_config)


def is_fairseq_file(path: Path) -> bool:
    try:
        return is_pickled(path)
    except OSError:  # `read_checkpoint` explains it
        return False
