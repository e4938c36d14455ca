from types import SimpleNamespace

import pytest
import torch

from mtdist import ConfigError, Translator
from mtdist.decoding.models import LoadedModels
from tests.support.copying import EN_DE, EN_FR, copy_sources, make_tokenizer
from tests.support.decoding import run


@pytest.fixture
def use_tokenizer(monkeypatch):
    """Make every checkpoint a model that copies its input, with the tokenizer that is given."""
    ensemble = SimpleNamespace(
        max_source_positions=1024, max_target_positions=1024, device=torch.device("cpu")
    )
    monkeypatch.setattr("mtdist.decoding.searcher.beam_search", copy_sources)

    def use(tokenizer):
        models = LoadedModels(ensemble, tokenizer, None)
        monkeypatch.setattr("mtdist.decoding.translator.load_models", lambda *_: models)

    use(make_tokenizer())
    return use


def test_each_line_comes_back_whole_and_in_order(use_tokenizer, tmp_path, caplog):
    lines = ["The dog runs. " * 99 + "😀", "", "www.a.de", "dog " * 2000 + "cat", "A cat pays $5."]
    (tmp_path / "in").write_text("\n".join(lines))
    assert run("translate", "model --buffer-size 3 -i", tmp_path / "in") == lines
    assert not caplog.messages


def test_a_translation_that_reaches_the_length_limit_is_made_again_in_parts(use_tokenizer, caplog):
    (translation,) = Translator("model", lenpen=2).translate(["dog " * 140 + "cat"])
    assert (translation.count("dog"), translation.count("cat")) == (280, 2)
    assert not caplog.messages


def test_the_best_translations_of_a_line_of_several_sentences(use_tokenizer):
    lines = ["The dog runs. The cat sees the man with the dog.", "The dog runs.", "", "😀"]
    several, one, empty, span = Translator("model").translate_nbest(lines, 3)
    assert [text for text, _ in several] == [
        lines[0],
        "The dog runs The cat sees the man with the dog.",
        "The dog runs. The cat sees the man with the dog",
    ]
    assert [each.score for each in several] == pytest.approx([0, -1 / 3, -2 / 3])
    assert one == [("The dog runs.", 0), ("The dog runs", -1), ("The dog", -2)]
    assert (empty, span) == ([("", 0)], [("😀", 0)])
    summed, *_ = Translator("model", unnormalized=True).translate_nbest(lines, 3)
    assert [each.score for each in summed] == [0, -1, -1]


@pytest.mark.parametrize("n", [0, 6])
def test_a_list_needs_a_beam_of_its_size(use_tokenizer, n):
    with pytest.raises(ConfigError, match="from 1 to the beam size, which is 5"):
        Translator("model").translate_nbest(["A dog."], n)


def test_the_target_language_is_never_guessed(use_tokenizer, tmp_path):
    use_tokenizer(make_tokenizer(EN_DE, EN_FR))
    with pytest.raises(ConfigError, match="translates into de and fr"):
        run("translate", "model -i", tmp_path / "never read", "-o", tmp_path / "out")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ConfigError, match="translates into de and fr"):
        Translator("model").translate([])
    translator = Translator("model", target_lang="fr")
    assert translator.translate(["dog"]) == ["<2fr> dog"]
    assert translator.translate(["dog"], target_lang="de") == ["<2de> dog"]
    with pytest.raises(ConfigError, match=r"not \*-cs"):
        translator.translate(["dog"], target_lang="cs")


@pytest.mark.parametrize(("is_from_text", "named"), [(True, "line 3"), (False, "lines 2, 3")])
def test_lines_that_the_model_cannot_read_are_named(use_tokenizer, caplog, is_from_text, named):
    use_tokenizer(make_tokenizer(is_from_text=is_from_text))
    russian = "Это предложение написано на другом языке"
    Translator("model").translate(["The dog runs. " * 9, "The dog costs ₩5. The cat 😀.", russian])
    assert f"may be missing or untranslated ({named})" in caplog.text
