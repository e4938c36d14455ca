"""A decoder-only model reads a prompt that holds the source, and writes `TARGET </s>` after it."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from mtdist.config.options import Values
from mtdist.errors import ConfigError
from mtdist.text.pretrained.families.family import Family, Prefixes
from mtdist.text.pretrained.json_vocabulary import JsonVocabulary
from mtdist.text.pretrained.prompt import TARGET_LANG, Prompt, PromptText
from mtdist.text.tokenizer import SIDES, LanguagePair, Side, SpecialIds

_USUAL_POSITIONS = 1024
_SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The prompt is split beside these, which join no neighbour of another kind.
_LINE_END, _WORD, _DIGIT = "\n", "x", "7"


class Llama(Family):
    """Mistral, Qwen and Gemma belong here too, since only their networks differ from Llama's.

    The prompt, the source and the target are split apart, so that no text can spell a special
    token. Each is split as it would be beside the others, so the ids are those of the whole text,
    unless the tokenizer would join a source's last punctuation with a line break after it.
    """

    name = "Llama"
    model_types = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text")
    architecture = "decoder-only"
    learning_rate = 2e-4
    label_smoothing = 0.0

    @classmethod
    def claims(cls, model_type: str, tokenizer_class: str, tokens: Iterable[str]) -> bool:
        return model_type in cls.model_types

    @classmethod
    def choose_learning_rate(cls, config: Values) -> float:
        # Wider models of this kind are deeper too, so the rate falls faster than their width grows.
        return float(f"{cls.learning_rate * min(1, 576 / config['hidden_size']) ** 1.5:.1g}")

    @classmethod
    def choose_micro_batch(cls, config: Values) -> int:
        # The limit counts a pair's longer side, but both sides go through every layer.
        return 1024 if config["hidden_size"] <= 1024 else 512

    @classmethod
    def count_max_positions(cls, config: Values) -> tuple[int, int]:
        # A pair that lies within a sliding window needs no mask for it.
        limits = [config.get(key) for key in ("max_position_embeddings", "sliding_window")]
        half = min(2 * _USUAL_POSITIONS, *filter(None, limits)) // 2
        return half, half

    def render_prompt(self, languages: LanguagePair) -> PromptText:
        return self._prompt.render(*self._name_languages(languages))

    def make_prefixes(self, languages: LanguagePair) -> Prefixes:
        head = self.render_prompt(languages).head
        # Without a template, the tokenizer adds the first token after it has split the text.
        first = "" if self._prompt.after else self._prompt.before
        tokens = self._name_tokens(self._split_markup(head.removeprefix(first)))
        return Prefixes([first, *tokens] if first else tokens)

    def make_source_suffix(self, languages: LanguagePair) -> Sequence[str]:
        ids = self._split_markup(_DIGIT + self.render_prompt(languages).tail)
        return self._name_tokens(ids[len(self.vocabulary.split(_DIGIT, "source")) :])

    def require_trainable(self, languages: LanguagePair, added: Sequence[str]) -> None:
        has_several_targets = any(pair.target != languages.target for pair in self.trained)
        if has_several_targets and TARGET_LANG not in self._prompt.instruction:
            raise ConfigError(f"--prompt needs {TARGET_LANG}, to tell the target languages apart.")

    def split(self, text: str, side: Side) -> list[int]:
        return self._split_in_context(self._spaces[side] + text) if text else []

    def join(self, ids: Sequence[int], side: Side) -> str:
        return super().join(ids, side).partition(_LINE_END)[0].strip()

    def list_stop_ids(self) -> list[int]:
        """Return the tokens before which a translation ends, as it is one line of plain text."""
        ids = self.vocabulary.ids["target"]
        line_ends = (token for token in ids if token.startswith(self._line_end))
        return sorted({ids[token] for token in (*self.vocabulary.special, *line_ends)})

    def list_final_ids(self) -> list[int]:
        """Return the tokens after which a translation ends, such as a stop with a line break."""
        ids = self.vocabulary.ids["target"]
        return [index for token, index in ids.items() if token.find(self._line_end) > 0]

    @classmethod
    def overflows_fp16(cls, config: Values) -> bool:
        return bool(config["model_type"] == "gemma3_text")

    def describe_search(
        self, languages: LanguagePair, ids: SpecialIds, max_target_positions: int
    ) -> Values:
        return dict.fromkeys((*_SAMPLING_KEYS, "max_length", "cache_implementation")) | {
            "eos_token_id": ids.eos,
            "pad_token_id": ids.pad,
            "min_new_tokens": 1,
            "max_new_tokens": max_target_positions,
        }

    @cached_property
    def _spaces(self) -> dict[Side, str]:
        """The spaces that the prompt puts before each side. They belong to its first token."""
        parts = zip(SIDES, self._prompt.render(), strict=True)
        return {side: text[len(text.rstrip(" ")) :] for side, text in parts}

    @property
    def _prompt(self) -> Prompt:
        assert self.prompt
        return self.prompt

    @cached_property
    def _line_end(self) -> str:
        """A line break as this vocabulary spells it."""
        return self._name_tokens(self.vocabulary.split(_LINE_END, "target"))[-1]

    @cached_property
    def _line_end_size(self) -> int:
        return len(self.vocabulary.split(_LINE_END, "source"))

    def _split_in_context(self, text: str) -> list[int]:
        """Split text that follows other text, and so gets no mark for the start of a sentence."""
        return self.vocabulary.split(_LINE_END + text, "source")[self._line_end_size :]

    def _split_markup(self, text: str) -> list[int]:
        """Split a part of the prompt as it is before a word, which takes any last spaces."""
        assert isinstance(self.vocabulary, JsonVocabulary)
        stripped, split = text.rstrip(" "), self.vocabulary.split_markup
        ids, word = split(text + _WORD), self._split_in_context(text[len(stripped) :] + _WORD)
        return ids[: -len(word)] if ids[-len(word) :] == word else split(stripped)
