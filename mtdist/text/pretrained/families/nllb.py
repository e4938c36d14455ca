"""NLLB reads `eng_Latn SOURCE </s>`, and writes `deu_Latn TARGET </s>`."""

from collections.abc import Iterable, Sequence

from mtdist.config.options import Values
from mtdist.errors import DataError
from mtdist.text.pretrained.families.family import Family
from mtdist.text.tokenizer import SIDES, LanguagePair


class Nllb(Family):
    """NLLB's codes name a language and its script."""

    name = "NLLB"
    tokenizer_classes = ("NllbTokenizer",)
    tag_pattern = r"([a-z]{2,3}(?:_\w+)?_[A-Z][a-z]{3})"
    tagged_sides = SIDES

    @classmethod
    def read_directions(
        cls, config: Values, tokenizer_config: Values, tokens: Iterable[str]
    ) -> list[LanguagePair]:
        if tokenizer_config.get("legacy_behaviour"):
            raise DataError(
                "This NLLB model sets legacy_behaviour, which puts the language after the sentence."
                " mtdist puts it first, as NLLB was trained. Use a model without that setting."
            )
        return []

    def spell_tag(self, code: str) -> str:
        # Zzzz is ISO 15924's code for an unnamed script.
        return code if self.find_tags([code]) else f"{code}_Zzzz"

    def describe_direction(self, languages: LanguagePair, added: Sequence[str]) -> Values:
        return dict(zip(("src_lang", "tgt_lang"), map(self.find_tag, languages), strict=True))
