"""The folder that `from_pretrained` loads."""

import safetensors.torch

from mtdist.export.huggingface.model import SPECIAL_IDS, choose_class, model_config, model_weights
from mtdist.export.huggingface.tokenizer import TARGET_FOLDER, write_json, write_tokenizer
from mtdist.export.job import BEAM, Job, Usage
from mtdist.text.dictionary import EOS, PAD

_LOADING = """
{imports}

folder = {folder!r}
model = AutoModelForSeq2SeqLM.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
"""
_WITH_WHOLE_TOKENIZER = """
def translate(sentences):
    inputs = tokenizer(sentences, return_tensors='pt', padding=True, truncation=True)
    return tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
"""
_WITH_OWN_SEGMENTATION = """\
target_tokenizer = AutoTokenizer.from_pretrained(folder + '/{target_folder}')
{segmentation}

def translate(sentences):
    segmented = [' '.join(split(sentence)) for sentence in sentences]
    inputs = tokenizer(segmented, return_tensors='pt', padding=True, truncation=True)
    outputs = target_tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)
    return [join(output.split()) for output in outputs]
"""


def write_huggingface(job: Job) -> Usage:
    kind = choose_class(job)
    write_json(job.staging / "config.json", model_config(job, kind))
    weights = safetensors.torch.save(model_weights(job, kind), metadata={"format": "pt"})
    (job.staging / "model.safetensors").write_bytes(weights)
    our_search = {
        "num_beams": BEAM,
        "early_stopping": True,
        "min_length": 2,  # both lengths count the token that starts the decoder
        "max_length": job.max_output_tokens + 2,
        "forced_eos_token_id": EOS,
        "suppress_tokens": [PAD],
    }
    write_json(job.staging / "generation_config.json", SPECIAL_IDS | our_search)
    return _usage(job, tokenizer_segments=write_tokenizer(job))


def _usage(job: Job, *, tokenizer_segments: bool) -> Usage:
    imports = ["from transformers import AutoModelForSeq2SeqLM, AutoTokenizer"]
    packages, translating = job.segmentation.packages, _WITH_WHOLE_TOKENIZER
    if tokenizer_segments:
        packages = [package for package in packages if package != "subword-nmt"]
    else:
        more_imports, segmentation = job.segmentation.python()
        imports = [*more_imports, *imports]
        translating = _WITH_OWN_SEGMENTATION.format(
            target_folder=TARGET_FOLDER, segmentation=segmentation
        )
    loading = _LOADING.format(imports="\n".join(imports), folder=str(job.config.output))
    # Early 5.x versions lose FSMT's positions when they decode with a cache.
    return Usage(["'transformers>=5.18'", "torch", *packages], loading + translating)
