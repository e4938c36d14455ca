"""This module exports a model as a folder that transformers' `from_pretrained` loads."""

import safetensors.torch

from mtdist.interop.export_job import BEAM, ExportJob
from mtdist.interop.export_tokenizer import list_tags, write_subword_files
from mtdist.interop.huggingface.architecture import (
    build_config,
    choose_class,
    convert_weights,
    describe_special_ids,
)
from mtdist.interop.huggingface.tokenizer_files import (
    TARGET_FOLDER,
    spell_language_tags,
    write_json,
    write_tokenizer,
)
from mtdist.interop.usage_example import (
    UsageExample,
    format_language_parameter,
    generate_cleaning_code,
    generate_language_code,
    generate_tokenizer_code,
    list_packages,
)

_LOADING = """
{imports}

folder = {folder!r}
model = AutoModelForSeq2SeqLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
"""
_WITH_WHOLE_TOKENIZER = """\
{tokenizer_code}
def translate(sentences{language}):
    sentences = [{cleaned_text} for text in sentences]
    inputs = tokenizer(sentences, return_tensors='pt', padding=True, truncation=True)
    return tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
"""
_WITH_TAGS = """\
{tokenizer_code}

def translate(sentences{language}):
    pieces = [split(sentence{language})[: tokenizer.model_max_length - 1] for sentence in sentences]
    ids = [tokenizer.convert_tokens_to_ids([*each, tokenizer.eos_token]) for each in pieces]
    inputs = tokenizer.pad(dict(input_ids=ids), return_tensors='pt')
    return tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
"""
_WITH_OWN_SEGMENTATION = """\
target_tokenizer = AutoTokenizer.from_pretrained(folder + '/{target_folder}')
{tokenizer_code}

def translate(sentences{language}):
    segmented = [' '.join(split(sentence{language})) for sentence in sentences]
    inputs = tokenizer(segmented, return_tensors='pt', padding=True, truncation=True)
    outputs = target_tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    return [join(output.split()) for output in outputs]
"""


def write_huggingface(job: ExportJob) -> UsageExample:
    """Write the model, its search settings and its tokenizer, and return the example."""
    model_class, special_ids = choose_class(job), job.tokenizer.special_ids
    write_json(job.staging / "config.json", build_config(job, model_class))
    weights = safetensors.torch.save(convert_weights(job, model_class), metadata={"format": "pt"})
    (job.staging / "model.safetensors").write_bytes(weights)
    search = {
        "num_beams": BEAM,
        "early_stopping": True,
        "min_length": 2,  # both lengths count the token that starts the decoder
        "max_length": job.max_output_tokens + 2,
        "forced_eos_token_id": special_ids.eos,
        "suppress_tokens": [special_ids.pad],
    }
    write_json(job.staging / "generation_config.json", describe_special_ids(special_ids) | search)
    return _build_example(job, reads_raw_text=write_tokenizer(job))


def _build_example(job: ExportJob, *, reads_raw_text: bool) -> UsageExample:
    imports = ["from transformers import AutoModelForSeq2SeqLM, AutoTokenizer"]
    packages, tags = list_packages(job.tokenizer), spell_language_tags(job)
    more_imports, tokenizer_code = generate_tokenizer_code(job.tokenizer, tags)
    fields = {"tokenizer_code": tokenizer_code, "language": format_language_parameter(tags)}
    if not reads_raw_text:
        translating = _WITH_OWN_SEGMENTATION.format(target_folder=TARGET_FOLDER, **fields)
    elif list_tags(job.tokenizer.source):
        write_subword_files(job.tokenizer, job.staging)
        translating = _WITH_TAGS.format(**fields)
    else:
        packages = [package for package in packages if package != "subword-nmt"]
        more_imports, text = generate_cleaning_code(job.tokenizer)
        fields["tokenizer_code"] = "".join(f"{line}\n" for line in generate_language_code(tags))
        text = f"language_tags[target_lang] + ' ' + {text}" if tags else text
        translating = _WITH_WHOLE_TOKENIZER.format(cleaned_text=text, **fields)
    imports = [*more_imports, *imports]
    loading = _LOADING.format(imports="\n".join(imports), folder=str(job.config.output))
    # Early 5.x versions lose FSMT's positions when they decode with a cache.
    return UsageExample(["'transformers>=5.18'", "torch", *packages], loading + translating)
