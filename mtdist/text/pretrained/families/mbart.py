"""mBART-50 reads `en_XX SOURCE </s>`, and writes `de_DE TARGET </s>`."""

from collections.abc import Sequence
from typing import ClassVar

from mtdist.config.options import Values
from mtdist.text.pretrained.families.family import Family
from mtdist.text.tokenizer import SIDES, LanguagePair


class MBart50(Family):
    """mBART-50's codes name a language and a territory. The older cc25 has another layout."""

    name = "mBART-50"
    tokenizer_classes = ("MBart50Tokenizer",)
    learning_rate = 3e-5
    tag_pattern = r"([a-z]{2,3}_[A-Z]{2})"
    tagged_sides = SIDES
    converter_keys: ClassVar[Values] = {
        "normalize_before": True,
        "tokenizer_class": "MBart50Tokenizer",  # or it is taken for cc25
    }

    def spell_tag(self, code: str) -> str:
        return code if "_" in code else f"{code}_XX"

    def describe_direction(self, languages: LanguagePair, added: Sequence[str]) -> Values:
        tags = zip(("src_lang", "tgt_lang"), map(self.find_tag, languages), strict=True)
        return {key: tag for key, tag in tags if tag not in added}
