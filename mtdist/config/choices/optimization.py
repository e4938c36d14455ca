"""This module chooses the batch, the optimizer, the schedule and the end of the run."""

import math

from mtdist.config.choices.length import RunLength
from mtdist.config.choices.tiers import MIN_UPDATES, Tier
from mtdist.config.options import Values

_MIN_HALVED_BATCH = 2048
_MIN_MICRO_BATCH, _MAX_MICRO_BATCH = 512, 4096
_MAX_WARMUP = 4000


def choose_batch(tier: Tier, tokens: float, world_size: int, given: Values) -> Values:
    """Choose the size of an update, and divide it into micro-batches that every rank shares in."""
    if "batch_size" in given:
        return {}
    batch = tier.batch_tokens
    if not given.get("max_update"):
        while batch > _MIN_HALVED_BATCH and tokens / batch < MIN_UPDATES:
            batch //= 2
    count = _count_micro_batches(tier, batch, world_size, given)
    choices = {} if "update_freq" in given else {"micro_batches_per_update": count}
    return choices | {"max_tokens": min(_MAX_MICRO_BATCH, max(_MIN_MICRO_BATCH, batch // count))}


def choose_optimizer(
    tier: Tier, width: int, given: Values, *, prefers_muon: bool, is_finetuning: bool
) -> Values:
    """Choose the optimizer and its peak rate, which falls as the model's `width` grows."""
    can_use_muon = given.get("ddp_backend") != "fully_sharded"
    optimizer = given.get("optimizer") or ("muon" if prefers_muon and can_use_muon else "adam")
    if is_finetuning:
        rate = 0.1 / width
    elif optimizer == "muon":
        rate = min(0.01, 1.92 / width)
    elif tier.published_rate and width == tier.width:
        rate = tier.published_rate
    else:
        rate = min(0.002, 0.3 / width)
    return {
        "optimizer": optimizer,
        "lr": [float(f"{rate:.1g}")],
        "weight_decay": 0.15 if optimizer == "muon" else 0.0001,
        "adam_betas": [0.9, 0.98],
        "clip_norm": 1.0,
    }


def choose_schedule(tier: Tier, length: RunLength, given: Values, *, is_finetuning: bool) -> Values:
    """Choose the end of the run, and a learning rate that has decayed by then."""
    scheduler = given.get("lr_scheduler") or _choose_scheduler(tier, given, is_finetuning)
    warmup = min(_MAX_WARMUP, max(1, length.updates // (10 if tier.is_published else 20)))
    choices: Values = {"lr_scheduler": scheduler, "warmup_updates": warmup}

    if scheduler in ("cosine", "polynomial_decay"):  # these count in updates
        choices["max_update"] = max(length.updates, given.get("warmup_updates", warmup) + 1)
    elif "max_epoch" not in given and "max_update" not in given:
        if tier.is_published:
            choices["max_update"] = tier.updates
        else:
            choices["max_epoch"] = length.own_epochs

    if scheduler == "trapezoid":
        choices["lr_decay_by_time"] = True
    elif not (_has_limit(given) or given.get("disable_validation")):
        # A rate that decays to 0 gains most at its end, so only other runs may stop early.
        choices["patience"] = 10
    return choices


def _count_micro_batches(tier: Tier, batch: int, world_size: int, given: Values) -> int:
    if "update_freq" in given:
        return world_size * int(given["update_freq"][0])
    if "micro_batches_per_update" in given:
        return int(given["micro_batches_per_update"])
    count: int = round(batch / given["max_tokens"]) if "max_tokens" in given else tier.micro_batches
    return math.ceil(max(1, count) / world_size) * world_size


def _choose_scheduler(tier: Tier, given: Values, is_finetuning: bool) -> str:
    if len(given.get("lr", ())) > 1 or "force_anneal" in given:
        return "fixed"
    is_endless = {given[name] for name in ("max_epoch", "max_update") if name in given} == {0}
    follows_publication = tier.is_published and not (_has_limit(given) or is_finetuning)
    if is_endless or follows_publication:
        return "fixed" if given.get("warmup_updates") == 0 else "inverse_sqrt"
    return "trapezoid"


def _has_limit(given: Values) -> bool:
    return any(map(given.get, ("max_epoch", "max_update", "stop_time_hours")))
