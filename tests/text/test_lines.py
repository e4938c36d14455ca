import bz2
import codecs
import gzip
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtdist import DataError
from mtdist.text.lines import MAX_LINE_CHARACTERS, read_sentences

LINES = ["Größe\u00a0matters.", "", "猫がいる。"]
CLEAN = "".join(line + "\n" for line in LINES)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("lines") / "text"

    def write_and_read(data, encoding="utf-8"):
        path.write_bytes(data)
        return list(read_sentences(path, encoding))

    return write_and_read


FORMS = {
    "clean": CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN[:-1].encode(),
    "marks after cat": b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode("utf-16")),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(read, form):
    assert read(FORMS[form]) == LINES


@pytest.mark.parametrize("separator", "\r\u2028\u2029\x85\x0c\x0b\x1c\0\t")
def test_a_stray_separator_never_splits_a_line(read, separator):
    assert read(f"one{separator}line\nnext\n".encode()) == ["one line", "next"]


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n\0")), max_size=5))
def test_any_text_gives_one_sentence_a_line(read, lines):
    sentences = read("".join(f"{line}\n" for line in ["first", *lines]).encode())
    assert len(sentences) == len(lines) + 1
    assert all(len(sentence.splitlines()) <= 1 for sentence in sentences)


def test_a_named_encoding(read):
    assert read("Größe\n".encode("cp1252"), "cp1252") == ["Größe"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"fine\nGr\xf6\xdfe\n", "line 2: not valid utf-8.*--encoding"),
        (b"fine\n" + b"x" * (MAX_LINE_CHARACTERS + 1), "line 2: longer than"),
        (b"plain ASCII text\n".decode().encode("utf-16-le"), "not a text file"),
        (CLEAN.encode("utf-16")[:-1], "not valid"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged or cut short"),
    ],
    ids=["latin-1", "endless line", "unmarked UTF-16", "cut UTF-16", "cut gzip"],
)
def test_what_cannot_be_read_is_refused(read, data, message):
    with pytest.raises(DataError, match=message):
        read(data)
