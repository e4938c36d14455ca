"""These tests read JSON, Parquet and TMX, whose rows name their own fields."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mtdist.text.stream
from mtdist import DataError
from mtdist.text.lines import clean_sentence
from tests.support.corpora import open_file, read_directions, read_pairs, write_text, write_tmx


def test_json_values_become_text_and_missing_ones_are_empty():
    lines = [
        '{"id": 1, "source": "web", "en": 1.50, "de": null}',
        "",
        '{"translation": {"de": "zwei\\nZeilen", "en": true}}',
        '{"source": "web", "de": "allein"}',
        '{"translation": null}',
        '{"en": NaN, "de": 12}',
    ]
    (corpus,) = open_file(write_text("a.jsonl", "\n".join(lines)))
    assert list(corpus.read_rows()) == [
        (1, "1.50", ""),
        (3, "true", "zwei Zeilen"),
        (4, "", "allein"),
        (5, "", ""),
        (6, "", "12"),
    ]


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(*[st.text('a😀"\\{}[],\n\u2028', max_size=9)] * 2), min_size=1, max_size=5),
    st.sampled_from([None, 1]),
    st.booleans(),
)
def test_json_comes_back_wherever_its_pieces_end(monkeypatch, pairs, indent, is_array):
    monkeypatch.setattr(mtdist.text.stream, "_READ_BYTES", 7)
    records = [{"en": source, "de": target} for source, target in pairs]
    text = "\n".join(json.dumps(v, indent=indent) for v in ([records] if is_array else records))
    expected = [tuple(map(clean_sentence, pair)) for pair in pairs]
    assert read_pairs(write_text("a.json", text), columns="en,de") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"en": "cut sho', "line 2: no valid JSON object"),
        ("{'en': 'a', 'de': 'b'}", "line 2: no valid JSON object"),
        ('["a", "b"]', "line 2: no valid JSON object"),
        ('{"a":' * 5000, "Nested too deeply"),
        ('{"en": "a", "de": ["b", "c"]}', "row 2: 'de' holds a list"),
        ('{"en": "a", "de": "\\ud83d"}', "row 2: .* is half of a character"),
        ('{"en": "a", "de": "\xfc"}', "line 2: not valid utf-8"),
    ],
    ids=lambda value: value[:20],
)
def test_faulty_json_is_located(line, message):
    with pytest.raises(DataError, match=message):
        read_pairs(write_text("a.jsonl", f'{{"en": "a", "de": "b"}}\n{line}\n', "latin-1"))


def test_a_direction_that_starts_late_is_found():
    records = [{"en": "one", "de": "eins"}] * 300 + [{"en": "one", "fr": "un"}]
    for name in (write_text("a.json", json.dumps(records)), write_tmx("a.tmx", records)):
        assert read_directions(name, "en-de,en-fr")["en-fr"][-2:] == [("one", ""), ("one", "un")]


def test_unknown_keys_need_columns():
    name = write_text("a.jsonl", '{"q": "one", "a\\u001b": "x", "b": "eins"}')
    with pytest.raises(DataError, match=r"It has 'q', 'a\\x1b', 'b'"):
        open_file(name)
    assert read_pairs(name, columns="q,b") == [("one", "eins")]


def test_parquet_columns_of_any_plain_type_are_read(monkeypatch):
    from pyarrow import array, parquet, table

    monkeypatch.setattr("mtdist.data.readers.parquet._BATCH_ROWS", 2)
    columns = {"German": [1, None, 3], "en": array(["a\n", "b", None]).dictionary_encode()}
    parquet.write_table(table(columns | {"fr": [["x"]] * 3}), "a.parquet")
    rows = list(open_file("a.parquet", columns="en,German")[0].read_rows())
    assert rows == [(1, "a", "1"), (2, "b", ""), (3, "", "3")]
    with pytest.raises(DataError, match="'fr' holds lists"):
        open_file("a.parquet", "en-fr")
    parquet.write_table(table({"translation": [None, {"en": "a", "de": "b"}]}), "b.parquet")
    assert read_pairs("b.parquet") == [("", ""), ("a", "b")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_tmx_is_read_without_its_markup(encoding):
    units = [
        {"fr-FR": "seul"},
        {"EN-US": 'A <bpt i="1">&lt;b></bpt>b<ept i="1">&lt;/b></ept>.', "de-DE": "<hi>sü</hi>ß"},
        {"de": "\n  eins <ph/>\n  zwei\n", "en-GB": "one<ph>&lt;br/></ph>two<!-- c -->!"},
        {"en": "<![CDATA[a < b]]> &amp; &#233;"},
    ]
    name = write_tmx("a.tmx", units, f'<?xml version="1.0" encoding="{encoding}"?>', encoding)
    expected = [("", ""), ("A b.", "süß"), ("one two!", "eins zwei"), ("a < b & é", "")]
    assert read_pairs(name) == expected


def test_two_varieties_in_a_unit_need_a_choice():
    name = write_tmx("a.tmx", [{"en": "bus", "pt-BR": "ônibus", "pt-PT": "autocarro"}])
    with pytest.raises(DataError, match=r"'pt-br', 'pt-pt', and each may be pt.*--columns"):
        open_file(name, "en-pt")
    assert read_pairs(name, "en-pt", columns="en,pt-PT") == [("bus", "autocarro")]
    assert read_pairs(name, "en-pt_BR") == [("bus", "ônibus")]


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "doctype", ['[<!ENTITY e "text">]', '[<!ENTITY e SYSTEM "{0}">]', 'SYSTEM "{0}"']
)
def test_tmx_expands_no_entity_and_opens_no_other_file(doctype, tmp_path):
    os.mkfifo(other := tmp_path / "other")  # opening it would block
    prolog = f"<!DOCTYPE tmx {doctype.format(other)}>"
    with pytest.raises(DataError, match=r"entity '&e;'|Entity 'e' not defined"):
        read_pairs(write_tmx("a.tmx", [{"en": "&e;", "de": "b"}], prolog))


def test_tmx_may_name_its_dtd_but_must_be_whole():
    name = write_tmx("a.tmx", [{"en": "a", "de": "b"}], '<!DOCTYPE tmx SYSTEM "tmx14.dtd">')
    write_text("tmx14.dtd", "not a DTD")
    assert read_pairs(name) == [("a", "b")]
    os.truncate(name, os.stat(name).st_size - 5)  # noqa: PTH116
    with pytest.raises(DataError, match=r"not well-formed XML.*line 4"):
        read_pairs(name)
