"""This module passes what node0 has prepared on to the other nodes of a run.

Only node0 chooses options and tokenizes. Another node reads its own copy of the text just to prove
that it holds the same, and then fetches the choices, the tokenizer and the ids.
"""

import glob
import hashlib
import json
import logging
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from mtdist.cluster.job import JoinData, TextInputs
from mtdist.cluster.net.handshake import TOKEN_VARIABLE
from mtdist.cluster.net.rendezvous import announce_preparation
from mtdist.cluster.placement import Placement
from mtdist.cluster.supervisor.join_client import request_data
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import build, flatten, flatten_shared, to_flag
from mtdist.config.sections.corpora import CacheConfig
from mtdist.data.cache import Cache
from mtdist.data.prepared.preparer import Preparer
from mtdist.data.readers.corpus import Row
from mtdist.errors import ClusterError, DataError, OutdatedChoicesError
from mtdist.logs import silence_loggers
from mtdist.terminal import enable_progress_bars
from mtdist.text.tokenizer import LanguagePair
from mtdist.training.data import DataSummary
from mtdist.training.from_text.node_config import (
    RETENTION_OPTIONS,
    apply_choices,
    get_given_options,
    keep_inheritable,
)
from mtdist.training.from_text.prepare import prepare_run

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_DESCRIPTION_CHARACTERS = 300


def prepare_and_launch(
    config: TrainConfig,
    placement: Placement,
    gpus: int,
    launch: Callable[[TrainConfig, Placement, TextInputs | None], T],
) -> T:
    """Call `launch` with a complete config, and again whenever node0's choices have changed.

    They can change if node0 has lost its checkpoints: it then chooses anew, and returns to the
    run's own choices once another node has sent it a checkpoint.
    """
    if 0 not in placement.local_ranks:
        _require_own_copy(config, placement)
    needs_preparing = config.is_from_text and not config.preparation.prepared_folders
    while True:
        prepared, inputs = _prepare(config, placement, gpus) if needs_preparing else (config, None)
        try:
            return launch(prepared, placement, inputs)
        except OutdatedChoicesError as error:
            if not needs_preparing:
                raise ClusterError(f"{error}\nJoin again, as node0's log shows.") from None
            logger.warning("%s Preparing the run again.", error)


def make_join_data(
    config: TrainConfig, summary: DataSummary, inputs: TextInputs | None
) -> JoinData:
    """Return what node0 offers to other nodes. It names none of node0's paths."""
    options = keep_inheritable(flatten(config)) | summary.languages
    return JoinData(options, summary.files, config.preparation.choices, inputs)


def make_folder_for_copies(config: CacheConfig, key: str) -> Path:
    """Return the private folder for the files from node0 that `key` stands for."""
    cache = Cache(config.folder)
    folder = cache.get("fetched", key, lambda folder: None)  # a download fills it file by file
    cache.prune()
    return folder


def _prepare(
    config: TrainConfig, placement: Placement, gpus: int
) -> tuple[TrainConfig, TextInputs | None]:
    if not (address := placement.rendezvous):
        return prepare_run(config, placement, gpus), None
    if 0 in placement.local_ranks:
        with announce_preparation(address):
            prepared = prepare_run(config, placement, gpus)
            with silence_loggers("mtdist.data"):  # the readers have said all that they have to say
                return prepared, _describe_inputs(config)

    logger.info("reading this node's copy of the text, to compare it with node0's")
    inputs = _describe_inputs(config)
    make_folder = partial(make_folder_for_copies, config.text.cache)
    offer, folders = request_data(placement, config.cluster, inputs, make_folder)
    logger.info("node0 has made the tokenizer and the choices, which its log shows")
    # node0 made no choice about the checkpoints to keep if a flag there said it.
    unset = RETENTION_OPTIONS - get_given_options(config).keys()
    retention = {name: offer.options.get(name) for name in unset}
    values = flatten(apply_choices(config, offer.choices or {}, [*folders, *inputs.own_folders]))
    return build(TrainConfig, values | retention), inputs


def _require_own_copy(config: TrainConfig, placement: Placement) -> None:
    """Tell a node that lacks the training data how it can take part all the same."""
    for path in (entry.path for entry in config.corpora):
        is_list_of_shards = not config.is_from_text and ":" in str(path)
        if not (path.exists() or is_list_of_shards or glob.glob(f"{glob.escape(str(path))}.*")):  # noqa: PTH207
            raise DataError(
                f"{path} does not exist on this node.\nCopy it from node0. Or set "
                f"{TOKEN_VARIABLE} to node0's token, which its log shows unless you have set one, "
                f"and fetch the data with: mtdist join {shlex.quote(str(placement.rendezvous))}"
            )


def _describe_inputs(config: TrainConfig) -> TextInputs:
    """Describe the text and the flags that this node was given, whatever its paths and formats."""
    with enable_progress_bars(wanted=not config.log.progress.no_progress_bar), ExitStack() as stack:
        preparer = Preparer(config, stack, judges_any_direction=True)  # node0 has checked them
    survey, shared = preparer.text.survey, flatten_shared(config)
    valid, test = (
        [_measure_judging_file(parts) for _, parts in files]
        for files in (preparer.valid_files, preparer.test_files)
    )
    corpora = zip(preparer.text.corpora, survey.corpora, strict=True)
    # Differences are shown to any node with the training text, so no whole hash stands in these.
    facts = {
        "training text": f"checksum {_hash(survey.digest)[:8]}",
        "corpora": _join(f"{counts.kept} {corpus.languages} pairs" for corpus, counts in corpora),
        "weights": _join(str(entry.weight) for entry in config.corpora),
        "--valid-file": _join(f"{size} pairs with checksum {sha[:8]}" for size, sha in valid),
        "--test-file": _join(f"{size} pairs with checksum {sha[:8]}" for size, sha in test),
    }
    flags = {to_flag(n): str(v) for n, v in get_given_options(config).items() if n in shared}
    proof = _hash([survey.digest, valid, test])
    return TextInputs(facts | flags, bytes.fromhex(survey.digest), proof, preparer.clip_folders)


def _measure_judging_file(parts: Sequence[tuple[LanguagePair, Sequence[Row]]]) -> tuple[int, str]:
    """Return the number of pairs in a validation or test set, and their hash."""
    pairs = [(languages, *row[1:]) for languages, rows in parts for row in rows]
    return len(pairs), _hash(pairs)


def _join(descriptions: Iterable[str]) -> str:
    """Join the descriptions to one that fits in a message, however many they are."""
    text = ", ".join(descriptions) or "none"
    if len(text) <= _MAX_DESCRIPTION_CHARACTERS:
        return text
    return f"{text[:_MAX_DESCRIPTION_CHARACTERS]}... (checksum {_hash(text)[:8]})"


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
