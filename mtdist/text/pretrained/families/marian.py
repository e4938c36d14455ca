"""OPUS-MT reads `SOURCE </s>`, after a tag such as `>>deu<<` if it has several targets."""

import re
from collections.abc import Iterable, Sequence

from mtdist.config.options import Values
from mtdist.text.pretrained.families.family import Family, Prefixes, require_among
from mtdist.text.pretrained.language_codes import UnknownLanguageError, name_language
from mtdist.text.tokenizer import LanguagePair


class Marian(Family):
    """Most of these models have one direction. mtdist's own exports have their tokenizer too."""

    name = "OPUS-MT"
    tokenizer_classes = ("MarianTokenizer",)
    tag_pattern = r">>(\w+)<<"
    tagged_sides = ("target",)

    @classmethod
    def read_directions(
        cls, config: Values, tokenizer_config: Values, tokens: Iterable[str]
    ) -> list[LanguagePair]:
        codes = (tokenizer_config.get(key) or "" for key in ("source_lang", "target_lang"))
        source, target = (code if _is_one_language(code) else "" for code in codes)
        return [LanguagePair(source, "" if cls.find_tags(tokens) else target)]

    def make_prefixes(self, languages: LanguagePair) -> Prefixes:
        if self.tags:
            return Prefixes([self.find_tag(languages.target)])
        if len(targets := dict.fromkeys(pair.target for pair in self.trained)) > 1:
            finding = "The model has no tags by which to tell several target languages apart."
            raise UnknownLanguageError(",".join(targets), finding)
        return Prefixes()

    def require_known(self, languages: LanguagePair) -> None:
        self.make_prefixes(languages)
        if self.tags:
            sources = (pair.source for pair in (*self.trained, *self.stated))
            require_among(languages, [LanguagePair(source, "") for source in sources])
        else:
            require_among(languages, self.trained or self.stated)

    def require_trainable(self, languages: LanguagePair, added: Sequence[str]) -> None:
        self.make_prefixes(languages)
        is_new_source = languages.source in added
        known = [("" if is_new_source else s, "" if self.tags else t) for s, t in self.stated]
        require_among(languages, [LanguagePair(*pair) for pair in known])

    def spell_tag(self, code: str) -> str:
        return f">>{code}<<"

    def describe_direction(self, languages: LanguagePair, added: Sequence[str]) -> Values:
        is_only_source = all(pair.source == languages.source for pair in self.trained)
        source = languages.source if is_only_source else "mul"
        return {"source_lang": source, "target_lang": "mul" if self.tags else languages.target}


def _is_one_language(code: str) -> bool:
    """Return whether a code names a language, and not a group such as "gem" or "ROMANCE"."""
    is_group = (name_language(code) or "").endswith("languages")
    return bool(re.fullmatch("[a-z]{2,3}", code)) and not is_group
