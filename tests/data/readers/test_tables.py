"""These tests read TSV, CSV and Excel files as people and spreadsheets save them."""

import csv
import datetime
import io
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mtdist.text.stream
from mtdist import DataError
from mtdist.text.lines import clean_sentence
from tests.support.corpora import open_file, read_directions, read_pairs, write_text, write_workbook

PAIRS = [("Good day", "Guten Tag"), ("Thanks, Ann", "Danke, Änne"), ("See you", "Bis dann")]
BODY = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
NUMBERED = "".join(f"{n}\t{source}\t{target}\n" for n, (source, target) in enumerate(PAIRS))
quick = settings(max_examples=60, suppress_health_check=list(HealthCheck))


def read_tsv(text, *arguments, **entry):
    return read_pairs(write_text("a.tsv", text), *arguments, **entry)


def format_rows(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    "header",
    [
        "EN\tDE ",
        "en-US\tde_DE",
        "eng_Latn\tdeu_Latn",
        "English\tDeutsch",
        "Englisch\tGerman (Germany)",
        "source\ttarget",
        "sourceText\tTranslation",
        "Source (EN)\ttext_de",
        "Original\tGerman",
        "Ausgangstext\tÜbersetzung",
        "원문\t번역문",
        "translation.en\ttextDE",
        "Support chat, March\n\nen\tde",
        "Source\tTarget\nEnglish\tGerman",
    ],
)
def test_a_header_is_recognised(header):
    assert read_tsv(f"{header}\n{BODY}") == PAIRS


@pytest.mark.parametrize(
    "first", ["Hi\tHallo", "No\tJa", "yes\tja", "English breakfast\tFrühstück", "MP3\tMP3", "1\t1"]
)
def test_a_first_pair_is_not_taken_for_a_header(first):
    assert read_tsv(f"{first}\n{BODY}") == [tuple(first.split("\t")), *PAIRS]


@pytest.mark.parametrize(
    ("text", "message", "columns", "more"),
    [
        ("English\tEnglisch\n" + BODY, "row 1: .* may be a header or a pair", "1,2", 1),
        ("English\tAntwort\n" + BODY, "may be a header or a pair", "english,Antwort", 0),
        ("English phrase\tGerman phrase\n" + BODY, "header or a pair", "1,2", 1),
        ("Satz DE\tSatz EN\n" + BODY, "header or a pair", "Satz DE,Satz EN", 0),
        ("Menu\tMenü\nEnglish\tDeutsch\n" + BODY, "row 2: .* header or a pair", "1,2", 2),
        ("Exported\ttoday\nen\tde\n" + BODY, "row 2: .* header or a pair", "en,de", 0),
        ("fr\tes\n" + BODY, "no header for en-de. It has 'fr', 'es'", "1,2", 0),
        ("sentence1\tsentence2\n" + BODY, "no header for en-de", "1,2", 0),
        ("Nr\tFrage\tAntwort\n" + NUMBERED, "no header for en-de", "2,3", 0),
        (NUMBERED, "no header for en-de", "2,3", 0),
        ("en-GB\ten-US\tde\n" + NUMBERED, "each of 'en-GB', 'en-US' may be en", "en-US,3", 0),
        ("target_lang\tsource\ttarget\n" + NUMBERED, "differ in their lang", "source,target", 0),
        ("lang_pair\tsource\ttarget\n" + NUMBERED, "differ in their lang", "source,target", 0),
    ],
)
def test_what_is_ambiguous_is_refused_until_columns_settles_it(text, message, columns, more):
    with pytest.raises(DataError, match=f"(?s){message}.*--columns.*`columns`"):
        read_tsv(text)
    assert read_tsv(text, columns=columns)[more:] == PAIRS


def test_varieties_of_a_language_are_kept_apart():
    text = "id\ten\tPortuguese (Brazil)\tpt-PT\tzh-TW\tzh-CN\tIndonesian\n1\te\tbr\tpt\ttw\tcn\ti\n"
    found = read_directions(write_text("a.tsv", text), "en-pt_BR,en-pt_PT,en-zh_Hans")
    assert [pairs[0][1] for pairs in found.values()] == ["br", "pt", "cn"]
    for wanted in ("en-pt", "en-id"):
        with pytest.raises(DataError, match="each of"):
            open_file("a.tsv", wanted)


def test_a_header_in_unknown_words_stands_out_above_sentences(caplog):
    pairs = [(f"This is line {n}.", f"Das ist Zeile {n}.") for n in range(20)]
    body = "".join(f"{source}\t{target}\n" for source, target in pairs)
    with pytest.raises(DataError, match="'Frage', 'Antwort' may be a header or a pair"):
        read_tsv("Frage\tAntwort\n" + body)
    assert read_tsv("Frage\tAntwort\n" + body, columns="Frage,Antwort") == pairs
    assert read_tsv("Hello!\tHallo!\n" + body)[1:] == pairs
    with caplog.at_level("INFO"):
        assert read_tsv("Hello\tHallo\n" + body + "Thanks\tDanke\n")[1:-1] == pairs
    assert "read as a pair: en 'Hello', de 'Hallo'" in caplog.text


def test_numbered_lines_are_no_pairs():
    with pytest.raises(DataError, match="column '1' holds numbers or codes"):
        read_tsv("1\tGood day\n2\tSee you\n")
    assert read_tsv("1\tone\n2\ttwo\n", columns="1,2") == [("1", "one"), ("2", "two")]
    assert read_tsv("1.5\t1,5\n2.5\t2,5\n") == [("1.5", "1,5"), ("2.5", "2,5")]


@pytest.mark.parametrize(
    "name", ["deu-eng.txt", "German_to_English.tsv", "de_DE-en_US.tsv", "de2en/a.tsv"]
)
def test_a_name_may_show_the_opposite_direction(name):
    Path(name).parent.mkdir(exist_ok=True)
    assert read_pairs(write_text(name, BODY), "de-en") == PAIRS
    with pytest.raises(DataError, match="says de-en, but en-de is wanted"):
        open_file(name)


def test_numbers_do_not_override_a_header_that_says_the_opposite():
    with pytest.raises(DataError, match="are named 'German', 'note', but en-de is wanted"):
        read_tsv("Nr\tGerman\tnote\n" + NUMBERED, columns="2,3")
    assert read_tsv("de\ten\n" + BODY, columns="de,en") == PAIRS


def test_a_spreadsheets_errors_are_no_text():
    text = "en,de\n#NAME?,eins\ntwo,#N/A\n#three!,\\N\n"
    assert read_pairs(write_text("a.csv", text)) == [("", "eins"), ("two", ""), ("#three!", "")]


@pytest.mark.parametrize("header", ["", "source\ttarget\n"])
def test_unnamed_columns_serve_one_direction(header):
    name = write_text("a.tsv", header + BODY)
    for entry in ({}, {"columns": "1,2"}):
        with pytest.raises(DataError, match=r"whether it holds en-de or en-fr.*`source`"):
            open_file(name, "en-de,en-fr", **entry)
    assert read_directions(name, "en-de,en-fr", target="de") == {"en-de": PAIRS}
    with pytest.raises(DataError, match="says de-en, but en-de is wanted"):
        open_file(write_text("news.de-en.tsv", header + BODY))


@pytest.mark.parametrize(
    ("columns", "message"), [("en,xx", "'en', 'xx'"), ("1,3", "'1', '3'"), ("en,1", "twice")]
)
def test_wrong_columns_are_refused(columns, message):
    with pytest.raises(DataError, match=message):
        read_tsv("en\tde\n" + BODY, columns=columns)


def test_rows_keep_their_numbers_and_a_missing_side_is_empty():
    text = 'en,de,note\n\n"two\nlines",zwei\n,,\nalone\nen,de,note\n,allein,\n'
    (corpus,) = open_file(write_text("a.csv", text))
    assert list(corpus.read_rows()) == [
        (3, "two lines", "zwei"),
        (6, "alone", ""),
        (8, "", "allein"),
    ]


@pytest.mark.parametrize(
    ("header", "row", "stray"),
    [
        ("", "one\teins", "a\tstray\tein"),
        ("en\tde\tnote\n", "one\teins\t", "a\tstray\tein\t"),
        ("id\ten\tde\tnote\n", "1\tone\teins\tgood", "second half\tein\tgood"),
    ],
)
def test_a_shifted_row_never_becomes_a_pair(header, row, stray, caplog):
    with pytest.raises(DataError, match=rf"a.tsv, line {3 + bool(header)}: .* stray tab"):
        read_tsv(f"{header}{row}\n{row}\n{stray}\n")
    pairs = read_tsv(f"{header}{stray}\n" + f"{row}\n" * 60)
    assert pairs == [(stray.replace("\t", " ").strip(), ""), *[("one", "eins")] * 60]
    assert "lacks a side" in caplog.text


@pytest.mark.parametrize(
    "lines",
    [
        ['"Hello\tHallo', "middle\tMitte", 'bye\ttschüss"'],
        ['a\t"Hallo', 'bye\ttschüss"'],
        ['"Hello\tHallo"', "middle\tMitte"],
        ['"Yes, sir."\t"Ja, Herr."', "Well, no.\tNein."],
        ['"Yes."\t"Ja."', "No.\tNein."],
        ['"\t"', 'a 5" nail\t"Nagel" ""'],
    ],
)
def test_quotes_in_a_plain_tsv_are_text(lines):
    assert read_tsv("\n".join(lines)) == [tuple(line.split("\t")) for line in lines]


def test_excels_unicode_text_is_read():
    text = (
        '\ufeffEN\tDE\r\nGood day\tGuten Tag\r\n"Thanks, Ann"\t"Danke, Änne"\r\nSee you\tBis dann'
    )
    assert read_pairs(write_text("a.txt", text, "utf-16-le")) == PAIRS


def test_quoting_that_starts_late_in_a_tsv_is_found(monkeypatch):
    monkeypatch.setattr(mtdist.text.stream, "_READ_BYTES", 64)
    pairs = read_tsv(BODY * 100 + '"a ""b""\nc"\td\n' + BODY)
    assert pairs == [*PAIRS * 100, ('a "b" c', "d"), *PAIRS]


@quick
@given(
    st.lists(st.tuples(*[st.text('aü ,;"\n', max_size=8).map("x{}y".format)] * 2), max_size=4),
    st.sampled_from([("tsv", "\t"), ("csv", ","), ("csv", ";")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_comes_back(pairs, kind, quoting):
    pairs = [*PAIRS, *pairs]
    text = format_rows([("en", "de"), *pairs], delimiter=kind[1], quoting=quoting)
    expected = [tuple(map(clean_sentence, pair)) for pair in pairs]
    assert read_pairs(write_text(f"a.{kind[0]}", text)) == expected


@quick
@given(st.text('a1,;\t"\n\r =', max_size=30), st.sampled_from(["a.tsv", "a.csv"]))
def test_any_text_gives_rows_or_a_clear_error(text, name):
    try:
        pairs = read_pairs(write_text(name, text))
    except DataError:
        return
    assert all(side == clean_sentence(side) for pair in pairs for side in pair)


@pytest.mark.parametrize("start", ["", "\ufeffsep=;\r\n", "Chat;\r\n;\r\nEN;DE\r\n"])
def test_semicolons_are_found_among_commas(start):
    assert read_pairs(write_text("a.csv", start + format_rows(PAIRS, delimiter=";"))) == PAIRS
    assert read_pairs(write_text("b.csv", "a, b;c, d\ne, f;g, h"))[0] == ("a, b", "c, d")


def test_an_open_quote_in_a_csv_does_not_swallow_rows():
    with pytest.raises(DataError, match="line 3: a cell starts with a double quote"):
        read_pairs(write_text("a.csv", 'en,de\na,b\n"c,d\ne,f\ng,"h"\n'))


def test_a_workbooks_cells_are_read_as_text():
    cells = [12, 0.1 + 0.2, True, datetime.date(2024, 3, 1), "#N/A", "a_x000D_b", None]
    rows = [["Glossary"], [], [None, "English", "German"], [], *([None, "x", c] for c in cells)]
    pairs = read_pairs(write_workbook("a.xlsx", terms=rows))
    assert [target for _, target in pairs] == ["12", "0.3", "TRUE", "2024-03-01", "", "a b", ""]


def test_sheets_are_joined_only_if_they_show_their_languages(caplog):
    sheets = {
        "notes": [["Author", "Ann"]],
        "march": [["en", "de"], PAIRS[0]],
        "french": [["en", "fr"], ["one", "un"]],
        "april": [["DE", "EN"], PAIRS[1][::-1]],
    }
    found = read_directions(write_workbook("a.xlsx", **sheets), "en-de,en-fr")
    assert found == {"en-de": PAIRS[:2], "en-fr": [("one", "un")]}
    assert caplog.messages[0].endswith("are not read: 'notes'")
    for header in ([], ["source", "target"]):
        write_workbook("b.xlsx", one=[header, PAIRS[0]], two=[header, PAIRS[1]])
        with pytest.raises(DataError, match=r"the sheets 'one', 'two'.*--columns"):
            open_file("b.xlsx")
        assert read_pairs("b.xlsx", columns="1,2") == PAIRS[:2]


def test_a_formula_gives_its_stored_result():
    write_workbook("a.xlsx", s=[["en", "de"], PAIRS[0], ["=A2", "=B2"]])
    with pytest.raises(DataError, match="the formula in A3 has never been computed"):
        read_pairs("a.xlsx")
    write_workbook("a.xlsx", s=[["en", "de"], *PAIRS, ["sum", "=1+1"]])
    with pytest.raises(DataError, match="the formula in B5 has never been computed"):
        read_pairs("a.xlsx")
    with zipfile.ZipFile("a.xlsx") as old, zipfile.ZipFile("b.xlsx", "w") as new:
        for name in old.namelist():  # the stored size is also made too small
            xml = old.read(name).replace(b"A1:B5", b"A1:A1")
            new.writestr(name, xml.replace(b"</f>", b"</f><v>2</v>"))
    assert read_pairs(Path("b.xlsx")) == [*PAIRS, ("sum", "2")]
