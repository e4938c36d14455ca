"""From --path to models on their device, and the vocabularies that they share."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mtdist.checkpoint.file import Checkpoint
from mtdist.checkpoint.loading import is_fairseq_file, load_checkpoint
from mtdist.config.common import DataBinConfig, DeviceConfig
from mtdist.config.decoding import DictionaryConfig
from mtdist.data.data_bin import DataBin
from mtdist.decoding.ensemble import Ensemble
from mtdist.model.device import DTYPES, pick_device
from mtdist.text.vocabulary import VocabularyPair


class Models(NamedTuple):
    ensemble: Ensemble
    vocabularies: VocabularyPair
    data_bin: DataBin | None
    """The one that was named. Its dictionaries fit the models."""


def load_models(
    path: Path, where: DictionaryConfig | DataBinConfig, device: DeviceConfig
) -> Models:
    """`path` is one checkpoint, or several with colons between them."""
    first, *others = _split_at_colons(path)
    checkpoint, data_bin = _load_with_data(first, where)
    vocabularies = checkpoint.vocabularies
    if data_bin:  # it may hold sentencepiece models that the checkpoint lacks
        sides = zip(vocabularies, data_bin.vocabularies, strict=True)
        vocabularies = VocabularyPair(
            *(replace(own, subwords=own.subwords or other.subwords) for own, other in sides)
        )
    dtype = DTYPES["fp32" if device.precision == "auto" else device.precision]
    place = pick_device(device)
    models = [checkpoint.build_model().to(place, dtype)]
    models += [load_checkpoint(p, vocabularies).build_model().to(place, dtype) for p in others]
    return Models(Ensemble(models), vocabularies, data_bin)


def _split_at_colons(path: Path) -> list[Path]:
    parts = [Path(part).expanduser() for part in str(path).split(":") if part]
    return parts if parts and not path.exists() else [path]  # a file's own name may hold one


def _load_with_data(
    path: Path, where: DictionaryConfig | DataBinConfig
) -> tuple[Checkpoint, DataBin | None]:
    source, target = where.source_lang, where.target_lang
    if where.data is None:
        return load_checkpoint(path, languages=(source, target)), None

    folder = DataBinConfig(data=where.data, source_lang=source, target_lang=target)
    if is_fairseq_file(path):
        data_bin = DataBin(folder)
        return load_checkpoint(path, data_bin.vocabularies), data_bin
    # Our own files know their direction, and their target's dictionary.
    checkpoint = load_checkpoint(path)
    own = checkpoint.vocabularies
    languages = (own.source.language, own.target.language)
    data_bin = DataBin(folder, default_languages=languages, default_target=own.target)
    own.require_same_ids(data_bin.vocabularies, path)
    return checkpoint, data_bin
