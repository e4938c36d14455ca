"""These options name the checkpoints to load, and say which ones to save and keep."""

from pathlib import Path
from typing import Annotated

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from mtdist.config.options import PER_NODE, Flag, section
from mtdist.config.value_types import CommaList, Text, UserPath
from mtdist.errors import ConfigError

RESETS = ("optimizer", "lr_scheduler", "dataloader", "meters")


@section
class CheckpointPathConfig:
    """Trained model."""

    path: UserPath
    """The checkpoint to load, which mtdist or fairseq wrote. translate and export also take a
    Hugging Face folder, or a name on the hub."""


@section
class SaveDirConfig:
    """Save folder."""

    save_dir: Annotated[UserPath, PER_NODE] = Path("checkpoints")
    """The folder for the run's checkpoints and logs on this node. If the folder holds a checkpoint
    on any node, the run resumes from it."""


@section
class CheckpointConfig(SaveDirConfig):
    """Saving checkpoints."""

    save_interval: PositiveInt = 1
    """Save a checkpoint every N epochs."""
    save_interval_updates: NonNegativeInt = 0
    """Also validate and save every N updates. 0 turns this off."""
    save_interval_minutes: NonNegativeFloat = 10
    """Also save checkpoint_last when it is this many minutes old, which limits the work that a
    crash can lose. 0 turns this off."""
    no_epoch_checkpoints: Annotated[bool, PER_NODE] = False
    """Do not keep a checkpoint of each epoch, only checkpoint_last and checkpoint_best."""
    keep_last_epochs: Annotated[int, PER_NODE] = -1
    """Keep the checkpoints of only the last N epochs. 0 or less keeps all."""
    keep_interval_updates: Annotated[int, PER_NODE] = -1
    """Keep only the last N checkpoints that --save-interval-updates saved. 0 or less keeps all."""
    keep_interval_updates_pattern: Annotated[int, PER_NODE] = -1
    """With --keep-interval-updates: also keep the checkpoints whose update number is a multiple of
    N. -1 turns this off."""
    keep_best_checkpoints: int = -1
    """Also keep the N checkpoints with the best validation scores. -1 turns this off."""
    no_save_optimizer_state: bool = False
    """Leave the optimizer's state out of all checkpoints except checkpoint_last."""
    no_save: bool = False
    """Save no checkpoints. If the save folder holds a run, nothing in it is changed."""


@section
class RestoreConfig:
    """Starting from a checkpoint.

    These flags take effect only the first time that you run the command. After that, the same
    command resumes the run. They are read only on node0.
    """

    restore_file: Annotated[UserPath | None, PER_NODE] = None
    """Continue training from this checkpoint, which mtdist or fairseq wrote, even if the save
    folder already holds a run."""
    finetune_from_model: Annotated[UserPath | None, PER_NODE] = None
    """Start a new run from this checkpoint, Hugging Face folder, or model on the hub, such as
    facebook/nllb-200-distilled-600M. It is the same as --restore-file with all four --reset-*
    flags."""
    continue_once: Annotated[UserPath | None, PER_NODE] = None
    """Like --restore-file, but only if the save folder has no checkpoint to resume from."""
    reset_optimizer: Annotated[bool, PER_NODE] = False
    """Reset the optimizer, the update count, the learning rate schedule and the best score."""
    reset_lr_scheduler: Annotated[bool, PER_NODE] = False
    """Reset the state of reduce_lr_on_plateau. The other schedulers have no state."""
    reset_dataloader: Annotated[bool, PER_NODE] = False
    """Start from the beginning of epoch 1."""
    reset_meters: Annotated[bool, PER_NODE] = False
    """Reset the best score, the --patience count and the time that --stop-time-hours counts."""
    inherit_options: Annotated[CommaList[Text] | None, Flag(per_node=True, hidden=True)] = None
    """The model options to take from the checkpoint. Unless --arch names a preset, the default is
    all that no flag or config file sets."""

    def __post_init__(self) -> None:
        if self.finetune_from_model and self.restore_file not in (None, Path("checkpoint_last.pt")):
            raise ConfigError("Give --finetune-from-model or --restore-file, not both.")

    @property
    def resets(self) -> list[str]:
        """The parts of the training state that start afresh, named as in `RESETS`."""
        return [p for p in RESETS if self.finetune_from_model or getattr(self, f"reset_{p}")]
