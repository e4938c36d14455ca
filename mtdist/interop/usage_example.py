"""This module writes the example code that shows how to translate with an exported folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtdist.interop.export_tokenizer import list_tags, name_subword_file
from mtdist.text.native_tokenizer import NativeTokenizer
from mtdist.text.subwords.bpe import BpeCodes
from mtdist.text.tokenizer import SIDES, LanguagePair

_SPLIT_AROUND_TAGS = """tags = set({tags!r})

def split_around_tags(text):
    pieces = []
    for are_tags, words in itertools.groupby(text.split(' '), tags.__contains__):
        pieces += words if are_tags else source_spm.encode(' '.join(words), out_type=str)
    return pieces"""


@dataclass(frozen=True)
class UsageExample:
    """An example holds the code that translates with an export, and the packages that it needs."""

    packages: list[str]
    code: str
    syntax: str = "python"

    def as_script(self) -> str:
        """Return the code, after a comment that says how to install its packages."""
        return f"# pip install {' '.join(self.packages)}\n{self.code.strip()}"

    def as_readme(
        self, directions: Sequence[LanguagePair], note: str = "Exported by mtdist."
    ) -> str:
        """Return the content of the export's README.md."""
        title = ", ".join(f"from {source} to {target}" for source, target in directions)
        return f"# Translation {title}\n\n{note}\n\n```{self.syntax}\n{self.as_script()}\n```\n"


def format_language_parameter(language_tags: Mapping[str, str]) -> str:
    """Return what follows the first parameter of the example's `translate` and `split`."""
    return ", target_lang" if language_tags else ""


def generate_language_code(language_tags: Mapping[str, str]) -> list[str]:
    """Return the lines that define `language_tags`, if the model has any."""
    if not language_tags:
        return []
    call = f"translate(['A sentence.'], {next(iter(language_tags))!r})"
    return [f"# Ask for a language as in {call}.", f"language_tags = {dict(language_tags)!r}"]


def list_packages(tokenizer: NativeTokenizer) -> list[str]:
    """Return the packages that the tokenizer's steps need."""
    needed = {
        "sacremoses": tokenizer.source.moses,
        "sentencepiece": tokenizer.source.sentencepiece,
        "subword-nmt": isinstance(tokenizer.source.subwords, BpeCodes),
    }
    return [package for package, is_needed in needed.items() if is_needed]


def generate_cleaning_code(tokenizer: NativeTokenizer) -> tuple[list[str], str]:
    """Return imports, and an expression for the variable `text` as mtdist would read it."""
    if tokenizer.source.composes_accents:
        return ["import unicodedata"], "unicodedata.normalize('NFC', text)"
    return [], "text.strip()"


def generate_tokenizer_code(
    tokenizer: NativeTokenizer, language_tags: Mapping[str, str]
) -> tuple[list[str], str]:
    """Return imports, and code that defines `split` and `join` from the files in `folder`."""
    source, target = tokenizer.sides
    (imports, words), setup = (
        generate_cleaning_code(tokenizer),
        generate_language_code(language_tags),
    )
    if source.moses:
        imports.append("import sacremoses")
        setup.append(f"moses = sacremoses.MosesTokenizer({source.language!r})")
        setup.append(f"unmoses = sacremoses.MosesDetokenizer({target.language!r})")
        options = ", ".join(f"{name}={value}" for name, value in source.moses.options.items())
        setup.append(f"rules = dict({options})")
        words = f"moses.tokenize({words}, return_str=True, **rules)"
    paths = [f"folder + {'/' + name_subword_file(side)!r}" for side in tokenizer.sides]
    if source.sentencepiece:
        imports.append("import sentencepiece")
        for side, path in zip(SIDES, paths, strict=True):
            setup.append(f"{side}_spm = sentencepiece.SentencePieceProcessor({path})")
        split, join = f"source_spm.encode({words}, out_type=str)", "target_spm.decode(symbols)"
        if tags := list_tags(source):
            imports.append("import itertools")
            setup.append(_SPLIT_AROUND_TAGS.format(tags=tags))
            split = f"split_around_tags({words})"
    elif source.subwords:
        imports.append("import subword_nmt.apply_bpe")
        setup.append(f"with open({paths[0]}, encoding='utf-8') as codes:")
        setup.append("    bpe = subword_nmt.apply_bpe.BPE(codes)")
        split = f"bpe.segment_tokens({words}.split())"
        join = "(' '.join(symbols) + ' ').replace('@@ ', '').strip()"
    else:
        split, join = f"{words}.split()", "' '.join(symbols)"
    if source.moses:
        join = f"unmoses.detokenize({join}.split())"
    if language_tags:
        split = f"[language_tags[target_lang], *{split}]"
    functions = [
        f"\ndef split(text{format_language_parameter(language_tags)}):\n    return {split}",
        f"\ndef join(symbols):\n    return {join}",
    ]
    return imports, "\n".join([*setup, *functions])
