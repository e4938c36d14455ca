"""This module defines the prompt that asks a decoder-only model for a translation."""

from dataclasses import dataclass
from typing import NamedTuple

TEXT, SOURCE_LANG, TARGET_LANG = "{text}", "{source_lang}", "{target_lang}"
CHAT_INSTRUCTION = (
    f"Translate this {SOURCE_LANG} text into {TARGET_LANG}. Write only the translation.\n{TEXT}"
)
PLAIN_INSTRUCTION = f"{SOURCE_LANG}: {TEXT}\n{TARGET_LANG}:"


class PromptText(NamedTuple):
    """These texts go before a source, and between it and its translation."""

    head: str
    tail: str


@dataclass(frozen=True)
class Prompt:
    """A prompt is an instruction, inside whatever the model's chat template puts around it."""

    instruction: str
    """The text that --prompt replaces. It has placeholders for the source and the languages."""
    before: str = ""
    after: str = ""
    """The text from the end of the instruction to the answer. It is empty without a template."""

    def render(self, source_name: str = SOURCE_LANG, target_name: str = TARGET_LANG) -> PromptText:
        """Return the text around a source, for the languages of these names."""
        head, tail = (
            part.replace(SOURCE_LANG, source_name).replace(TARGET_LANG, target_name)
            for part in self.instruction.split(TEXT)
        )
        # Without a template, a space sets the answer apart.
        return PromptText(
            self.before + head, tail + (self.after or " " * (not tail[-1:].isspace()))
        )
