"""This module chooses the source and the target among named columns, and refuses to guess."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice, pairwise

from mtdist.data.readers.corpus import HEAD_ROWS, Request, Row
from mtdist.data.readers.labels import SOURCE, TARGET, find_language, find_side
from mtdist.data.readers.speech import find_speech_columns
from mtdist.errors import DataError
from mtdist.text.tokenizer import LanguagePair

Columns = tuple[int, int]
"""The indices of the source's column and of the target's."""

HOW_TO_CHOOSE = "Choose with --columns SOURCE,TARGET, or with `columns` in the corpus's entry."

_MAX_SHOWN, _MAX_SHOWN_CHARACTERS = 12, 40
_LANGUAGE_COLUMN = re.compile(
    r"(source|src|target|tgt|trg|from|to)?[ _-]?(lang|language|locale)s?"
    r"[ _-]?(code|id|name|pair|source|src|target|tgt|trg|from|to)?|lp|direction",
    re.IGNORECASE,
)
_WORD_IN_NAME = re.compile(r"[a-z]{2}[_-][A-Z]{2}(?![A-Za-z])|[^\W\d_]+")
# This matches a cell without letters, and one such as 7f3a, menu.open or a URL.
_CODE = re.compile(r"[\W\d_]+|(?=[!-~]*$).*([\d_/]|\w\.\w).*")
_MIN_CODE_SHARE = 0.9
_MIN_REPEATS = 20


def choose_columns(labels: Sequence[str], request: Request) -> dict[LanguagePair, Columns]:
    """Return the columns of each wanted direction that the labels hold, which may be none."""
    if request.columns:
        columns = _find_given(labels, request)
        if not columns:
            return {}
        pair = choose_direction(request, labels, columns)
        if get_numbered_columns(request):
            _require_no_contradiction(labels, columns, pair, request)
        return {pair: columns}
    found = {pair: match for pair in request.wanted if (match := _match(labels, pair, request))}
    languages: dict[int, str] = {}
    for pair, columns in found.items():
        for code, column in zip(pair, columns, strict=True):
            if languages.setdefault(column, code) != code:
                raise _explain_open_direction(request)
    return found


def choose_direction(request: Request, labels: Sequence[str], columns: Columns) -> LanguagePair:
    """Return the one wanted direction that two columns serve."""
    if columns[SOURCE] == columns[TARGET]:
        raise DataError(f"--columns names one column of {request.path} twice.")
    fitting = list(request.wanted)
    if len(fitting) > 1:
        fitting = [pair for pair in fitting if names_languages(labels, columns, pair)]
    if len(fitting) != 1:
        raise _explain_open_direction(request)
    return fitting[0]


def names_languages(labels: Sequence[str], columns: Columns, pair: LanguagePair) -> bool:
    """Return whether the columns are named after the pair's languages."""
    return all(c in find_language(labels, code) for c, code in zip(columns, pair, strict=True))


def get_numbered_columns(request: Request) -> Columns | None:
    """Return the columns that the request gives, if it gives both as numbers."""
    indices = [index for name in request.columns or () if (index := _to_index(name)) is not None]
    return (indices[SOURCE], indices[TARGET]) if len(indices) == 2 else None


def require_unreversed(request: Request, pair: LanguagePair) -> None:
    """Refuse to go by the order of the columns if the file's name, or its folder's, reverses it."""
    for name in (request.path.name, request.path.parent.name):
        words = [word for word in _WORD_IN_NAME.findall(name) if word.lower() != "to"]
        if any(names_languages(two, (0, 1), pair) for two in pairwise(words)):
            return
        if any(names_languages(two, (1, 0), pair) for two in pairwise(words)):
            raise DataError(
                f"The name of {request.path} says {pair.target}-{pair.source}, but {pair} is "
                f"wanted, and its columns do not name their languages. {HOW_TO_CHOOSE}"
            )


def require_text(rows: Iterable[Row], names: Sequence[str], request: Request) -> None:
    """Refuse a side whose first rows hold no sentences, unless the user has chosen the columns.

    `id` and `no` are also the codes of languages, and `source` may say where a text comes from.
    """
    if request.columns:
        return
    pairs = [row[1:] for row in islice(rows, HEAD_ROWS) if row[1] and row[2]]
    if len(pairs) < 2:
        return
    sides, is_speech = list(zip(*pairs, strict=True)), request.wanted[0].is_speech
    # The paths of clips look like codes, and many clips may well say the same.
    for name, cells, others in list(zip(names, sides, sides[::-1], strict=True))[is_speech:]:
        is_beside_text = is_speech or _measure_code_share(others) < 0.5
        if _measure_code_share(cells) >= _MIN_CODE_SHARE and is_beside_text:
            content = "numbers or codes"
        elif not is_speech and _MIN_REPEATS * len(set(cells)) <= len(set(others)):
            content = "the same few values"
        else:
            continue
        raise DataError(
            f"In {request.path}, the column {quote_cells([name])} holds {content} in place of "
            f"text, such as {quote_cells(cells[:2])}. {HOW_TO_CHOOSE}"
        )


def explain_missing_columns(request: Request, labels: Iterable[str], kind: str) -> DataError:
    """Return the error for a file that has no wanted columns. `kind` is the format's word."""
    wanted = quote_cells(request.columns) if request.columns else format_wanted(request)
    if not (found := quote_cells(labels)):
        return DataError(f"{request.path} is empty.")
    return DataError(f"{request.path} has no {kind} for {wanted}. It has {found}. {HOW_TO_CHOOSE}")


def format_wanted(request: Request) -> str:
    """Return the wanted directions for a message."""
    return " or ".join(map(str, request.wanted))


def quote_cells(cells: Iterable[str]) -> str:
    """Return the first cells for a message, each cut short and with its control codes escaped."""
    shown = [repr(cell[:_MAX_SHOWN_CHARACTERS]) for cell in cells]
    return ", ".join(shown[:_MAX_SHOWN]) + (" and more" if shown[_MAX_SHOWN:] else "")


def _match(labels: Sequence[str], pair: LanguagePair, request: Request) -> Columns | None:
    """Return the columns that are named after the languages, or else after their sides."""
    if pair.is_speech:
        return _pick(find_speech_columns(labels, pair.target), labels, pair, request)
    by_language = [find_language(labels, code) for code in pair]
    by_side = [find_side(labels, side) for side in (SOURCE, TARGET)]
    mixed = [named or sided for named, sided in zip(by_language, by_side, strict=True)]
    for candidates in (by_language, by_side, mixed):
        if not (columns := _pick(candidates, labels, pair, request)):
            continue
        if candidates is not by_language:
            _require_one_direction(labels, request)
        if candidates is by_side:
            require_unreversed(request, pair)
        return columns
    return None


def _pick(
    candidates: Sequence[list[int]], labels: Sequence[str], pair: LanguagePair, request: Request
) -> Columns | None:
    """Return the only candidate for each side, or None if a side has none."""
    sources, targets = candidates
    if not (sources and targets) or sources == targets:
        return None
    for code, rivals in zip(pair, candidates, strict=True):
        if len(rivals) > 1:
            names = quote_cells(labels[index] for index in rivals)
            raise DataError(f"In {request.path}, each of {names} may be {code}. {HOW_TO_CHOOSE}")
    return sources[0], targets[0]


def _require_one_direction(labels: Sequence[str], request: Request) -> None:
    if found := [label for label in labels if _LANGUAGE_COLUMN.fullmatch(label.strip())]:
        raise DataError(
            f"{request.path} has {quote_cells(found)}, so its rows may differ in their languages. "
            "If they do, make a file for each direction. If not, confirm the two columns of text "
            "with --columns SOURCE,TARGET, or with `columns` in the corpus's entry."
        )


def _require_no_contradiction(
    labels: Sequence[str], columns: Columns, pair: LanguagePair, request: Request
) -> None:
    """Refuse numbers that put a language on the wrong side. They may be meant for another file."""
    names = [labels[column] for column in columns]
    sources, targets = (find_language(names, code) for code in pair)
    if sources != targets and (sources == [TARGET] or targets == [SOURCE]):
        raise DataError(
            f"In {request.path}, the columns with the given numbers are named "
            f"{quote_cells(names)}, but {pair} is wanted. --columns applies to every corpus whose "
            "entry has no `columns`. If the names are wrong, give them in place of the numbers."
        )


def _measure_code_share(cells: Sequence[str]) -> float:
    return sum(bool(_CODE.fullmatch(cell)) for cell in cells) / len(cells)


def _find_given(labels: Sequence[str], request: Request) -> Columns | None:
    if numbered := get_numbered_columns(request):
        return numbered if max(numbered) < len(labels) else None
    found = []
    for name in request.columns or ():
        same = [i for i, label in enumerate(labels) if label.strip() == name]
        same = same or [i for i, text in enumerate(labels) if text.strip().lower() == name.lower()]
        if not same and (index := _to_index(name)) is not None and index < len(labels):
            same = [index]
        found.append(same)
    if not all(found):
        return None
    if any(len(same) > 1 for same in found):
        raise DataError(f"Columns of {request.path} share a name. Give --columns as numbers.")
    return found[SOURCE][0], found[TARGET][0]


def _to_index(name: str) -> int | None:
    return int(name) - 1 if re.fullmatch(r"[1-9][0-9]{0,5}", name) else None


def _explain_open_direction(request: Request) -> DataError:
    return DataError(
        f"{request.path} does not show whether it holds {format_wanted(request)}. Name its columns "
        "after their languages, or give the corpus's entry a `source` and a `target`."
    )
