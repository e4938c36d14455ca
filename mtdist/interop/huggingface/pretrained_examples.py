"""This module writes the model card of a fine-tuned model, and the code that translates with it."""

from pathlib import Path

import yaml

from mtdist.config.options import Values
from mtdist.interop.usage_example import UsageExample
from mtdist.model.pretrained.spec import PretrainedSpec
from mtdist.text.pretrained.json_vocabulary import TOKENIZER_FILE
from mtdist.text.pretrained.tokenizer import PretrainedTokenizer
from mtdist.text.scripts import normalize_language

_TOKENIZER = """
folder = {folder!r}
tokenizer = AutoTokenizer.from_pretrained(folder)
# These tokens go before the source, and before the target.
prefixes = {prefixes!r}

def split(sentence, direction):
    return [*prefixes[direction][0], *tokenizer.tokenize(sentence), tokenizer.eos_token]
"""
_WITH_TRANSFORMERS = """
def translate(sentences, direction={direction!r}):
    ids = [tokenizer.convert_tokens_to_ids(split(sentence, direction)) for sentence in sentences]
    inputs = tokenizer.pad(dict(input_ids=ids), return_tensors='pt')
    (tag,) = tokenizer.convert_tokens_to_ids(prefixes[direction][1]) or [None]
    outputs = model.generate(**inputs, forced_bos_token_id=tag)
    targets = outputs[:, 1 + (tag is not None) :]
    return [tokenizer.decode(each, skip_special_tokens=True).strip() for each in targets]
"""
_WHOLE_MODEL = """
model = AutoModelForSeq2SeqLM.from_pretrained(folder)
"""
_BASE_MODEL = """
base = AutoModelForSeq2SeqLM.from_pretrained({base!r})
"""
_ROOM_FOR_TOKENS = """\
# Fine-tuning has added tokens, so the adapters come with larger embeddings.
base.config.update({settings!r})
for name, shape in {shapes!r}.items():
    operator.attrgetter(name)(base).data = torch.empty(shape)
"""
_ADAPTED_MODEL = """\
model = PeftModel.from_pretrained(base, folder).merge_and_unload()
model.generation_config = GenerationConfig.from_pretrained(folder)
"""
_WITH_CTRANSLATE2 = """
translator = ctranslate2.Translator(folder, device='auto')

def translate(sentences, direction={direction!r}):
    tags = prefixes[direction][1]
    results = translator.translate_batch(
        [split(sentence, direction) for sentence in sentences],
        target_prefix=[tags] * len(sentences),
        beam_size={beam},
        max_decoding_length={max_length},
    )
    ids = [tokenizer.convert_tokens_to_ids(r.hypotheses[0][len(tags) :]) for r in results]
    return [tokenizer.decode(each, skip_special_tokens=True).strip() for each in ids]
"""


def use_transformers(tokenizer: PretrainedTokenizer, folder: Path) -> UsageExample:
    imports = "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer"
    return _assemble(tokenizer, folder, ["torch"], imports, _WHOLE_MODEL + _WITH_TRANSFORMERS)


def use_peft(
    tokenizer: PretrainedTokenizer, folder: Path, spec: PretrainedSpec, shapes: dict[str, list[int]]
) -> UsageExample:
    """Return the example for adapters. `shapes` are those of the base's weights that have grown."""
    imports = "import operator\nimport torch\n" * bool(shapes) + (
        "from peft import PeftModel\n"
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig"
    )
    code = _BASE_MODEL + _ROOM_FOR_TOKENS * bool(shapes) + _ADAPTED_MODEL + _WITH_TRANSFORMERS
    settings = {k: v for k, v in spec.config.items() if k.endswith(("_token_id", "vocab_size"))}
    fields = {"base": spec.name, "settings": settings, "shapes": shapes}
    return _assemble(tokenizer, folder, ["peft", "torch"], imports, code, **fields)


def use_ctranslate2(tokenizer: PretrainedTokenizer, folder: Path, search: Values) -> UsageExample:
    imports = "import ctranslate2\nfrom transformers import AutoTokenizer"
    settings = {"beam": search["num_beams"], "max_length": search["max_length"] - 2}
    return _assemble(tokenizer, folder, ["ctranslate2"], imports, _WITH_CTRANSLATE2, **settings)


def write_model_card(
    spec: PretrainedSpec, tokenizer: PretrainedTokenizer, usage: UsageExample, library: str
) -> str:
    """Return a README.md that names the base and its licence, in the hub's header too."""
    codes = (normalize_language(code) for pair in tokenizer.language_pairs for code in pair)
    header = {
        "base_model": spec.name if spec.is_from_hub else None,
        "license": spec.license,
        "language": [*dict.fromkeys(codes)],
        "library_name": library,
        "pipeline_tag": "translation",
    }
    base = spec.name if spec.is_from_hub else Path(spec.name).name
    terms = f"is {spec.license}" if spec.license else "is not stated in its files"
    origin = f"{'Fine-tuned' if spec.runs else 'Converted'} with mtdist from {base}."
    note = f"{origin} That model's licence {terms}, and its terms apply to this one too."
    metadata = yaml.safe_dump({k: v for k, v in header.items() if v}, sort_keys=False)
    return f"---\n{metadata}---\n\n{usage.as_readme(tokenizer.language_pairs, note)}"


def _assemble(
    tokenizer: PretrainedTokenizer,
    folder: Path,
    packages: list[str],
    imports: str,
    template: str,
    **fields: object,
) -> UsageExample:
    directions, make_prefixes = tokenizer.language_pairs, tokenizer.family.make_prefixes
    prefixes = {str(pair): [*map(list, make_prefixes(pair))] for pair in directions}
    fields |= {"folder": str(folder), "prefixes": prefixes, "direction": str(directions[0])}
    splitter = ["sentencepiece"] * (TOKENIZER_FILE not in tokenizer.vocabulary.files)
    code = f"{imports}\n{(_TOKENIZER + template).format(**fields)}"
    return UsageExample(["transformers", *packages, *splitter], code)
