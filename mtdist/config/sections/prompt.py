"""These options tell a pretrained model what to do, where the language codes are not enough."""

from typing import Annotated

from pydantic import AfterValidator, Field

from mtdist.config.options import section
from mtdist.config.sections.data import Language


def _check_prompt(prompt: str) -> str:
    if prompt.count("{text}") != 1:
        raise ValueError("should hold {text} exactly once, where the source goes")
    return prompt.replace(r"\n", "\n")


@section
class PromptConfig:
    """Decoder-only and speech models."""

    prompt: Annotated[str, Field(max_length=10_000), AfterValidator(_check_prompt)] | None = None
    r"""The instruction for a decoder-only model, which goes inside its chat template. {text} stands
    for the source, {source_lang} and {target_lang} for the languages' English names, and \n for a
    line break. Default: the one that the model was fine-tuned with, or else mtdist's own."""
    spoken_lang: Language | None = None
    """The language that is spoken in the clips, for Whisper. Default: the one that the model was
    fine-tuned with, or else the target language."""
