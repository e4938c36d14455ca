"""Whisper hears a clip, and writes `<|de|> <|transcribe|> <|notimestamps|> TARGET </s>`."""

from collections.abc import Iterable, Sequence

from mtdist.audio.clips import CLIP_POSITIONS
from mtdist.config.options import Values
from mtdist.errors import ConfigError, DataError
from mtdist.text.pretrained.families.family import Family, Prefixes
from mtdist.text.pretrained.language_codes import UnknownLanguageError, is_same_language
from mtdist.text.scripts import normalize_language
from mtdist.text.tokenizer import AUDIO, LanguagePair, Side, SpecialIds

_ENGLISH, _NO_TIMESTAMPS = "en", "<|notimestamps|>"


class Whisper(Family):
    """Whisper's one tag names the spoken language, and its task `translate` writes only English.

    For speech in one language and text in another, the tag names the text's language. That is what
    makes the untouched model write it, and it lets one model learn several.
    """

    name = "Whisper"
    model_types = ("whisper",)
    tokenizer_classes = ("WhisperTokenizer",)
    architecture = "speech"
    learning_rate = 1e-4
    label_smoothing = 0.0
    tag_pattern = r"<\|([a-z]{2,3})\|>"

    @classmethod
    def choose_learning_rate(cls, config: Values) -> float:
        return float(f"{cls.learning_rate * min(1, 384 / config['d_model']) ** 1.5:.1g}")

    @classmethod
    def count_max_positions(cls, config: Values) -> tuple[int, int]:
        if config["max_source_positions"] != CLIP_POSITIONS:
            raise DataError("This Whisper does not hear 30 seconds at a time, as mtdist expects.")
        return CLIP_POSITIONS, config["max_target_positions"]

    @classmethod
    def find_special(cls, added: Iterable[str]) -> set[str]:
        return set(added)  # the timestamps too

    @classmethod
    def read_directions(
        cls, config: Values, tokenizer_config: Values, tokens: Iterable[str]
    ) -> list[LanguagePair]:
        return [LanguagePair(AUDIO, "" if config.get("is_multilingual", True) else _ENGLISH)]

    def make_prefixes(self, languages: LanguagePair) -> Prefixes:
        request = self._choose_request(languages)
        return Prefixes(target=[*(f"<|{value}|>" for value in request.values()), _NO_TIMESTAMPS])

    def split(self, text: str, side: Side) -> list[int]:
        return super().split(text and f" {text}", side)  # it has learned to begin with a space

    def list_banned_ids(self) -> list[int]:
        """Return the special tokens, of which Whisper may write only the first, which ends it."""
        return sorted(self.vocabulary.ids["target"][token] for token in self.vocabulary.special)[1:]

    def spell_tag(self, code: str) -> str:
        return f"<|{code}|>"

    def describe_direction(self, languages: LanguagePair, added: Sequence[str]) -> Values:
        return self._choose_request(languages)

    def describe_search(
        self, languages: LanguagePair, ids: SpecialIds, max_target_positions: int
    ) -> Values:
        search = {"max_length": max_target_positions, "forced_decoder_ids": None}
        return search | {"return_timestamps": False} | self._choose_request(languages)

    def _choose_request(self, languages: LanguagePair) -> dict[str, str]:
        """Return the `language` and the `task`. A model for English alone takes neither."""
        target, spoken = languages.target, self.spoken_lang or languages.target
        if self.stated[0].target:
            if not all(is_same_language(code, _ENGLISH) for code in (target, spoken)):
                raise ConfigError("This Whisper knows only English. Take one without .en.")
            return {}
        if is_same_language(target, _ENGLISH) and not is_same_language(spoken, _ENGLISH):
            return {"language": self._find_code(spoken), "task": "translate"}
        return {"language": self._find_code(target, spoken), "task": "transcribe"}

    def _find_code(self, *wanted: str) -> str:
        """Return Whisper's code for the first of these languages that it knows."""
        errors = []
        for code in wanted:
            try:
                return self.find_tag(normalize_language(code)).strip("<|>")  # zh serves zh-TW too
            except UnknownLanguageError as error:
                errors.append(str(error).partition("\n")[0])
        raise ConfigError(
            f"{errors[-1]}\nName a related language that it knows with --spoken-lang."
        )
