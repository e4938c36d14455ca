"""MADLAD reads `<2de> SOURCE </s>`, and writes `TARGET </s>`."""

import json
from collections.abc import Iterable
from functools import cached_property

from mtdist.text.pretrained.families.family import Family, Prefixes
from mtdist.text.pretrained.json_vocabulary import TOKENIZER_FILE
from mtdist.text.tokenizer import LanguagePair


class Madlad(Family):
    """MADLAD is a T5 whose vocabulary has a tag for each target language."""

    name = "MADLAD"
    tokenizer_classes = ("T5Tokenizer",)
    learning_rate = 1e-4
    label_smoothing = 0.0
    tag_pattern = r"<2([a-z]{2,3}(?:[_-]\w+)*)>"
    tagged_sides = ("target",)

    @classmethod
    def claims(cls, model_type: str, tokenizer_class: str, tokens: Iterable[str]) -> bool:
        return super().claims(model_type, tokenizer_class, tokens) and bool(cls.find_tags(tokens))

    def make_prefixes(self, languages: LanguagePair) -> Prefixes:
        tag = self.find_tag(languages.target)
        # A tag that is a piece like any other follows the mark that begins a word.
        return Prefixes([tag] if tag in self._added_tokens else ["▁", tag])

    def spell_tag(self, code: str) -> str:
        return f"<2{code}>"

    @cached_property
    def _added_tokens(self) -> set[str]:
        added = json.loads(self.vocabulary.files[TOKENIZER_FILE])["added_tokens"]
        return {token["content"] for token in added}
