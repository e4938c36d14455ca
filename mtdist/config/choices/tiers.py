"""This module holds a recipe for each size of corpus.

docs/training.md lists the tiers, and says which of them were measured.
"""

import math
from dataclasses import dataclass, replace

from mtdist.config.choices.facts import CorpusSize, Hardware
from mtdist.config.options import Values

MIN_UPDATES = 1000
"""Under a limit, a smaller model or batch that gets this many updates does better."""

_MIN_EPOCHS = 20
_FINETUNING_EPOCHS, _MIN_FINETUNING_UPDATES = 10, 200


@dataclass(frozen=True)
class Tier:
    """A tier is a recipe for corpora of up to `max_corpus_tokens` target tokens."""

    max_corpus_tokens: float
    layers: tuple[int, int]
    width: int
    ffn_width: int
    dropout: float
    batch_tokens: int
    micro_batches: int
    updates: int
    """The length of a run that no limit cuts short."""
    published_rate: float | None = None
    """Adam's learning rate, in a tier that follows a published recipe."""

    @property
    def is_published(self) -> bool:
        """Whether the tier uses Adam and inverse_sqrt. The others use Muon and R-Drop."""
        return self.published_rate is not None

    @property
    def run_tokens(self) -> int:
        return self.updates * self.batch_tokens

    @property
    def flops_per_token(self) -> float:
        """The cost of training on a target token and a source token, without R-Drop."""
        (encoder, decoder), width = self.layers, self.width
        attention = width**2 * (4 * encoder + 8 * decoder)
        feed_forward = 2 * width * self.ffn_width * (encoder + decoder)
        output_layer = 24 * width**2  # vocabularies grow with the corpus, as widths do
        return 6 * (attention + feed_forward + output_layer)


_TIERS = (
    Tier(100e3, (3, 2), 128, 384, 0.2, 1024, 2, 1800),
    Tier(300e3, (3, 2), 160, 448, 0.15, 2048, 2, 1800),
    Tier(1e6, (4, 3), 192, 512, 0.15, 4096, 2, 2900),  # configs/multi30k.yaml
    Tier(3e6, (6, 3), 256, 1024, 0.15, 4096, 2, 10_000),
    Tier(20e6, (6, 6), 512, 1024, 0.3, 4096, 2, 50_000, 5e-4),  # configs/iwslt14.yaml
    Tier(400e6, (6, 6), 512, 2048, 0.1, 28_672, 8, 100_000, 7e-4),  # configs/wmt-base.yaml
    Tier(math.inf, (6, 6), 1024, 4096, 0.1, 28_672, 8, 300_000, 5e-4),  # configs/wmt-big.yaml
)


def choose_tier(
    size: CorpusSize, hardware: Hardware, given: Values, *, is_finetuning: bool
) -> Tier:
    """Return the run's tier, with its number of updates fitted to the corpus."""
    tier = _find_affordable_tier(size, hardware, given)
    if is_finetuning:
        updates = _FINETUNING_EPOCHS * size.tokens_per_epoch // tier.batch_tokens
        return replace(tier, updates=min(tier.updates, max(_MIN_FINETUNING_UPDATES, updates)))
    if tier.is_published:
        return tier
    return replace(tier, updates=max(tier.updates, _MIN_EPOCHS * size.tokens // tier.batch_tokens))


def count_affordable_tokens(tier: Tier, hardware: Hardware, given: Values) -> float:
    """Estimate how many tokens the time limit allows without R-Drop."""
    hours: float = given.get("stop_time_hours") or math.inf
    return hours * 3600 * hardware.flops / tier.flops_per_token


def _find_affordable_tier(size: CorpusSize, hardware: Hardware, given: Values) -> Tier:
    """Return the corpus's tier, or a smaller one if the time limit would cut its run far short."""
    index = next(i for i, tier in enumerate(_TIERS) if size.tokens <= tier.max_corpus_tokens)
    for tier in _TIERS[index:0:-1]:
        needed = max(MIN_UPDATES, tier.updates // 10) * tier.batch_tokens
        if count_affordable_tokens(tier, hardware, given) >= needed:
            return tier
    return _TIERS[0]
