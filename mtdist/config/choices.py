"""This module chooses the options that a run from text leaves out.

The choices are a pure function of the corpus, the options that were given, and the hardware.
docs/training.md lists the tiers, and says which of them were measured.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from mtdist.config.options import Values
from mtdist.config.presets import PRESETS, set_both_sides
from mtdist.config.sections.model import ModelConfig

_BYTE_PIECES = 256
_SAMPLE_CHARACTERS = 25_000_000  # this bounds the memory that sentencepiece takes
_MIN_PAIRS_FOR_BLEU = 10_000  # a model of fewer pairs matches too few 4-grams for a steady BLEU
_VALIDATIONS_IN_A_RUN = 12
_MIN_UPDATES = 1000  # under a limit, a smaller model or batch that gets this many does better
_MIN_EPOCHS_TO_OVERFIT = 10
_PADDING_FACTOR = 1.08  # padding counts towards --max-tokens
_MIN_EPOCHS, _MAX_EPOCHS, _FINETUNING_EPOCHS = 20, 100, 10
_NOISY_PAIRS_PER_EPOCH = 10_000

# A stored choice lapses if the user now sets an option from which it followed.
_FOLLOWS_FROM = {
    "max_epoch": {"max_update"},
    "max_update": {"max_epoch"},
    "max_tokens": {"batch_size"},
    "micro_batches_per_update": {"update_freq", "batch_size", "max_tokens"},
    "lr": {"optimizer"},
    "weight_decay": {"optimizer"},
    "label_smoothing": {"criterion"},
    "patience": {"disable_validation"},
}


class CorpusSize(NamedTuple):
    """This tuple holds all that the choices know about the training text."""

    pairs: int = 100_000
    characters: int = 12_000_000
    """The number of characters on both sides."""
    alphabet: int = 100
    """The number of different characters, without the very rare ones."""
    has_spaces: bool = True
    """Whether spaces separate the words of every target language."""
    language_pairs: int = 1
    tokens: int = 2_000_000
    """The number of target tokens. It is known only once the tokenizer has been made."""
    tokens_per_epoch: int = 2_000_000
    """The number of target tokens in an epoch, after weights and temperature, with the noise."""


class Hardware(NamedTuple):
    """The choices use the number of ranks for the batch, and their speed for a time limit."""

    world_size: int = 1
    flops: float = 1e11


class _RunLength(NamedTuple):
    """This tuple estimates the length of a run."""

    own_epochs: int
    """The number of epochs that the run takes if the user sets no end."""
    updates: int
    updates_per_epoch: int


@dataclass(frozen=True)
class _Tier:
    """A tier is a recipe for corpora of up to `max_corpus_tokens` target tokens."""

    max_corpus_tokens: float
    layers: tuple[int, int]
    width: int
    ffn_width: int
    dropout: float
    batch_tokens: int
    micro_batches: int
    updates: int
    """The length of a run on a corpus of a typical size for this tier."""
    published_rate: float | None = None
    """Adam's learning rate, in a tier that follows a published recipe."""

    @property
    def is_published(self) -> bool:
        """Whether the tier uses Adam and inverse_sqrt. The others use Muon and R-Drop."""
        return self.published_rate is not None

    @property
    def flops_per_token(self) -> float:
        """The cost of training on a target token and a source token, without R-Drop."""
        (encoder, decoder), width = self.layers, self.width
        feed_forward = 2 * width * self.ffn_width * (encoder + decoder)
        output_layer = 24 * width**2  # vocabularies grow with the corpus, as widths do
        return 6 * (width**2 * (4 * encoder + 8 * decoder) + feed_forward + output_layer)


_TIERS = (
    _Tier(100e3, (3, 2), 128, 384, 0.2, 1024, 2, 1800),
    _Tier(300e3, (3, 2), 160, 448, 0.15, 2048, 2, 1800),
    _Tier(1e6, (4, 3), 192, 512, 0.15, 4096, 2, 2900),  # configs/multi30k.yaml
    _Tier(3e6, (6, 3), 256, 1024, 0.15, 4096, 2, 10_000),
    _Tier(20e6, (6, 6), 512, 1024, 0.3, 4096, 2, 50_000, 5e-4),  # configs/iwslt14.yaml
    _Tier(400e6, (6, 6), 512, 2048, 0.1, 28_672, 8, 100_000, 7e-4),  # configs/wmt-base.yaml
    _Tier(math.inf, (6, 6), 1024, 4096, 0.1, 28_672, 8, 300_000, 5e-4),  # configs/wmt-big.yaml
)


def choose_data_options(size: CorpusSize, given: Values) -> Values:
    """Choose the options that must be known before the text is tokenized."""
    pairs = size.pairs // size.language_pairs
    needs_held_out = not (given.get("valid_file") or given.get("disable_validation"))
    # A piece must occur often to be learned, so the vocabulary grows only with the corpus's root.
    pieces = min(32_000, 1.85 * math.sqrt(size.characters) + _BYTE_PIECES + size.alphabet)
    choices: Values = {
        "valid_size": min(1000, pairs // 10, max(200, pairs // 20)) if needs_held_out else 0,
        # Learning to copy takes a number of examples, and not a share of them.
        "noise_share": round(min(0.12, max(0.02, _NOISY_PAIRS_PER_EPOCH / size.pairs)), 2),
        "sampling_temperature": 1.5 if size.language_pairs > 1 else 1.0,  # as in fairseq
    }
    if "spm_model" not in given:
        line_length = size.characters / size.pairs / 2
        choices |= {
            "spm_vocab_size": max(500 * round(pieces / 500), 2 * size.alphabet + 2 * _BYTE_PIECES),
            "spm_model_type": "bpe",
            "spm_character_coverage": 0.9999,
            "spm_sample_lines": max(1000, min(300_000, int(_SAMPLE_CHARACTERS / line_length))),
        }
    return _without(choices, given)


def choose_training_options(
    size: CorpusSize, hardware: Hardware, given: Values, trained_model: Values | None = None
) -> Values:
    """Choose all other options. `trained_model` holds the options of a model to fine-tune."""
    tier, is_finetuning = _choose_tier(size, hardware, given), trained_model is not None
    if is_finetuning:
        updates = max(200, _FINETUNING_EPOCHS * size.tokens_per_epoch // tier.batch_tokens)
        tier = replace(tier, updates=min(tier.updates, updates))
    elif not tier.is_published:
        tier = replace(
            tier, updates=max(tier.updates, _MIN_EPOCHS * size.tokens // tier.batch_tokens)
        )
    is_own_recipe = not (tier.is_published or is_finetuning or "arch" in given)

    # The number of tokens that the run will train on decides how much it can overfit.
    tokens: float = _count_planned_tokens(tier, size, given)
    affordable = _count_affordable_tokens(tier, hardware, given)
    overfits = min(tokens, affordable / 2) >= _MIN_EPOCHS_TO_OVERFIT * size.tokens
    choices = _choose_regularization(tier, overfits, is_own_recipe, given)
    choices |= trained_model or _choose_shape(tier, given)
    tokens = max(1, min(tokens, affordable / (2 if choices["rdrop_alpha"] else 1)))
    choices |= _choose_batch(tier, tokens, hardware.world_size, given)
    width = (choices | given)["encoder_embed_dim"]
    choices |= _choose_optimizer(tier, width, is_own_recipe, is_finetuning, given)

    length = _estimate_length(tier, size, hardware.world_size, tokens, choices | given)
    choices |= _choose_schedule(tier, length, is_finetuning, given)
    return _without(choices | _choose_validation(size, length, given), given)


def keep_stored_choices(stored: Values, given: Values, stored_options: Values) -> Values:
    """Return the choices of an earlier start that still hold with the options given now."""
    changed = {name for name, value in given.items() if value != stored_options.get(name)}
    return {
        name: value
        for name, value in _without(stored, given).items()
        if changed.isdisjoint(_FOLLOWS_FROM.get(name, ()))
    }


def _choose_tier(size: CorpusSize, hardware: Hardware, given: Values) -> _Tier:
    """Return the corpus's tier, or a smaller one if the limits would cut its run far too short."""
    index = next(i for i, tier in enumerate(_TIERS) if size.tokens <= tier.max_corpus_tokens)
    for tier in _TIERS[index:0:-1]:
        needed = max(_MIN_UPDATES, tier.updates // 10) * tier.batch_tokens
        if _count_affordable_tokens(tier, hardware, given) >= needed:
            return tier
    return _TIERS[0]


def _count_affordable_tokens(tier: _Tier, hardware: Hardware, given: Values) -> float:
    """Estimate how many tokens the time limit allows without R-Drop."""
    hours: float = given.get("stop_time_hours") or math.inf
    return hours * 3600 * hardware.flops / tier.flops_per_token


def _count_planned_tokens(tier: _Tier, size: CorpusSize, given: Values) -> int:
    """Estimate how many tokens the run trains on if no time limit stops it."""
    by_epochs = given.get("max_epoch", 0) * size.tokens_per_epoch
    by_updates = given.get("max_update", 0) * tier.batch_tokens
    own = min(tier.updates * tier.batch_tokens, _MAX_EPOCHS * size.tokens_per_epoch)
    return int(min(filter(None, (by_epochs, by_updates)), default=own))


def _estimate_length(
    tier: _Tier, size: CorpusSize, world_size: int, tokens: float, options: Values
) -> _RunLength:
    micro_batches = options.get("micro_batches_per_update") or (
        world_size * options.get("update_freq", [1])[0]
    )
    by_sentences = options.get("batch_size", math.inf) * size.tokens / size.pairs
    batch = micro_batches * min(options.get("max_tokens", math.inf), by_sentences)
    epoch = size.tokens_per_epoch * _PADDING_FACTOR
    epochs = min(_MAX_EPOCHS, max(1, round(tier.updates * tier.batch_tokens / epoch)))
    per_epoch = math.ceil(epoch / batch)
    given_ends = (options.get("max_update"), options.get("max_epoch", 0) * per_epoch)
    updates = min(filter(None, given_ends), default=math.ceil(tokens / batch))
    if options.get("stop_time_hours"):
        updates = min(updates, math.ceil(tokens / batch))
    return _RunLength(epochs, updates, per_epoch)


def _choose_shape(tier: _Tier, given: Values) -> Values:
    """Choose a shape that fits together with any widths and heads that were given."""
    if "arch" in given:
        preset = PRESETS.get(given["arch"], {}) | given
        width = preset.get("encoder_embed_dim", ModelConfig.encoder_embed_dim)
        is_shared = preset.get("decoder_embed_dim", width) == width
        return {"encoder_embed_dim": width, "share_all_embeddings": is_shared}
    sides = ("encoder", "decoder")
    multiple = math.lcm(*(given.get(f"{side}_attention_heads", 1) for side in sides))
    own_width = math.ceil(tier.width / multiple) * multiple
    width = int(given.get("encoder_embed_dim") or given.get("decoder_embed_dim") or own_width)
    ffn_width = given.get("encoder_ffn_embed_dim") or width * tier.ffn_width // tier.width
    shape = set_both_sides(embed_dim=width, ffn_embed_dim=ffn_width, normalize_before=True)
    for side, layers in zip(sides, tier.layers, strict=True):
        side_width = int(given.get(f"{side}_embed_dim") or width)
        most = max(4, side_width // 64)
        heads = max(count for count in range(1, min(most, 64) + 1) if side_width % count == 0)
        shape |= {f"{side}_layers": layers, f"{side}_attention_heads": heads}
    shape["share_all_embeddings"] = given.get("decoder_embed_dim", width) == width
    return shape | {"activation_fn": "relu" if tier.is_published else "gelu"}


def _choose_regularization(
    tier: _Tier, overfits: bool, may_use_rdrop: bool, given: Values
) -> Values:
    is_strong = overfits and may_use_rdrop
    smoothing = 0.0 if given.get("criterion") == "cross_entropy" else 0.2 if is_strong else 0.1
    return {
        "dropout": tier.dropout if overfits else 0.1,
        "attention_dropout": 0.05 if is_strong else 0.0,
        "word_dropout": 0.05 if is_strong else 0.0,
        "rdrop_alpha": 2.0 if is_strong else 0.0,
        "label_smoothing": smoothing,
    }


def _choose_batch(tier: _Tier, tokens: float, world_size: int, given: Values) -> Values:
    """Choose the size of an update, and divide it into micro-batches that every rank shares in."""
    if "batch_size" in given:
        return {}
    batch = tier.batch_tokens
    while batch > 2048 and tokens / batch < _MIN_UPDATES and not given.get("max_update"):
        batch //= 2
    if "update_freq" in given:
        count = world_size * given["update_freq"][0]
        return {"max_tokens": min(4096, max(512, batch // count))}
    count = round(batch / given["max_tokens"]) if "max_tokens" in given else tier.micro_batches
    count = given.get("micro_batches_per_update") or (
        math.ceil(max(1, count) / world_size) * world_size
    )
    return {"micro_batches_per_update": count, "max_tokens": min(4096, max(512, batch // count))}


def _choose_optimizer(
    tier: _Tier, width: int, prefers_muon: bool, is_finetuning: bool, given: Values
) -> Values:
    is_sharded = given.get("ddp_backend") == "fully_sharded"
    optimizer = given.get("optimizer") or ("muon" if prefers_muon and not is_sharded else "adam")
    # The best rate falls as the width grows.
    if is_finetuning:
        rate = 0.1 / width
    elif optimizer == "muon":
        rate = min(0.01, 1.92 / width)
    else:
        rate = (width == tier.width and tier.published_rate) or min(0.002, 0.3 / width)
    return {
        "optimizer": optimizer,
        "lr": [float(f"{rate:.1g}")],
        "weight_decay": 0.15 if optimizer == "muon" else 0.0001,
        "adam_betas": [0.9, 0.98],
        "clip_norm": 1.0,
    }


def _choose_schedule(tier: _Tier, length: _RunLength, is_finetuning: bool, given: Values) -> Values:
    """Choose the end of the run, and a learning rate that has decayed by then."""
    has_given_end = bool(given.get("max_epoch") or given.get("max_update"))
    has_limit = has_given_end or given.get("stop_time_hours")
    is_endless = not has_given_end and ("max_epoch" in given or "max_update" in given)
    if len(given.get("lr", ())) > 1 or "force_anneal" in given:
        scheduler = "fixed"
    elif is_endless or (tier.is_published and not (has_limit or is_finetuning)):
        scheduler = "inverse_sqrt"
    else:
        scheduler = "trapezoid"
    scheduler = given.get("lr_scheduler", scheduler)
    if given.get("warmup_updates") == 0 and "lr_scheduler" not in given:
        scheduler = "fixed" if scheduler == "inverse_sqrt" else scheduler
    warmup = min(4000, max(1, length.updates // (10 if tier.is_published else 20)))
    choices: Values = {"lr_scheduler": scheduler, "warmup_updates": warmup}
    if scheduler in ("cosine", "polynomial_decay"):  # these count in updates
        choices["max_update"] = max(length.updates, given.get("warmup_updates", warmup) + 1)
    elif not (has_given_end or is_endless):
        ends = {"max_update": tier.updates}, {"max_epoch": length.own_epochs}
        choices |= ends[0] if tier.is_published else ends[1]
    if scheduler == "trapezoid":
        choices["lr_decay_by_time"] = True
    elif not (has_limit or given.get("disable_validation")):
        # A rate that decays to 0 gains most at its end, so only other runs may stop early.
        choices["patience"] = 10
    return choices


def _choose_validation(size: CorpusSize, length: _RunLength, given: Values) -> Values:
    choices: Values = {"no_epoch_checkpoints": "keep_last_epochs" not in given}
    if "save_interval_updates" in given and "keep_interval_updates_pattern" not in given:
        choices["keep_interval_updates"] = 5
    if given.get("disable_validation"):
        return choices
    interval = min(2000, max(1, length.updates // _VALIDATIONS_IN_A_RUN))
    in_epoch = max(100, interval)
    is_epoch_long = length.updates_per_epoch > 2 * in_epoch and "validate_interval" not in given
    choices["validate_interval"] = max(1, round(interval / length.updates_per_epoch))
    choices["validate_interval_updates"] = in_epoch if is_epoch_long else 0
    suits_bleu = size.has_spaces and size.pairs >= _MIN_PAIRS_FOR_BLEU
    metric = ("bleu" if suits_bleu else "chrf") if given.get("eval_bleu", True) else "loss"
    return choices | {
        "eval_bleu": True,
        "eval_bleu_args": {"beam": 1, "max_len_a": 2, "max_len_b": 20},
        "best_checkpoint_metric": metric,
        "max_tokens_valid": max(4096, given.get("max_tokens", 0)),
    }


def _without(choices: Values, given: Values) -> Values:
    return {name: value for name, value in choices.items() if name not in given}
