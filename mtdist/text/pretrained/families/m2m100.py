"""M2M100 reads `__en__ SOURCE </s>`, and writes `__de__ TARGET </s>`."""

from collections.abc import Sequence

from mtdist.config.options import Values
from mtdist.text.pretrained.families.family import Family
from mtdist.text.tokenizer import SIDES, LanguagePair


class M2M100(Family):
    """M2M100's tags are not in its vocabulary file, but follow it."""

    name = "M2M100"
    tokenizer_classes = ("M2M100Tokenizer",)
    tag_pattern = r"__([a-z]{2,3}(?:_\w+?)?)__"
    tagged_sides = SIDES

    def spell_tag(self, code: str) -> str:
        return f"__{code}__"

    def describe_direction(self, languages: LanguagePair, added: Sequence[str]) -> Values:
        tags = zip(("src_lang", "tgt_lang"), map(self.find_tag, languages), strict=True)
        return {key: tag.strip("_") for key, tag in tags if tag not in added}
