"""This module declares the options of `mtdist train`."""

import glob
import os
import re

from mtdist.config.options import Values, build, collect_options, flatten, section, to_flag, vary
from mtdist.config.presets import describe_presets
from mtdist.config.sections.checkpoints import CheckpointConfig, RestoreConfig
from mtdist.config.sections.cluster import ClusterConfig
from mtdist.config.sections.corpora import CorporaConfig, CorpusEntry, PreparationConfig
from mtdist.config.sections.data import BatchConfig, DataBinConfig, DataConfig
from mtdist.config.sections.device import DeviceConfig
from mtdist.config.sections.logging import LogConfig
from mtdist.config.sections.model import ModelConfig
from mtdist.config.sections.optimization import OptimizationConfig
from mtdist.config.sections.parallel import LinkConfig, ParallelConfig
from mtdist.config.sections.validation import ERROR_RATE_NEEDS_SPEECH, ValidationConfig
from mtdist.config.value_types import pick_for_epoch
from mtdist.errors import ConfigError

_DATA_BIN_DEFAULTS = {"train_subset": "train", "valid_subset": ["valid"], "upsample_primary": 1}
_TEXT_SUFFIX = re.compile(r"\.(tsv|csv|xlsx?|jsonl?|parquet|tmx|txt)(\.\w+)?$", re.IGNORECASE)


@vary("arch", note=describe_presets())
@vary(
    "data",
    positional=True,
    note="In its place, train takes one or more corpora of text. Each is a file, or the PREFIX of "
    "files named PREFIX.LANG.",
)
@section
class TrainConfig:
    """Train a transformer on text or on a data-bin, on one machine or several."""

    inputs: DataConfig
    text: CorporaConfig
    preparation: PreparationConfig
    batches: BatchConfig
    model: ModelConfig
    optimization: OptimizationConfig
    validation: ValidationConfig
    checkpoints: CheckpointConfig
    restore: RestoreConfig
    log: LogConfig
    parallel: ParallelConfig
    link: LinkConfig
    device: DeviceConfig
    cluster: ClusterConfig

    def __post_init__(self) -> None:
        self._check_inputs()
        optimization = self.optimization
        need_scores = {
            "--patience": optimization.patience > 0,
            "--keep-best-checkpoints": self.checkpoints.keep_best_checkpoints > 0,
            "reduce_lr_on_plateau": optimization.schedule.lr_scheduler == "reduce_lr_on_plateau",
        }
        for setting, is_set in need_scores.items():
            if is_set and self.validation.disable_validation:
                raise ConfigError(f"{setting} needs the scores that --disable-validation forbids.")
        compression = self.link.grad_compress
        need_whole_model = {
            "--balance": self.link.balance,
            "--sync-every": self.link.sync_every > 1,
            f"--grad-compress {compression}": compression in ("int8", "int4"),
            "--optimizer muon": optimization.optimizer == "muon",
        }
        for setting, is_set in need_whole_model.items():
            if is_set and self.parallel.ddp_backend == "fully_sharded":
                raise ConfigError(f"{setting} does not work with --ddp-backend fully_sharded.")
        if self.cluster.min_world_size and self.checkpoints.no_save:
            raise ConfigError("--min-world-size needs the checkpoints that --no-save forbids.")
        if unknown := set(self.restore.inherit_options or ()) - set(collect_options(ModelConfig)):
            raise ConfigError(f"--inherit-options: {min(unknown)} is not a model option.")

    @property
    def is_from_text(self) -> bool:
        """Whether the run trains on corpora of text, and not on a data-bin."""
        return bool(self.preparation.given_options or self.preparation.prepared_folders)

    @property
    def data_bin(self) -> DataBinConfig:
        return build(DataBinConfig, flatten(self.inputs))

    @property
    def corpora(self) -> tuple[CorpusEntry, ...]:
        """The training corpora of a run from text."""
        data = self.inputs.data
        return (CorpusEntry(path=data),) if data else self.text.corpora or ()

    def count_micro_batches_per_update(self, epoch: int) -> int:
        """Count the micro-batches in an update over all ranks, including any that were lost."""
        by_frequency = pick_for_epoch(self.batches.update_freq, epoch)
        by_frequency *= self.cluster.distributed_world_size or 1
        return self.batches.micro_batches_per_update or by_frequency

    def _check_inputs(self) -> None:
        """Refuse the options for a data-bin with text, and those for text with a data-bin."""
        data, given = self.inputs.data, self.preparation.given_options or ()
        if self.text.lang_pairs and self.inputs.target_lang and "target_lang" in given:
            raise ConfigError("Give --lang-pairs, or --source-lang and --target-lang, not both.")
        if data and self.text.corpora:
            raise ConfigError("Give --data or corpora, not both.")
        if not (data or self.text.corpora or self.is_from_text):
            raise ConfigError("--data is required. Name a corpus or a data-bin.")
        if self.is_from_text:
            values, defaults = flatten(self), _DATA_BIN_DEFAULTS
            if wrong := [n for n in defaults if n in given and values[n] != defaults[n]]:
                raise ConfigError(
                    f"{to_flag(wrong[0])} is for the splits of a data-bin. With text, use "
                    "--valid-file, and the weights under corpora."
                )
        elif self.validation.selects_by_error_rate:
            raise ConfigError(ERROR_RATE_NEEDS_SPEECH)
        else:
            values, defaults = flatten(self.text), flatten(build(CorporaConfig, {}))
            if wrong := [n for n in values if values[n] != defaults[n] and n != "cache_dir"]:
                kind = "is a data-bin" if data and data.exists() else "does not exist"
                raise ConfigError(
                    f"{to_flag(wrong[0])} is for training from text, but {data} {kind}."
                )


def names_text(values: Values) -> bool:
    """Return whether unvalidated options name corpora of text, and not a data-bin."""
    if not isinstance(data := values.get("data"), str | os.PathLike):
        return bool(values.get("corpora"))
    path = os.path.expanduser(data)  # noqa: PTH111
    if glob.glob(f"{glob.escape(path)}/dict.*txt"):  # noqa: PTH207
        return False
    if os.path.isfile(path) or _TEXT_SUFFIX.search(path):  # noqa: PTH113
        return True
    # A prefix is told from a mistyped data-bin by its files, which are named after languages.
    codes = [values.get("source_lang"), values.get("target_lang")]
    codes += re.findall(r"\w+", str(values.get("lang_pairs") or ""))
    endings = [glob.escape(str(code)) for code in codes if code] or ["[a-z][a-z]"]
    patterns = (f"{glob.escape(path)}.{end}{more}" for end in endings for more in ("", ".*"))
    return any(map(glob.glob, patterns))
