"""This module writes the model card of a fine-tuned model, and the code that translates with it."""

from pathlib import Path

import yaml

from mtdist.interop.huggingface.example_templates import TEMPLATES
from mtdist.interop.usage_example import UsageExample
from mtdist.model.pretrained.spec import AUTO_CLASSES, PretrainedSpec
from mtdist.text.pretrained.json_vocabulary import TOKENIZER_FILE
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.text.scripts import normalize_language
from mtdist.text.tokenizer import AUDIO

_WHOLE_MODEL = """
model = transformers.{auto_class}.from_pretrained(folder)
"""
_BASE_MODEL = """
base = transformers.{auto_class}.from_pretrained({base!r}, dtype=torch.float32)
"""
_ROOM_FOR_TOKENS = """\
# Fine-tuning has added tokens, so the adapters come with larger embeddings.
base.config.update({settings!r})
for name, shape in {shapes!r}.items():
    operator.attrgetter(name)(base).data = torch.empty(shape)
"""
_ADAPTED_MODEL = """\
model = peft.PeftModel.from_pretrained(base, folder).merge_and_unload()
model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
"""


def use_transformers(tokenizer: PretrainedTokenizer, folder: Path) -> UsageExample:
    code = _WHOLE_MODEL + TEMPLATES[tokenizer.family.architecture].with_transformers
    return _assemble(tokenizer, folder, ["torch"], code)


def use_peft(
    tokenizer: PretrainedTokenizer, folder: Path, spec: PretrainedSpec, shapes: dict[str, list[int]]
) -> UsageExample:
    """Return the example for adapters. `shapes` are those of the base's weights that have grown."""
    code = _BASE_MODEL + _ROOM_FOR_TOKENS * bool(shapes) + _ADAPTED_MODEL
    code += TEMPLATES[tokenizer.family.architecture].with_transformers
    settings = {k: v for k, v in spec.config.items() if k.endswith(("_token_id", "vocab_size"))}
    fields = {"base": spec.name, "settings": settings, "shapes": shapes}
    return _assemble(tokenizer, folder, ["peft", "torch"], code, **fields)


def use_ctranslate2(
    tokenizer: PretrainedTokenizer, folder: Path, beam: int, max_target_positions: int
) -> UsageExample:
    code = TEMPLATES[tokenizer.family.architecture].with_ctranslate2
    settings = {"beam": beam, "max_length": max_target_positions - 1}
    return _assemble(tokenizer, folder, ["ctranslate2"], code, **settings)


def write_model_card(
    spec: PretrainedSpec, tokenizer: PretrainedTokenizer, usage: UsageExample, library: str
) -> str:
    """Return a README.md that names the base and its licence, in the hub's header too."""
    pairs = tokenizer.language_pairs
    codes = (normalize_language(code) for pair in pairs for code in pair if code != AUDIO)
    header = {
        "base_model": spec.name if spec.is_from_hub else None,
        "license": spec.license,
        "language": [*dict.fromkeys(codes)],
        "library_name": library,
        "pipeline_tag": "automatic-speech-recognition" if pairs[0].is_speech else "translation",
    }
    base = spec.name if spec.is_from_hub else Path(spec.name).name
    terms = f"is {spec.license}" if spec.license else "is not stated in its files"
    origin = f"{'Fine-tuned' if spec.runs else 'Converted'} with mtdist from {base}."
    note = f"{origin} That model's licence {terms}, and its terms apply to this one too."
    metadata = yaml.safe_dump({k: v for k, v in header.items() if v}, sort_keys=False)
    return f"---\n{metadata}---\n\n{usage.as_readme(pairs, note)}"


def _assemble(
    tokenizer: PretrainedTokenizer, folder: Path, packages: list[str], code: str, **fields: object
) -> UsageExample:
    family, directions = tokenizer.family, tokenizer.language_pairs
    templates, eos = TEMPLATES[family.architecture], tokenizer.special_ids.eos
    fields |= {
        "folder": str(folder),
        "auto_class": AUTO_CLASSES[family.architecture],
        "direction": str(directions[0]),
        "requests": {str(pair): templates.describe_request(family, pair) for pair in directions},
        "eos": tokenizer.list_tokens("target")[eos],
    }
    code = (templates.set_up + code).format(**fields)
    packages = ["transformers", *packages, *templates.packages]
    imports = [f"import {name}" for name in sorted([*packages, "operator"]) if f"{name}." in code]
    splitter = ["sentencepiece"] * (TOKENIZER_FILE not in tokenizer.vocabulary.files)
    return UsageExample([*packages, *splitter], "\n".join([*imports, code]))
