"""T5, flan-T5 and mT5 read `translate English to German: SOURCE </s>`, and write `TARGET </s>`."""

import re
from collections.abc import Iterable

from mtdist.config.options import Values
from mtdist.text.pretrained.families.family import Family, Prefixes, require_among
from mtdist.text.tokenizer import LanguagePair

_TASK = re.compile(r"translation_(\w+)_to_(\w+)")
_SMALL_WIDTH = 512


class T5(Family):
    """T5's prompt can name any direction, so fine-tuning needs no new tags."""

    name = "T5"
    tokenizer_classes = ("T5Tokenizer",)
    learning_rate = 1e-3  # its weights are about ten times as large as other families'
    label_smoothing = 0.0

    @classmethod
    def choose_learning_rate(cls, config: Values) -> float:
        # Adam's step changes a layer's output in proportion to the layer's width.
        width: int = config.get("d_model", _SMALL_WIDTH)
        return float(f"{cls.learning_rate * min(1, _SMALL_WIDTH / width):.1g}")

    @classmethod
    def read_directions(
        cls, config: Values, tokenizer_config: Values, tokens: Iterable[str]
    ) -> list[LanguagePair]:
        # flan-T5, which is gated, has copied this list from T5, but knows more directions.
        if config.get("feed_forward_proj", "relu") != "relu":
            return []
        tasks = map(_TASK.fullmatch, config.get("task_specific_params") or ())
        return [LanguagePair(*task.groups()) for task in tasks if task]

    def make_prefixes(self, languages: LanguagePair) -> Prefixes:
        return Prefixes(self._split_prompt(languages))

    def require_known(self, languages: LanguagePair) -> None:
        if self.stated:  # asked for Spanish, the original T5 answers in German
            require_among(languages, [*self.trained, *self.stated])
