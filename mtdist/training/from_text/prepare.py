"""This module turns the options of a run from text into complete options and prepared data."""

import importlib
import logging
import math
import operator
from contextlib import ExitStack
from pathlib import Path

from mtdist.audio.clips import CLIP_POSITIONS
from mtdist.checkpoint.names import has_last_checkpoint
from mtdist.cluster.placement import Placement
from mtdist.config.choices.data import choose_data_options, count_held_out_pairs
from mtdist.config.choices.facts import CorpusSize, Hardware
from mtdist.config.choices.pretrained import choose_finetuning_options
from mtdist.config.choices.speech import choose_speech_options
from mtdist.config.choices.stored import keep_stored_choices
from mtdist.config.choices.training import choose_training_options
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, build, collect_options, to_flag
from mtdist.config.sections.corpora import CorporaConfig
from mtdist.config.sections.tokenizer import SubwordConfig
from mtdist.data.mixture import compute_repeats
from mtdist.data.prepared.preparer import PreparedData, Preparer
from mtdist.data.process_pool import call_in_worker, count_cores
from mtdist.errors import ConfigError, DataError
from mtdist.terminal import enable_progress_bars
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.text.raw.placeholders import has_placeholders
from mtdist.text.tokenizer import Tokenizer
from mtdist.training.from_text.node_config import apply_choices, get_given_options
from mtdist.training.from_text.pretrained import collect_advice, extend_tokenizer
from mtdist.training.from_text.requirements import StartingModel, require_suitable_model
from mtdist.training.from_text.starting_tokenizer import (
    adopt_directions,
    adopt_subwords,
    require_known_text,
)
from mtdist.training.from_text.tables import log_choices, log_data

logger = logging.getLogger(__name__)

# A time limit needs a rough speed before anything has run. The schedule then follows the clock.
_FLOPS_PER_CORE, _FLOPS_PER_GPU = 6e10, 1e13
_NOISY_PAIR_LENGTH = 1.35  # in lengths of a clean pair


def prepare_run(config: TrainConfig, placement: Placement, gpus: int) -> TrainConfig:
    """Read, clean and tokenize the text, and return a config with every choice made."""
    given, shows_progress = get_given_options(config), not config.log.progress.no_progress_bar
    with enable_progress_bars(wanted=shows_progress):
        start = _read_starting_model(config)
    pretrained = start.pretrained if start else None
    require_suitable_model(config, start)
    earlier = start.options if start else {}
    stored = keep_stored_choices(earlier.get("choices") or {}, given, earlier)
    with enable_progress_bars(wanted=shows_progress), ExitStack() as stack:
        preparer = Preparer(config, stack, judges_any_direction=bool(pretrained))
        survey, language_pairs = preparer.text.survey, preparer.language_pairs
        pairs = sum(corpus.kept for corpus in survey.corpora)
        size = CorpusSize(
            pairs, survey.characters, survey.alphabet, survey.has_spaces, len(language_pairs)
        )
        tokenizer = _adopt_tokenizer(start, preparer, config) if start else None
        choices = _choose_data(size, given, tokenizer) | stored
        data = preparer.prepare(build(CorporaConfig, choices | given), tokenizer)
        if start and tokenizer:
            require_known_text(data, tokenizer, start.path)
        if not config.validation.disable_validation and _needs_held_out_pairs(data, given, pairs):
            choices["valid_size"] = count_held_out_pairs(size)
            data = preparer.prepare(build(CorporaConfig, choices | given), tokenizer)
        log_data(preparer.text, data)

    size = _count_tokens(size, data, tokenizer, choices | given)
    hardware = _estimate_hardware(placement, gpus)
    if start and pretrained and isinstance(tokenizer, PretrainedTokenizer):
        choose = choose_speech_options if language_pairs[0].is_speech else choose_finetuning_options
        advice = collect_advice(pretrained, tokenizer)
        choices |= choose(size, hardware, choices | given, start.model, advice)
    else:
        choices |= _choose_training(size, hardware, choices | given, start)
    log_choices(choices, is_resumed=bool(stored))
    return apply_choices(config, choices, data.folders)


def _choose_data(size: CorpusSize, given: Values, tokenizer: Tokenizer | None) -> Values:
    """Choose the options for the data. A run that has a `tokenizer` learns no subwords."""
    choices = choose_data_options(size, given)
    if tokenizer:
        choices = {n: v for n, v in choices.items() if n not in collect_options(SubwordConfig)}
    can_learn_to_copy = has_placeholders(tokenizer) if tokenizer else "spm_model" not in given
    if "noise_share" in choices and not can_learn_to_copy:
        choices["noise_share"] = 0.0  # another tool's vocabulary may not even spell the noise
    return choices


def _needs_held_out_pairs(data: PreparedData, given: Values, pairs: int) -> bool:
    """Return whether the given validation sets cannot judge, and refuse a run that has none."""
    if not data.manifest.valid:
        raise DataError(
            f"No pair of the {pairs:,} is held out for validation. Give more text, a "
            "--valid-file or a --valid-size, or pass --disable-validation."
        )
    if (first := data.manifest.valid[0]).can_judge or "valid_size" in given:
        return False
    logger.warning(
        f"nearly all of {first.name} stands in the training text, so pairs that are held out "
        "choose the best checkpoint"
    )
    return True


def _count_tokens(
    size: CorpusSize, data: PreparedData, tokenizer: Tokenizer | None, options: Values
) -> CorpusSize:
    """Return `size` with the tokens of the corpora, and of an epoch that mixes them.

    A batch counts a pair's longer side. That is taken to be the target, unless the clip or the
    prompt alone is longer.
    """
    counts, parts = data.ids.parts, data.manifest.training
    weights, languages = [part.weight for part in parts], parts[0].languages
    shortest = tokenizer.get_source_frame(languages).size if tokenizer else 0
    shortest = CLIP_POSITIONS if languages.is_speech else shortest
    tokens = [max(count.target_tokens, shortest * count.pairs) for count in counts]
    repeats = compute_repeats([c.pairs for c in counts], weights, options["sampling_temperature"])
    with_noise = 1 + _NOISY_PAIR_LENGTH * options["noise_share"]
    per_epoch = with_noise * sum(map(operator.mul, tokens, repeats))
    return size._replace(tokens=sum(tokens), tokens_per_epoch=math.ceil(per_epoch))


def _choose_training(
    size: CorpusSize, hardware: Hardware, given: Values, start: StartingModel | None
) -> Values:
    """Choose the training options. Those of a run that is continued fill in only what it lacks."""
    if start is None:
        return choose_training_options(size, hardware, given)
    model = {name: value for name, value in start.model.items() if name != "arch"}
    earlier = start.options.get("choices") or {}
    # The optimizer's stored state fits no other optimizer.
    fixed = {n: v for n, v in start.options.items() if n == "optimizer" and n not in given}
    is_finetuning = not earlier or earlier.keys() >= model.keys()
    fresh = choose_training_options(size, hardware, fixed | given, model if is_finetuning else None)
    return fresh | fixed


def _estimate_hardware(placement: Placement, gpus: int) -> Hardware:
    local_ranks = len(placement.local_ranks)
    flops = _FLOPS_PER_GPU * local_ranks if gpus else _FLOPS_PER_CORE * count_cores()
    total_flops = flops * placement.world_size / local_ranks
    return Hardware(placement.nominal_world_size, total_flops, has_gpus=bool(gpus))


def _read_starting_model(config: TrainConfig) -> StartingModel | None:
    restore = config.restore
    named = restore.restore_file or restore.finetune_from_model or restore.continue_once
    if not (named or has_last_checkpoint(config.checkpoints.save_dir)):
        return None

    def read() -> Values | None:
        module = importlib.import_module("mtdist.training.from_text.starting_model")
        fields: Values | None = module.describe_starting_model(config)
        return fields

    fields = call_in_worker(read, "use a machine that can hold the checkpoint")
    return StartingModel(**fields) if fields else None


def _adopt_tokenizer(start: StartingModel, preparer: Preparer, config: TrainConfig) -> Tokenizer:
    """Return the checkpoint's tokenizer for the languages of this run."""
    given = get_given_options(config)
    spm_files = [Path(path) for path in given.get("spm_model") or ()]
    for name, option in collect_options(SubwordConfig).items():
        harmless = (None, option.field.default, start.options.get(name))
        if name != "spm_model" and given.get(name) not in harmless:
            raise ConfigError(
                f"{to_flag(name)} is for a new vocabulary, but this run takes that of {start.path}."
                " Drop the flag, or start from scratch in another --save-dir."
            )
    tokenizer = start.tokenizer.with_prompt(config.text.prompting)
    origin, is_continued = start.path, bool(start.options)
    if isinstance(tokenizer, PretrainedTokenizer):
        added = given.get("add_languages") or ()
        return extend_tokenizer(
            tokenizer, preparer, added, origin, is_continued=not start.is_new_run
        )
    tokenizer = adopt_subwords(tokenizer, spm_files, origin)
    return adopt_directions(tokenizer, preparer.language_pairs, origin, is_continued=is_continued)
