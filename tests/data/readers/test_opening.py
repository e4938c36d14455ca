"""These tests cover what all formats share, and line-aligned files."""

import os
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from xopen import xopen

import mtdist.text.stream
from mtdist import ConfigError, DataError
from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.config.parsing.flags import parse_flags
from mtdist.data.databin.preprocess import preprocess
from mtdist.text.lines import trim_blank_ends
from tests.support.corpora import (
    FORMATS,
    open_file,
    read_directions,
    read_pairs,
    write_corpus,
    write_text,
)
from tests.support.requirements import slow

PAIRS = [
    ("Hello, you", "Hallo; du"),
    ('"Stop," he said', 'ein 5" <Rohr> & 😀'),
    ("only this", ""),
    ("007", "NA"),
]
quick = settings(max_examples=40, suppress_health_check=list(HealthCheck))


def write_aligned(prefix, **texts):
    for language, lines in texts.items():
        write_text(f"{prefix}.{language}", "".join(f"{line}\n" for line in lines))
    return prefix


def compress(name, suffix):
    with xopen(name + suffix, "wb", threads=0) as file:
        file.write(Path(name).read_bytes())
    Path(name).unlink()
    return name + suffix


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("suffix", ["", ".gz", ".zst", slow(".xz"), slow(".bz2")])
def test_every_format_gives_the_same_pairs(kind, suffix):
    name = write_corpus(f"chat.v2.{kind}", PAIRS)
    name = compress(name, suffix) if suffix else name
    assert read_pairs(name) == PAIRS
    assert read_pairs(name, "de-en") == [pair[::-1] for pair in PAIRS]
    assert open_file(name)[0].name == "chat.v2"


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_yields_the_wanted_directions_that_it_holds(kind):
    name = write_corpus(f"a.{kind}", [("one", "eins", "un")], ("en", "de", "fr"))
    assert read_directions(name, "en-de,en-cs,fr-en") == {
        "en-de": [("one", "eins")],
        "fr-en": [("un", "one")],
    }
    with pytest.raises(DataError, match=r"for en-cs\. It has 'en', 'de', 'fr'\. .*--columns"):
        open_file(name, "en-cs")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\n" + bytes(range(256))])
def test_an_empty_or_foreign_file_is_refused_by_name(kind, content):
    Path(f"a.{kind}").write_bytes(content)
    with pytest.raises(DataError, match=rf"^a\.{kind}"):
        read_pairs(f"a.{kind}")


@pytest.mark.parametrize("kind", ["tsv", "xlsx", "json", "parquet"])
def test_a_column_of_ids_or_of_origins_is_not_taken_for_text(kind):
    rows = [(f"doc_{n}", "news", f"line {n}", f"baris {n}") for n in range(20)]
    name = write_corpus(f"a.{kind}", rows, ("id", "source", "English", "translation"))
    with pytest.raises(DataError, match=r"id' holds numbers or codes.* 'doc_0'.*--columns"):
        open_file(name, "en-id")
    with pytest.raises(DataError, match="source' holds the same few values"):
        open_file(name, "fr-de")
    assert read_pairs(name, "en-id", columns="English,translation") == [row[2:] for row in rows]


def test_a_file_is_not_its_own_translation():
    with pytest.raises(DataError, match=r"t\.en would be its own translation"):
        open_file(write_aligned("t", en=["one"]), "en-en")
    name = write_corpus("a.tsv", PAIRS, ("source", "target"))
    assert read_pairs(name, "en-en") == PAIRS


def test_an_entrys_languages_narrow_or_replace_the_wanted_ones():
    write_aligned("t", en=["one"], de=["eins"], fr=["un"])
    assert list(read_directions("t", "en-de,en-fr,en-cs")) == ["en-de", "en-fr"]
    assert list(read_directions("t", "en-de,de-fr,en-fr", source="en")) == ["en-de", "en-fr"]
    assert list(read_directions("t", "en-de,de-fr", target="fr")) == ["de-fr"]
    assert read_directions("t", "en-de", source="fr") == {"fr-de": [("un", "eins")]}
    assert list(read_directions("t", "en-de", source="de", target="fr")) == ["de-fr"]


@quick
@given(*[st.lists(st.sampled_from(["", "", "text"]), min_size=1, max_size=5)] * 2)
def test_aligned_files_follow_the_rule_for_blank_ends(sources, targets):
    write_aligned("t", en=sources, de=targets)
    sources, targets = trim_blank_ends([sources, targets])
    if len(sources) == len(targets) > 0:
        rows = [(n, *pair) for n, pair in enumerate(zip(sources, targets, strict=True), 1)]
        assert list(open_file("t")[0].read_rows()) == rows
    else:
        with pytest.raises(DataError, match=r"t.en has \d lines, but t.de has \d|is empty"):
            read_pairs("t")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("my text.en", "give their prefix once: 'my text'$"),
        ("my text.de.gz", "give their prefix once: 'my text'$"),
        ("half", "no file half.de, plain or compressed"),
        ("absent.tsv", "no file absent.tsv.$"),
        ("english.txt", "call them PREFIX.en and PREFIX.de"),
        ("stray.txt", "has a single column"),
        ("old.xls", "Save it as .xlsx"),
        ("open.ods", "Save it as .xlsx"),
        ("pipe.tsv", "is a pipe"),
        ("piped", "piped.de is a pipe"),
        ("-", "is a pipe"),
        (".", "is a folder"),
        ("x" * 300, "Cannot read x+.*too long"),
    ],
)
def test_what_is_no_corpus_gets_advice(path, message):
    for name in ("my text.en", "my text.de", "half.en", "piped.en", "english.txt"):
        write_text(name, "Hello, you\n")
    for name in ("old.xls", "open.ods"):
        Path(name).touch()
    compress("my text.de", ".gz")
    write_text("stray.txt", "a stray\ttab\n" + "Hello\n" * 9)
    os.mkfifo("pipe.tsv")
    os.mkfifo("piped.de")
    assert read_pairs("my text") == [("Hello, you", "Hello, you")]
    with pytest.raises(DataError, match=message):
        open_file(path)


def test_settings_differ_wherever_the_same_bytes_may_give_other_rows():
    for name in ("a.tsv", "b.tsv", "a.csv"):
        write_text(name, "one\teins\n")
    others = [{"columns": ["2", "1"]}, {"encoding": "cp1252"}, {"wanted": "de-en"}]
    corpora = [open_file("a.tsv"), open_file("a.csv"), *(open_file("a.tsv", **o) for o in others)]
    assert len({corpus.settings for (corpus,) in corpora}) == len(corpora)
    assert open_file("b.tsv")[0].settings == corpora[0][0].settings


def test_a_name_is_safe_for_the_log():
    assert open_file(write_corpus("a\x1b[2J |\nü.tsv", PAIRS))[0].name == "a_[2J___ü"
    assert open_file(write_corpus("...tsv", PAIRS))[0].name == "corpus"


@pytest.mark.parametrize(("kind", "library"), [("xlsx", "openpyxl"), ("parquet", "pyarrow")])
def test_a_missing_library_is_named(kind, library, monkeypatch):
    name = write_corpus(f"a.{kind}", PAIRS)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigError, match=f"needs: pip install {library}"):
        open_file(name)


@pytest.mark.parametrize("kind", FORMATS)
def test_reading_shows_progress(kind, monkeypatch):
    (corpus,), steps = open_file(write_corpus(f"a.{kind}", PAIRS)), []

    @contextmanager
    def record(description, total):
        yield lambda amount: steps.append(description)

    for module in ("text.stream", "data.readers.excel", "data.readers.parquet"):
        monkeypatch.setattr(f"mtdist.{module}.show_progress_bar", record)
    list(corpus.read_rows())
    assert set(steps) == {f"reading a.{kind}"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tsv", "csv", "jsonl", "json", "tmx"])
def test_memory_does_not_grow_with_the_file(kind, monkeypatch):
    monkeypatch.setattr(mtdist.text.stream, "_READ_BYTES", 4096)
    (corpus,) = open_file(write_corpus(f"a.{kind}", [("word " * 20, "Wort " * 20)] * 10_000))
    tracemalloc.start()
    count = sum(1 for _ in corpus.read_rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000
    assert peak < 400_000


def run_preprocess(flags):
    config = parse_flags(PreprocessConfig, "preprocess", flags.split())
    preprocess(config)
    return {f.name: f.read_bytes() for f in config.destdir.iterdir() if f.suffix != ".log"}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("options", ["", "--joined-dictionary --only-source"])
def test_preprocess_makes_the_data_bin_of_the_aligned_files(kind, options):
    pairs = [*PAIRS, *PAIRS, ("same", "same")]
    write_aligned("t", en=[pair[0] for pair in pairs], de=[pair[1] for pair in pairs])
    name = write_corpus(f"t.{kind}", pairs)
    flags = "-s en -t de --trainpref {0} --validpref {0},t --testpref {0} --destdir {0}.bin {1}"
    assert run_preprocess(flags.format(name, options)) == run_preprocess(flags.format("t", options))
    assert f"[en] {name}: 9 sents" in Path(f"{name}.bin/preprocess.log").read_text()


def test_preprocess_takes_columns_and_an_encoding():
    write_text("t.csv", "Nr;Antwort;Frage\n1;süß;sweet\n", "cp1252")
    files = run_preprocess(
        "-s en -t de --trainpref t.csv --columns Frage,Antwort --encoding cp1252"
    )
    assert files["dict.de.txt"].startswith("süß 1".encode())
    with pytest.raises(DataError, match=r"no file absent\.tsv\.$"):
        run_preprocess("-s en -t de --trainpref absent.tsv")
    with pytest.raises(DataError, match=r"no file t\.csv\.fr"):  # its sides must not be mixed
        run_preprocess(f"-s de -t fr --trainpref {write_aligned('t.csv', de=['a'])}")
    with pytest.raises(ConfigError, match="give both -s and -t"):
        run_preprocess("-s en --only-source --trainpref t.csv")
    with pytest.raises(DataError, match=r"give their prefix once: t$"):
        run_preprocess(f"-s en -t de --trainpref {write_aligned('t', en=['a'], de=['b'])}.en")
