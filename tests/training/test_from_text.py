"""A corpus and two language codes are enough for `mtdist train`."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from mtdist import DataError, load_config
from mtdist.cluster.placement import Placement
from mtdist.data.prepared import survey
from mtdist.data.prepared.preparer import Preparer
from mtdist.training.data import TrainingData
from mtdist.training.from_text.prepare import prepare_run
from tests.support.runs import assert_same_state, last_checkpoint

ONE_RANK = Placement(1, range(1), 1)
QUICK = (
    *("--encoder-embed-dim", 16, "--encoder-layers", 1, "--decoder-layers", 1),
    *("--precision", "fp32", "--cpu", "--eval-bleu-args", '{"beam": 1, "max_len_b": 4}'),
)


@pytest.fixture(scope="module")
def pairs(toy_text):
    sides = ((toy_text / f"train.{code}").read_text().splitlines() for code in ("en", "xx"))
    return list(zip(*sides, strict=True))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Return a function that writes pairs as a corpus, in a folder that has a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def write_corpus(name, rows, languages=("en", "xx")):
        Path(name).parent.mkdir(exist_ok=True)
        lines = (json.dumps(dict(zip(languages, row, strict=True))) + "\n" for row in rows)
        Path(name).write_text("".join(lines))
        return name

    return write_corpus


def prepare(**options):
    languages = {} if "lang_pairs" in options else {"s": "en", "t": "xx"}
    return TrainingData(prepare_run(load_config(**languages, **options), ONE_RANK, 0))


def decode_clean_pairs(data, epoch=None):
    """Return the stored pairs as text, or those that one epoch draws. Noise is left out."""
    corpus, decode, clean, start = data.open_corpus(1), data.tokenizer.decode, set(), 0
    for part in corpus.parts:
        clean.update(range(start, start + part.size) if part.name == "train" else ())
        start += part.size
    drawn = data.plan(epoch).make_micro_batches(corpus, epoch) if epoch else [sorted(clean)]
    return [
        (decode(corpus.source[n].tolist(), side="source"), decode(corpus.target[n].tolist()))
        for batch in drawn
        for n in batch
        if n in clean
    ]


def forbid_reading(monkeypatch):
    monkeypatch.setattr(survey, "spool_corpus", lambda *_: pytest.fail("the text was read"))


def test_the_held_out_pairs_share_no_source_with_training(write, pairs):
    second_translations = [(source, target.replace(".", " ja.")) for source, target in pairs[:100]]
    data = prepare(data=write("a.jsonl", pairs[:100] + second_translations))
    (valid,), trained = data.valid, decode_clean_pairs(data)
    assert len(set(valid.text.sources)) == len(valid) == 20
    assert sorted(trained) == sorted(
        pair for pair in pairs[:100] + second_translations if pair[0] not in valid.text.sources
    )
    assert not valid.text.is_seen.any()


def test_a_held_out_source_is_no_target_of_the_opposite_direction(write, pairs):
    data = prepare(data=write("a.jsonl", pairs[:100]), lang_pairs="en-xx,xx-en")
    text = "\n".join(side for pair in decode_clean_pairs(data) for side in pair)
    assert [part.size for part in data.valid[0].parts] == [10, 10]
    assert [source for source in data.valid[0].text.sources if source in text] == []


def test_no_trained_pair_is_held_out_after_the_corpus_has_grown(write, pairs):
    before = decode_clean_pairs(prepare(data=write("a.jsonl", pairs[:60]), valid_size=10))
    after = prepare(data=write("a.jsonl", pairs[119::-1]), valid_size=10)
    assert not {source for source, _ in before} & set(after.valid[0].text.sources)


def test_validation_lines_that_training_has_seen_stay_there_and_are_counted(write, pairs, caplog):
    caplog.set_level("INFO")
    data = prepare(data=write("a.jsonl", pairs[:60]), valid_file=write("dev.jsonl", pairs[50:90]))
    assert decode_clean_pairs(data) == pairs[:60]
    assert data.valid[0].text.is_seen.tolist() == [True] * 10 + [False] * 30
    assert "10 of the 40 sources in dev (25%)" in caplog.text


def test_a_validation_file_that_is_all_seen_does_not_choose_the_checkpoint(write, pairs):
    data = prepare(data=write("train.jsonl", pairs[:60]), valid_file=["train.jsonl"] * 2)
    assert [corpus.name for corpus in data.valid] == ["valid", "train2", "train3"]
    assert not data.valid[0].text.is_seen.any()


def test_what_is_left_out_is_counted_and_listed(write, pairs, caplog):
    caplog.set_level("INFO")
    prepare(data=write("a.jsonl", [*pairs[:60], pairs[3], ("Alone.", "")]))
    assert re.search(r"a\.jsonl en-xx +62 +1 +1 +6 +54\n", caplog.text)
    listed = Path(re.search(r"see (\S+)", caplog.text)[1]).read_text().splitlines()
    assert [(r["row"], r["source"]) for r in map(json.loads, listed)] == [
        (61, pairs[3][0]),
        (62, "Alone."),
    ]


def test_the_cache_follows_content_and_not_names(write, pairs, monkeypatch):
    def read(path, **options):
        return decode_clean_pairs(prepare(data=path, disable_validation=True, **options))

    assert read(write("one/a.jsonl", pairs[:40])) == pairs[:40]
    assert read(write("two/a.jsonl", pairs[40:80])) == pairs[40:80]
    assert read(write("one/a.jsonl", pairs[39::-1])) == pairs[39::-1]
    forbid_reading(monkeypatch)
    assert read(write("moved.jsonl", pairs[40:80]), sampling_temperature=3) == pairs[40:80]


def test_text_that_changes_while_it_is_read_is_not_cached(write, pairs, monkeypatch):
    def edit_and_spool(*arguments, spool=survey.spool_corpus):
        write("a.jsonl", pairs[:30])
        return spool(*arguments)

    monkeypatch.setattr(survey, "spool_corpus", edit_and_spool)
    config = load_config(data=write("a.jsonl", pairs[:20]), s="en", t="xx")
    with pytest.raises(DataError, match="changed while it was read"), ExitStack() as stack:
        Preparer(config, stack)
    assert list(Path("cache").rglob("*.json")) == []


def test_any_character_can_be_spelled(write, pairs):
    tokenizer, text = prepare(data=write("a.jsonl", pairs[:40])).tokenizer, "Łódź 😀 東京 <pad>"
    assert tokenizer.decode(tokenizer.encode_targets([text])[0]) == text


def test_an_epoch_follows_the_weights_and_each_source_asks_for_its_language(write, pairs):
    other = [(source, target.upper()) for source, target in pairs[40:60]]
    corpora = [
        {"path": write("a.jsonl", pairs[:40]), "weight": 0.5},
        {"path": write("b.jsonl", other, ("en", "yy")), "target": "yy", "weight": 3},
    ]
    data = prepare(corpora=corpora, sampling_temperature=1, disable_validation=True)
    drawn = decode_clean_pairs(data, epoch=1) + decode_clean_pairs(data, epoch=2)
    tagged = [(f"<2xx> {s}", t) for s, t in pairs[:40]] + 6 * [(f"<2yy> {s}", t) for s, t in other]
    assert sorted(drawn) == sorted(tagged)


def test_too_few_pairs_get_a_clear_error(write, pairs):
    with pytest.raises(DataError, match="Give more text"):
        prepare(data=write("a.jsonl", pairs[:5]))


def test_a_resumed_run_chooses_nothing_again_and_ends_with_the_same_weights(
    write, pairs, in_process, monkeypatch
):
    def train(save_dir, *flags):
        return in_process.train("a.jsonl", *common, "--save-dir", save_dir, *flags).finish()

    write("a.jsonl", pairs[:80])
    common = ("-s", "en", "-t", "xx", *QUICK, "--max-tokens", 256)
    common += ("--lr-scheduler", "fixed", "--warmup-updates", 2)
    assert "--optimizer muon" in train("whole", "--max-update", 5).stdout
    forbid_reading(monkeypatch)
    train("parts", "--max-update", 2)
    changed = {"dropout": 0.5, "rdrop_alpha": 1.0}  # as another version of mtdist might choose
    monkeypatch.setattr(
        "mtdist.config.choices.training.choose_regularization", lambda *_, **__: changed
    )
    assert "at this run's first start" in train("parts", "--max-update", 5).stdout
    assert_same_state(Path("parts"), Path("whole"))

    in_process.train("--config", "whole/config.yaml", "--save-dir", "again").finish()
    assert_same_state(Path("again"), Path("whole"))
    assert [path.name for path in Path("whole").glob("checkpoint[0-9]*")] == []


def test_a_run_keeps_its_vocabulary_when_the_corpus_is_edited(write, pairs, in_process):
    def train(*flags):
        return in_process.train("a.jsonl", "-s", "en", "-t", "xx", *QUICK, *flags)

    write("a.jsonl", pairs[:40])
    train("--max-update", 1).finish()
    before = last_checkpoint(Path("checkpoints")).tokenizer
    write("a.jsonl", [(f"Quick, {source}", target) for source, target in pairs[:120]])
    assert "the training data has changed" in train("--max-update", 2).finish().stdout
    assert last_checkpoint(Path("checkpoints")).tokenizer == before
    assert "is for a new vocabulary" in train("--spm-vocab-size", 600).finish(2).stderr


def test_a_swapped_validation_file_is_refused(write, pairs):
    swapped = write("dev.jsonl", [pair[::-1] for pair in pairs[200:]])
    with pytest.raises(DataError, match=r"dev\.jsonl .* seem swapped"):
        prepare(data=write("a.jsonl", pairs[:200]), valid_file=swapped)
