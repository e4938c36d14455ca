"""These tests read tables of clips as the usual data sets have them."""

import pytest

from mtdist import DataError
from mtdist.config.sections.corpora import CorpusEntry, CorpusFormatConfig
from mtdist.data.readers.opening import open_corpus
from mtdist.text.tokenizer import LanguagePair

COMMON_VOICE = "client_id\tpath\tsentence_id\tsentence\tsentence_domain\tup_votes\tage\tlocale\n"
TABLES = {
    "train.tsv": COMMON_VOICE + '7f\ta.mp3\t1c\t"Ja\t\t2\t\tid\n7f\tb.mp3\t2d\tNein\t\t2\t\tid\n',
    "metadata.csv": 'File Name,transcription\nclips/a.mp3,"""Ja"\nclips/b.mp3,Nein\n',
    "metadata.jsonl": '{"audio": "a.mp3", "text": "\\"Ja"}\n{"audio": "b.mp3", "text": "Nein"}',
    "named.csv": 'sentence;Indonesian;Audio\nYes;"""Ja";clips\\a.mp3\nNo;Nein;clips\\b.mp3\n',
    "headless.tsv": 'clips/a.mp3\t"Ja\nclips/b.mp3\tNein\n',
}


def read(path):
    entry, wanted = CorpusEntry(path=path), [LanguagePair("audio", "id")]
    (corpus,) = open_corpus(entry, wanted, CorpusFormatConfig())
    return [row[1:] for row in corpus.read_rows()]


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_its_clips_and_their_text(name, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    for clip in ("a.mp3", "b.mp3"):
        (clips / clip).touch()
    (tmp_path / name).write_text(TABLES[name])
    assert read(tmp_path / name) == [(f"{clips}/a.mp3", '"Ja'), (f"{clips}/b.mp3", "Nein")]


def test_a_column_of_ids_is_not_taken_for_indonesian(tmp_path):
    (path := tmp_path / "metadata.csv").write_text("id,file_name,text\n1,a.mp3,Ya\n2,b.mp3,Tidak\n")
    with pytest.raises(DataError, match="'id' holds numbers or codes in place of text"):
        read(path)


def test_a_header_without_a_column_of_text_is_not_taken_for_a_pair(tmp_path):
    (path := tmp_path / "metadata.csv").write_text("file_name,speaker\na.mp3,Anna\nb.mp3,Ben\n")
    with pytest.raises(DataError, match="'file_name', 'speaker' may be a header"):
        read(path)


def test_a_transcript_beside_a_translation_needs_a_choice(tmp_path):
    (path := tmp_path / "covost.tsv").write_text("path\tsentence\ttranslation\na.mp3\tYes\tJa\n")
    with pytest.raises(DataError, match="each of 'sentence', 'translation' may be id"):
        read(path)
