"""This module decides what an attempt starts from: nothing, the last checkpoint or a named one."""

import logging
from dataclasses import dataclass, field, replace

from mtdist.checkpoint.file import Checkpoint, Tensors, read_checkpoint
from mtdist.checkpoint.folder import SaveFolder
from mtdist.checkpoint.names import LAST, has_last_checkpoint
from mtdist.cluster.worker.group import Group
from mtdist.cluster.worker.supervisor_link import SupervisorLink
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, build, flatten, flatten_shared, to_flag
from mtdist.config.presets import apply_preset
from mtdist.config.sections.model import LORA_NEEDS_PRETRAINED, ModelConfig
from mtdist.config.sections.tokenizer import BPE_MARK
from mtdist.errors import ConfigError, DataError
from mtdist.model.pretrained.spec import PretrainedSpec
from mtdist.text.raw.sentences import consists_of_paragraphs
from mtdist.text.subwords.marks import SENTENCEPIECE, detect_subwords, remove_marks
from mtdist.text.tokenizer import Tokenizer
from mtdist.training.data import TrainingData
from mtdist.training.from_text.late_checkpoint import require_choices_of
from mtdist.training.saving.restoring import (
    make_restore_request,
    read_train_state,
    restore_checkpoint,
    switch_to_other_data,
)
from mtdist.training.saving.sync import (
    Heartbeat,
    broadcast_checkpoint,
    make_shared_id,
    read_newest_checkpoint,
    synchronize_folders,
)
from mtdist.training.train_state import TrainState

logger = logging.getLogger(__name__)

_SAMPLE_SENTENCES = 200


@dataclass
class StartingPoint:
    """An attempt begins with this model and this training state."""

    run_id: str
    model: ModelConfig
    tokenizer: Tokenizer
    train_state: TrainState
    weights: Tensors = field(default_factory=dict)
    """The weights by name. It is empty if the model is to be initialised at random."""
    optimizer: Tensors = field(default_factory=dict)
    """The optimizer's moments. It is empty if they start at zero."""
    is_restored: bool = False
    """Whether a restore or a reset has made this state, so that it has yet to be saved."""
    pretrained: PretrainedSpec | None = None

    @property
    def is_resumed(self) -> bool:
        """Whether this is the state of the run's own last checkpoint."""
        return bool(self.weights) and not self.is_restored


def find_starting_point(
    data: TrainingData, folder: SaveFolder, group: Group, supervisor: SupervisorLink
) -> StartingPoint:
    """Return the same starting point on every rank. Only rank 0 reads a file that flags name."""
    config, heartbeat = data.config, supervisor.heartbeat
    is_restart = any(group.all_gather_list(supervisor.assignment.has_had_checkpoint))
    had_checkpoint = has_last_checkpoint(folder.path)
    last = _read_last_checkpoint(config, folder, group, heartbeat)
    if last and group.rank == 0 and not had_checkpoint:
        require_choices_of(last, data)
    if is_restart and not last:
        raise DataError(
            f"The run has restarted, but its checkpoints are gone from {folder.path} on every "
            "node.\nPut them back, or run the same command again to start from the beginning."
        )
    fingerprints, restored = _fingerprint_shards(data, heartbeat), None
    if group.rank == 0:
        restored = restore_checkpoint(data, folder, last, fingerprints, is_restart=is_restart)
    restored = broadcast_checkpoint(restored, group, heartbeat)
    if checkpoint := restored or last:
        start = _start_from_checkpoint(checkpoint, data, folder, is_restored=restored is not None)
    else:
        start = _start_from_scratch(data)

    if _has_paragraphs(data):
        start.tokenizer = start.tokenizer.with_paragraphs(True)

    new_id = make_shared_id(group)
    # A run that does not save gets an id of its own, so that dashboards keep it apart.
    start.run_id = new_id if config.checkpoints.no_save else start.run_id or new_id
    _adopt_state_of_rank_0(start, group)
    if start.model.lora_rank and not start.pretrained:
        raise ConfigError(LORA_NEEDS_PRETRAINED)
    if checkpoint and (differences := checkpoint.model_config.list_shape_differences(start.model)):
        raise ConfigError(
            f"The checkpoint holds a model of another shape: {'; '.join(differences)}.\n"
            "Use its own flags (a run's are in its config.yaml), or another --save-dir."
        )
    if has_other_data := start.train_state.has_other_data(fingerprints):
        switch_to_other_data(start.train_state, data)
    start.train_state.shard_fingerprints = fingerprints
    if has_other_data or start.is_restored:
        # A save never deletes a checkpoint of an earlier stage.
        start.train_state.stage = _find_highest_stage(folder, group) + 1
    if not config.checkpoints.no_save:
        _require_no_other_run(folder, start.run_id)
    return start


def _read_last_checkpoint(
    config: TrainConfig, folder: SaveFolder, group: Group, heartbeat: Heartbeat
) -> Checkpoint | None:
    if config.checkpoints.no_save:
        return read_newest_checkpoint(folder, group, heartbeat)
    if synchronize_folders(folder, group, heartbeat):
        return read_checkpoint(folder.get_path(LAST), for_training=True)
    return None


def _fingerprint_shards(data: TrainingData, heartbeat: Heartbeat) -> list[str]:
    """Return the fingerprint of each shard's training pairs."""
    fingerprints = []
    for epoch in range(1, data.num_shards + 1):
        fingerprints.append(data.open_corpus(epoch).fingerprint)
        heartbeat()
    return fingerprints


def _has_paragraphs(data: TrainingData) -> bool:
    """Return whether most training sources hold several sentences. Text was surveyed already."""
    tokenizer = data.tokenizer
    if data.config.is_from_text:
        return tokenizer.reads_paragraphs
    sources = data.open_corpus(epoch=1).source
    sample = range(0, len(sources), max(1, len(sources) // _SAMPLE_SENTENCES))
    lines = [tokenizer.decode(sources[index].tolist(), side="source") for index in sample]
    if scheme := detect_subwords(lines):
        mark = SENTENCEPIECE if scheme == SENTENCEPIECE else BPE_MARK
        lines = [remove_marks(line, mark) for line in lines]
    return consists_of_paragraphs(lines, tokenizer.language_pairs[0].source)


def _start_from_scratch(data: TrainingData) -> StartingPoint:
    config, model = data.config, data.config.model
    if inherited := config.restore.inherit_options:  # with no checkpoint, the preset fills them in
        given = {name: value for name, value in flatten(model).items() if name not in inherited}
        model = build(ModelConfig, apply_preset(given))
    # The request counts as applied, so that a restart does not reset what has been trained.
    request = make_restore_request(config)
    train_state = TrainState(data.plan(epoch=1), restores=[request] if request else [])
    return StartingPoint("", model, data.tokenizer, train_state)


def _start_from_checkpoint(
    checkpoint: Checkpoint, data: TrainingData, folder: SaveFolder, *, is_restored: bool
) -> StartingPoint:
    config, training, path = data.config, checkpoint.training, folder.get_path(LAST)
    assert training
    tokenizer = checkpoint.tokenizer.with_new_symbols_of(data.tokenizer)
    tokenizer.require_same_ids(data.tokenizer, path)
    tokenizer = tokenizer.with_subword_models_of(data.tokenizer)
    stored = flatten(checkpoint.model_config)
    inherited = {option: stored[option] for option in config.restore.inherit_options or ()}
    model = build(ModelConfig, flatten(config.model) | inherited)

    train_state = read_train_state(checkpoint, data)
    position = f"epoch {train_state.epoch} @ {train_state.num_updates} updates"
    logger.info("Loaded checkpoint %s (%s)", "to start from" if is_restored else path, position)
    if changes := _list_changes(training.options, flatten_shared(replace(config, model=model))):
        logger.info("changed since the checkpoint: %s", "; ".join(changes))
    wanted = config.optimization.optimizer
    if training.optimizer and (used := training.options["optimizer"]) != wanted:
        raise ConfigError(
            f"The checkpoint holds the state of --optimizer {used}, which {wanted} cannot use. "
            "Add --reset-optimizer."
        )
    if not training.optimizer and not is_restored and train_state.num_updates:
        logger.warning("%s has no optimizer state, so the update count starts again", path)
        train_state.reset(["optimizer"], data.plan(epoch=1))
    tensors = checkpoint.weights, training.optimizer
    return StartingPoint(
        training.run_id, model, tokenizer, train_state, *tensors, is_restored, checkpoint.pretrained
    )


def _list_changes(stored: Values, current: Values) -> list[str]:
    def describe(option: str, value: object) -> object:
        unset = "fixed" if option == "lr_scheduler" else "not set"  # the default is a fixed rate
        return unset if value is None else value

    changes = []
    for option in filter(stored.__contains__, current):
        old, new = describe(option, stored[option]), describe(option, current[option])
        if old != new:
            changes.append(f"{to_flag(option)} was {old} and is {new}")
    return changes


def _adopt_state_of_rank_0(start: StartingPoint, group: Group) -> None:
    """Make the ranks agree, since their checkpoints are only known to hold the same tensors."""
    model, state = group.all_gather_list([flatten(start.model), start.train_state.to_values()])[0]
    start.model, start.train_state = build(ModelConfig, model), TrainState.from_values(state)


def _find_highest_stage(folder: SaveFolder, group: Group) -> int:
    """Return the highest stage of any checkpoint on any node."""
    own = max((summary.stage for summary in folder.read_summaries().values()), default=0)
    return int(max(group.all_gather_list(own)))


def _require_no_other_run(folder: SaveFolder, run_id: str) -> None:
    for name, summary in folder.read_summaries().items():
        if summary.run_id != run_id:
            path = folder.get_path(name)
            raise DataError(
                f"This run would overwrite {path}, which belongs to another run.\nContinue that "
                f"run with --restore-file {path}, move it away, or choose another --save-dir."
            )
