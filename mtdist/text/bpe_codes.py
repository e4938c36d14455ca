"""Splitting words by a file of merges that subword-nmt or fastBPE learned."""

import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from mtdist.errors import ConfigError, DataError
from mtdist.text.lines import read_lines

# fastBPE follows each pair with its count.
_LINE_FORMS = {"subword_nmt": re.compile("[^ ]+ [^ ]+"), "fastbpe": re.compile(r"[^ ]+ [^ ]+ \d+")}
_VERSION_LINE = re.compile(r"#version: 0\.[12]")


def bpe_splitter(codes: Path, kind: str, separator: str) -> Callable[[str], str]:
    try:
        from subword_nmt.apply_bpe import BPE
    except ImportError:
        raise ConfigError(f"--bpe {kind} needs: pip install subword-nmt") from None
    lines = list(_in_subword_nmts_form(codes, kind))
    if not lines or _VERSION_LINE.fullmatch(lines[-1]):
        raise DataError(f"{codes} has no merges, so every word would be split into letters.")
    splitter: Callable[[str], str] = BPE(io.StringIO("\n".join(lines)), -1, separator).segment
    return splitter


def _in_subword_nmts_form(codes: Path, kind: str) -> Iterator[str]:
    if kind == "fastbpe":  # it merges as this version does, with </w> on a word's last letter
        yield "#version: 0.2"
    for number, line in enumerate((line.strip(" ") for line in read_lines(codes)), start=1):
        if _LINE_FORMS[kind].fullmatch(line):
            if number == 1 and line.startswith("#version:") and not _VERSION_LINE.fullmatch(line):
                raise DataError(f"{codes} has '{line}', but only 0.1 and 0.2 are known.")
            yield " ".join(line.split(" ")[:2])
        elif line:
            other = next((k for k, form in _LINE_FORMS.items() if form.fullmatch(line)), None)
            remedy = (
                f"Try --bpe {other}." if other else "Pass the codes that its learning step wrote."
            )
            raise DataError(f"{codes}, line {number}: {line[:60]!r} is no {kind} merge. {remedy}")
