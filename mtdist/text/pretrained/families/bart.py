"""BART reads `<s> SOURCE </s>`, and writes `<s> TARGET </s>`."""

from typing import ClassVar

from mtdist.config.options import Values
from mtdist.text.pretrained.families.family import Family, Prefixes, require_among
from mtdist.text.tokenizer import LanguagePair

_BOS = "<s>"


class Bart(Family):
    """BART has no tags, so it gets T5's prompt if it is trained for several target languages."""

    name = "BART"
    tokenizer_classes = ("BartTokenizer", "RobertaTokenizer")
    learning_rate = 3e-5
    converter_keys: ClassVar[Values] = {"normalize_before": False}

    def make_prefixes(self, languages: LanguagePair) -> Prefixes:
        has_several_targets = len({pair.target for pair in self.trained}) > 1
        prompt = self._split_prompt(languages) if has_several_targets else []
        return Prefixes([_BOS, *prompt], [_BOS])

    def require_known(self, languages: LanguagePair) -> None:
        require_among(languages, self.trained)
