import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtdist.data.indexed
from mtdist import DataError
from mtdist.data.indexed import IndexedSentences, write_indexed

SENTENCES = [[5, 6, 2], [2], [7, 8, 9, 2]]


def read_all(prefix, size):
    sentences = IndexedSentences(prefix, size)
    return [sentences[index].tolist() for index in range(len(sentences))]


@pytest.mark.parametrize(("size", "token_bytes"), [(65499, 2), (65500, 4), (100_000, 4)])
def test_a_round_trip_in_chunks(tmp_path, monkeypatch, size, token_bytes):
    monkeypatch.setattr(mtdist.data.indexed, "_CHUNK", 3)
    chunks = [SENTENCES, [[size - 1, 2]], SENTENCES]
    write_indexed(tmp_path / "x.en", chunks, size)
    assert read_all(tmp_path / "x.en", size) == [s for chunk in chunks for s in chunk]
    assert (tmp_path / "x.en.bin").stat().st_size == 18 * token_bytes


@given(data=st.data())
def test_damage_to_the_index_is_always_noticed(tmp_path_factory, data):
    prefix = tmp_path_factory.mktemp("indexed") / "x"
    write_indexed(prefix, [SENTENCES], 10)
    index = bytearray(prefix.with_suffix(".idx").read_bytes())
    position = data.draw(st.integers(0, len(index) - 1))
    if data.draw(st.booleans()):
        index[position] ^= 1 << data.draw(st.integers(0, 7))
    else:
        del index[position:]
    prefix.with_suffix(".idx").write_bytes(index)
    with pytest.raises(DataError, match="damaged"):
        read_all(prefix, 10)


def test_a_cut_or_mismatched_token_file_is_refused(tmp_path):
    write_indexed(tmp_path / "x", [SENTENCES], 10)
    with pytest.raises(DataError, match="ids from 2 to 9, but its dictionary has 9"):
        read_all(tmp_path / "x", 9)
    (tmp_path / "x.bin").write_bytes(b"\2\0")
    with pytest.raises(DataError, match=r"the \.bin has 2 bytes"):
        read_all(tmp_path / "x", 10)
