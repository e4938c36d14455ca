"""This module reads translation memories in TMX, one unit at a time."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING

from mtdist.data.readers.columns import (
    HOW_TO_CHOOSE,
    choose_direction,
    explain_missing_columns,
    quote_cells,
)
from mtdist.data.readers.corpus import ReadRows, Request, Row
from mtdist.data.readers.labels import find_language, parse_label
from mtdist.errors import DataError
from mtdist.text.lines import clean_sentence
from mtdist.text.stream import read_bytes
from mtdist.text.tokenizer import LanguagePair

if TYPE_CHECKING:
    from lxml.etree import _Element as Element

_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_CODES = {"bpt", "ept", "it", "ph", "ut"}  # these hold the original file's markup, and no text
_PLACEHOLDER = "\0"
_PLACEHOLDER_BETWEEN_WORDS = re.compile(r"(?<=[\w.,:;!?])\0+(?=\w)")
_LAYOUT_SPACE = re.compile(r"[ \t\r\n]+")


def open_tmx(request: Request) -> dict[LanguagePair, ReadRows]:
    """Open a TMX file. It is searched until a unit has been found for each wanted direction."""
    tags = {pair: pair for pair in request.wanted}
    if request.columns and all(parse_label(name).language for name in request.columns):
        tags = {choose_direction(request, request.columns, (0, 1)): LanguagePair(*request.columns)}
    held: set[LanguagePair] = set()
    seen: dict[str, None] = {}
    for _, segments in _read_units(request, ""):
        seen |= dict.fromkeys(segments)
        held |= {pair for pair in tags if all(_choose_tags(tuple(segments), tags[pair], request))}
        if len(held) == len(tags):
            break
    if not held:
        raise explain_missing_columns(request, seen, "unit")
    return {pair: partial(_read_rows, request, tags[pair]) for pair in tags if pair in held}


def _read_rows(request: Request, codes: LanguagePair) -> Iterator[Row]:
    for number, segments in _read_units(request, "reading"):
        source, target = (
            _extract_sentence(segments[tag], request) if tag else ""
            for tag in _choose_tags(tuple(segments), codes, request)
        )
        yield number, source, target


@lru_cache(maxsize=4096)
def _choose_tags(tags: tuple[str, ...], codes: LanguagePair, request: Request) -> tuple[str, ...]:
    """Return the tag of each language among those of a unit, or "" if the unit lacks it."""
    chosen = []
    for code in codes:
        found = [tags[index] for index in find_language(tags, code)]
        if len(found) > 1:
            raise DataError(
                f"A unit of {request.path} has {quote_cells(found)}, and each may be {code}. "
                + HOW_TO_CHOOSE
            )
        chosen.append(found[0] if found else "")
    return tuple(chosen) if chosen[0] != chosen[1] else (chosen[0], "")


def _read_units(request: Request, activity: str) -> Iterator[tuple[int, dict[str, "Element"]]]:
    """Yield each unit's number, and its segments by language tag. They last until the next unit."""
    from lxml import etree

    parser = etree.XMLPullParser(
        tag="{*}tu", resolve_entities=False, load_dtd=False, no_network=True, remove_comments=True
    )
    number = 0
    try:
        for chunk in chain(read_bytes(request.path, activity), [b""]):
            parser.feed(chunk) if chunk else parser.close()
            for _, unit in parser.read_events():
                if not number:
                    _refuse_declared_entities(unit, request)
                segments: dict[str, Element] = {}
                for segment in unit.iter("{*}seg"):
                    variant = segment.getparent()
                    tag = variant.get(_LANG) or variant.get("lang") or ""  # TMX 1.1 has `lang`
                    segments.setdefault(tag.lower(), segment)
                yield (number := number + 1), segments
                unit.clear()
                while unit.getprevious() is not None:
                    del unit.getparent()[0]
    except etree.XMLSyntaxError as error:
        raise DataError(
            f"{request.path} is not well-formed XML: {error.msg!r}. Mend it, or export it again."
        ) from None


def _refuse_declared_entities(unit: "Element", request: Request) -> None:
    declarations = unit.getroottree().docinfo.internalDTD
    for entity in declarations.iterentities() if declarations else ():
        raise _explain_entity(f"&{entity.name};", request)


def _extract_sentence(segment: "Element", request: Request) -> str:
    text = segment.text or ""
    if len(segment) or "\n" in text:
        # A placeholder between two words often stands for a line break.
        text = _PLACEHOLDER_BETWEEN_WORDS.sub(" ", "".join(_list_texts(segment, request)))
        text = _LAYOUT_SPACE.sub(" ", text.replace(_PLACEHOLDER, ""))
    return clean_sentence(text)


def _list_texts(element: "Element", request: Request) -> Iterator[str]:
    from lxml import etree

    yield element.text or ""
    for child in element:
        if child.tag is etree.Entity:
            raise _explain_entity(str(child.text), request)
        name = etree.QName(child).localname if isinstance(child.tag, str) else "ph"
        if name not in _CODES:
            yield from _list_texts(child, request)
        elif name == "ph":
            yield _PLACEHOLDER
        yield child.tail or ""


def _explain_entity(name: str, request: Request) -> DataError:
    return DataError(
        f"{request.path} has the entity {name!r}, and mtdist expands none but XML's own five. "
        "Write out its text, and remove its declaration."
    )
