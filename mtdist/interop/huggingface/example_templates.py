"""This module holds the code that an export prints, for each kind of pretrained network."""

from collections.abc import Callable
from typing import NamedTuple

from mtdist.text.pretrained.families.family import Architecture, Family
from mtdist.text.tokenizer import LanguagePair


class Templates(NamedTuple):
    """These templates define `translate`. Each of the libraries' own follows `set_up`."""

    set_up: str
    with_transformers: str
    with_ctranslate2: str
    describe_request: Callable[[Family, LanguagePair], object]
    """This function returns what `requests` holds for a direction."""
    packages: tuple[str, ...] = ()


def _describe_prompt(family: Family, languages: LanguagePair) -> object:
    prompt, head = family.render_prompt(languages), family.make_prefixes(languages).source
    assert prompt
    spaces = prompt.head[len(prompt.head.rstrip(" ")) :]
    return [list(head), spaces, list(family.make_source_suffix(languages))]


_ENCODER_DECODER = Templates(
    set_up="""
folder = {folder!r}
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
# These tokens go before the source, and before the target.
prefixes = {requests!r}

def split(sentence, direction):
    return [*prefixes[direction][0], *tokenizer.tokenize(sentence), tokenizer.eos_token]
""",
    with_transformers="""
def translate(sentences, direction={direction!r}):
    ids = [tokenizer.convert_tokens_to_ids(split(sentence, direction)) for sentence in sentences]
    inputs = tokenizer.pad(dict(input_ids=ids), return_tensors='pt')
    (tag,) = tokenizer.convert_tokens_to_ids(prefixes[direction][1]) or [None]
    outputs = model.generate(**inputs, forced_bos_token_id=tag)
    targets = outputs[:, 1 + (tag is not None) :]
    return [tokenizer.decode(each, skip_special_tokens=True).strip() for each in targets]
""",
    with_ctranslate2="""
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
""",
    describe_request=lambda family, pair: [*map(list, family.make_prefixes(pair))],
)

_DECODER_ONLY = Templates(
    set_up=r"""
folder = {folder!r}
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
# A prompt has tokens before the source, any space that begins the source, and tokens after it.
prompts = {requests!r}

def split(sentence, direction):
    head, space, tail = prompts[direction]
    tokens = tokenizer.tokenize('\n' + space + sentence)  # which splits it as within a text
    return [*head, *tokens[len(tokenizer.tokenize('\n')) :], *tail]

def join(ids):
    return tokenizer.decode(ids, skip_special_tokens=True).strip().partition('\n')[0].strip()
""",
    with_transformers="""
def translate(sentences, direction={direction!r}):
    tokenizer.pad_token_id = model.generation_config.pad_token_id
    ids = [tokenizer.convert_tokens_to_ids(split(sentence, direction)) for sentence in sentences]
    inputs = tokenizer.pad(dict(input_ids=ids), return_tensors='pt')
    outputs = model.generate(**inputs)
    return [join(each) for each in outputs[:, inputs.input_ids.size(1) :]]
""",
    with_ctranslate2="""
generator = ctranslate2.Generator(folder, device='auto')

def translate(sentences, direction={direction!r}):
    options = dict(beam_size={beam}, min_length=1, max_length={max_length}, end_token={eos!r})
    prompts = [split(sentence, direction) for sentence in sentences]
    results = generator.generate_batch(prompts, include_prompt_in_result=False, **options)
    return [join(result.sequences_ids[0]) for result in results]
""",
    describe_request=_describe_prompt,
)

_SPEECH = Templates(
    set_up="""
folder = {folder!r}
processor = transformers.WhisperProcessor.from_pretrained(folder)
# These are the language and the task for each direction.
requests = {requests!r}

def read(path):
    # Whisper hears only the first 30 seconds of a clip.
    samples, rate = soundfile.read(path, dtype='float32', always_2d=True)
    samples = soxr.resample(samples.mean(1), rate, 16000)
    return processor(samples, sampling_rate=16000).input_features[0]

def join(ids):
    return processor.decode(ids, skip_special_tokens=True).strip()
""",
    with_transformers="""
def translate(paths, direction={direction!r}):
    features = torch.stack([torch.from_numpy(read(path)) for path in paths])
    return [join(ids) for ids in model.generate(features, **requests[direction])]
""",
    with_ctranslate2="""
model = ctranslate2.models.Whisper(folder, device='auto')

def translate(paths, direction={direction!r}):
    features = ctranslate2.StorageView.from_array(numpy.stack([read(path) for path in paths]))
    names = ['startoftranscript', *requests[direction].values(), 'notimestamps']
    prompts = [[f'<|{{name}}|>' for name in names]] * len(paths)
    results = model.generate(features, prompts, beam_size={beam}, max_length={max_length})
    return [join(result.sequences_ids[0]) for result in results]
""",
    describe_request=lambda family, pair: family.describe_direction(pair, ()),
    packages=("numpy", "soundfile", "soxr"),
)

TEMPLATES: dict[Architecture, Templates] = {
    "encoder-decoder": _ENCODER_DECODER,
    "decoder-only": _DECODER_ONLY,
    "speech": _SPEECH,
}
