import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtdist.data.databin.index_formats
import mtdist.data.databin.indexed
from mtdist import DataError
from mtdist.data.databin.index_formats import TokenCoding
from mtdist.data.databin.indexed import IndexedSentences, locate_indexed_files, write_indexed
from tests.support.blocks import block_of

SENTENCES = [[5, 6, 2], [2], [7, 8, 9, 2]]
SIZE = 100
TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}

corpora = st.lists(
    st.lists(st.integers(3, SIZE - 1), max_size=6).map(lambda ids: [*ids, 2]),
    min_size=1,
    max_size=6,
)
codings = st.builds(TokenCoding, st.sampled_from(list(TYPES)), st.booleans())
both_formats = pytest.mark.parametrize("impl", ["mmap", "lazy"])


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return tmp_path_factory.mktemp("indexed") / "x.en"


def write(prefix, sentences, impl="mmap", size=SIZE):
    write_indexed(prefix, [block_of(sentences)], TokenCoding.choose(impl, size))


def read_all(prefix, size=SIZE):
    sentences = IndexedSentences(prefix, size)
    return [sentences[index].tolist() for index in range(len(sentences))]


def damage(path, data):
    """Flip a bit, cut the file, lengthen it, or overwrite eight bytes with an extreme number."""
    before = path.read_bytes()
    content = bytearray(before)
    position = data.draw(st.integers(0, len(content) - 1))
    match data.draw(st.sampled_from(["flip", "cut", "append", "overwrite"])):
        case "flip":
            content[position] ^= 1 << data.draw(st.integers(0, 7))
        case "cut":
            del content[position:]
        case "append":
            content += data.draw(st.binary(min_size=1, max_size=24))
        case "overwrite":
            number = data.draw(st.sampled_from([0, 2**31, 2**40, 2**62, 2**63, 2**64 - 1]))
            content[position : position + 8] = struct.pack("<Q", number)
    path.write_bytes(content)
    return content != before


@pytest.mark.parametrize(
    ("impl", "size", "token_bytes"), [("mmap", 65499, 2), ("mmap", 65500, 4), ("lazy", 10, 4)]
)
def test_a_round_trip_in_chunks(prefix, monkeypatch, impl, size, token_bytes):
    monkeypatch.setattr(mtdist.data.databin.index_formats, "_CHUNK", 3)
    monkeypatch.setattr(mtdist.data.databin.indexed, "_LENGTH_CHUNK_BYTES", 8)
    chunks = [SENTENCES, [[size - 1, 2]], SENTENCES]
    write_indexed(prefix, map(block_of, chunks), TokenCoding.choose(impl, size))
    assert read_all(prefix, size) == [s for chunk in chunks for s in chunk]
    assert locate_indexed_files(prefix)[1].stat().st_size == 18 * token_bytes


@pytest.mark.parametrize("code", TYPES)
@both_formats
def test_every_integer_type_is_read(prefix, impl, code):
    width = np.dtype(TYPES[code]).itemsize
    ids = np.array([5, 6, 2, 2, 7, 8, 9, 2], TYPES[code])
    if impl == "mmap":
        index = struct.pack("<9sQBQ3i3q", b"MMIDIDX", 1, code, 3, 3, 1, 4, 0, 3 * width, 4 * width)
    else:
        ids += 1
        index = struct.pack(
            "<8s16q", b"TNTIDX", 1, code, width, 3, 3, *range(4), 0, 3, 4, 8, 3, 1, 4
        )
    for path, content in zip(locate_indexed_files(prefix), (index, ids.tobytes()), strict=True):
        path.write_bytes(content)
    assert read_all(prefix) == SENTENCES


@pytest.mark.parametrize("language", ["en", "de"])
def test_fairseqs_two_formats_hold_the_same_sentences(golden, language):
    mmap, lazy = (golden / f"a/{f}/test.en-de.{language}" for f in ("data-bin", "data-bin-lazy"))
    assert read_all(lazy, 992) == read_all(mmap, 992)
    assert IndexedSentences(lazy, 992).checksum == IndexedSentences(mmap, 992).checksum


@both_formats
def test_the_checksum_that_checkpoints_hold_does_not_change(prefix, impl):
    write(prefix, SENTENCES, impl)
    assert IndexedSentences(prefix, SIZE).checksum == 0x8E9B80CE


@given(corpora, codings, st.data())
def test_damage_to_an_index_is_refused_or_changes_no_sentence(prefix, sentences, coding, data):
    write_indexed(prefix, [block_of(sentences)], coding)
    assert read_all(prefix) == sentences
    damage(locate_indexed_files(prefix)[0], data)
    tracemalloc.start()
    try:
        outcome = read_all(prefix)
    except DataError as error:
        outcome = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert outcome == sentences or f"{prefix} is damaged" in outcome
    assert peak < 2**20


@both_formats
def test_every_flipped_bit_in_an_index_is_refused(prefix, impl):
    write(prefix, SENTENCES, impl)
    path = locate_indexed_files(prefix)[0]
    sound = path.read_bytes()
    for bit in range(8 * len(sound)):
        path.write_bytes((int.from_bytes(sound) ^ 1 << bit).to_bytes(len(sound)))
        with pytest.raises(DataError, match="damaged"):
            read_all(prefix)


@given(corpora, codings, st.data())
def test_damage_to_the_tokens_is_refused_or_changes_the_checksum(prefix, sentences, coding, data):
    """The files have no checksum of their own, so one valid id for another cannot be refused."""
    write_indexed(prefix, [block_of(sentences)], coding)
    checksum = IndexedSentences(prefix, SIZE).checksum
    changed = damage(locate_indexed_files(prefix)[1], data)
    try:
        found = read_all(prefix)
    except DataError:
        assert changed
        return
    assert (IndexedSentences(prefix, SIZE).checksum != checksum) == changed
    assert [len(s) for s in found] == [len(s) for s in sentences]
    assert all(s[-1] == 2 and 0 <= min(s) <= max(s) < SIZE for s in found)


@both_formats
def test_a_cut_or_mismatched_token_file_is_refused(prefix, impl):
    tokens = locate_indexed_files(prefix)[1]
    write(prefix, SENTENCES[::-1], impl)
    of_other_text = tokens.read_bytes()
    write(prefix, SENTENCES, impl)
    with pytest.raises(DataError, match="ids from 2 to 9, but its dictionary has 9"):
        read_all(prefix, 9)
    tokens.write_bytes(of_other_text)
    with pytest.raises(DataError, match=r"do not end where the \.idx says"):
        read_all(prefix)
    tokens.write_bytes(b"\2\0")
    with pytest.raises(DataError, match=r"the \.bin has 2 bytes"):
        read_all(prefix)


@pytest.mark.parametrize(("impl", "bytes_a_sentence"), [("mmap", 0), ("lazy", 4)])
def test_opening_keeps_at_most_the_lengths_in_memory(prefix, monkeypatch, impl, bytes_a_sentence):
    monkeypatch.setattr(mtdist.data.databin.index_formats, "_CHUNK", 1000)
    write(prefix, SENTENCES * 100_000, impl)
    tracemalloc.start()
    sentences = IndexedSentences(prefix, SIZE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (bytes_a_sentence + 1) * len(sentences)


@pytest.mark.parametrize("eos", [1, 2])
def test_a_new_link_to_the_files_is_no_change(tmp_path, eos):
    write(tmp_path / "x", [[5, 6, eos]])
    sentences = IndexedSentences(tmp_path / "x", SIZE, eos)
    before = sentences.files[1].stat().st_ctime_ns
    for number in range(50_000):  # until the file system's clock has moved
        (tmp_path / f"link{number}").hardlink_to(sentences.files[1])
        if sentences.files[1].stat().st_ctime_ns != before:
            break
    assert sentences.take(np.array([0]))[0].tolist() == [5, 6, eos]
