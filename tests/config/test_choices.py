"""The options of a run from text follow from the corpus, and any flag overrides its part."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mtdist import ConfigError, load_config
from mtdist.config.choices.data import choose_data_options
from mtdist.config.choices.facts import CorpusSize, Hardware
from mtdist.config.choices.pretrained import Advice, choose_finetuning_options
from mtdist.config.choices.stored import keep_stored_choices
from mtdist.config.choices.training import choose_training_options
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import build, flatten
from mtdist.config.parsing.flags import parse_flags
from mtdist.config.parsing.yaml_files import find_recipes
from mtdist.config.presets import apply_preset

ONE_CORE = Hardware(1, 6e10)
FLAGS = {
    "arch": ["transformer_tiny", "transformer_wmt_en_de_big"],
    "encoder_embed_dim": [96, 300],
    "decoder_embed_dim": [60],
    "encoder_attention_heads": [1, 2],
    "max_epoch": [0, 1, 500],
    "max_update": [1, 10**6],
    "stop_time_hours": [0.001, 1000.0],
    "patience": [3],
    "optimizer": ["adam"],
    "ddp_backend": ["fully_sharded"],
    "lr": [[1e-4]],
    "lr_scheduler": ["fixed", "inverse_sqrt", "cosine", "polynomial_decay"],
    "criterion": ["cross_entropy"],
    "max_tokens": [100, 50_000],
    "batch_size": [16],
    "update_freq": [[4], [1, 2]],
    "disable_validation": [True],
    "eval_bleu": [False],
    "save_interval_updates": [10],
}


def size_of(pairs, **changes):
    tokens = 17 * pairs
    return CorpusSize(pairs, 130 * pairs, 80, True, 1, tokens, int(1.16 * tokens))._replace(
        **changes
    )


def choose(size, hardware=ONE_CORE, **flags):
    """Return the options that a run would have, as the config validates them."""
    choices = choose_data_options(size, flags)
    choices |= choose_training_options(size, hardware, choices | flags)
    assert not choices.keys() & flags.keys()
    run = {"data": "a.tsv", "given_options": ["data", *flags]}
    return flatten(build(TrainConfig, apply_preset(choices | flags) | run))


@settings(max_examples=150)
@given(
    pairs=st.sampled_from([10, 2000, 30_000, 200_000, 10**7, 10**9]),
    world_size=st.sampled_from([1, 2, 3, 64]),
    flags=st.lists(
        st.sampled_from([(name, value) for name, values in FLAGS.items() for value in values]),
        max_size=4,
    ).map(dict),
)
def test_the_choices_fit_any_flags_and_the_run_has_an_end(pairs, world_size, flags):
    assume(not {"patience", "disable_validation"} <= flags.keys())
    assume(not {"arch", "encoder_embed_dim"} <= flags.keys())  # the preset's heads may not fit
    assume(not {"arch", "decoder_embed_dim"} <= flags.keys())
    assume(flags.get("max_update") != 1 or "lr_scheduler" not in flags)
    options = choose(size_of(pairs), Hardware(world_size, 1e12), **flags)
    assert {name: options[name] for name in flags} == flags
    if flags.get("max_epoch") != 0:
        assert options["max_epoch"] or options["max_update"]
    assert (options["micro_batches_per_update"] or 0) % world_size == 0


def test_a_corpus_like_multi30k_gets_its_recipe():
    recipe, chosen = flatten(load_config("multi30k", data="bin")), choose(size_of(29_000))
    shape = [name for name in recipe if name.startswith(("encoder_", "decoder_"))]
    rest = "dropout word_dropout rdrop_alpha label_smoothing optimizer lr lr_scheduler max_tokens"
    rest += " rdrop_start precision"
    assert [name for name in shape + rest.split() if recipe[name] != chosen[name]] == []
    assert (chosen["spm_vocab_size"], chosen["valid_size"]) == (4000, 1000)
    assert 15 < chosen["max_epoch"] < recipe["max_epoch"]


def test_millions_of_pairs_get_transformer_base():
    assert "wmt-base" in find_recipes()
    recipe, chosen = flatten(load_config("wmt-base", data="bin")), choose(size_of(8_000_000))
    same = "encoder_layers decoder_embed_dim decoder_ffn_embed_dim decoder_attention_heads dropout "
    same += "label_smoothing optimizer lr lr_scheduler warmup_updates max_update max_tokens"
    assert [name for name in same.split() if recipe[name] != chosen[name]] == []
    assert (chosen["micro_batches_per_update"], chosen["spm_vocab_size"]) == (8, 32_000)
    assert chosen["no_epoch_checkpoints"]


def test_only_a_small_model_on_a_cpu_gets_int8():
    assert choose(size_of(29_000), Hardware(has_gpus=True))["precision"] == "auto"
    assert choose(size_of(8_000_000))["precision"] == "auto"
    assert choose(size_of(29_000), precision="fp32")["precision"] == "fp32"


def test_one_rank_and_two_get_the_same_choices():
    assert choose(size_of(29_000), Hardware(2, 1e13)) == choose(size_of(29_000))


def test_a_lower_max_tokens_keeps_the_size_of_an_update():
    assert choose(size_of(29_000), max_tokens=512)["micro_batches_per_update"] == 8


def test_a_short_run_is_not_regularized_as_a_long_one():
    chosen = choose(size_of(29_000), max_epoch=3)
    assert (chosen["rdrop_alpha"], chosen["dropout"], chosen["word_dropout"]) == (0, 0.1, 0)
    assert chosen["warmup_updates"] < 60


def test_a_time_limit_gives_a_model_that_can_be_trained_in_it():
    hour, week = (choose(size_of(10**6), stop_time_hours=hours) for hours in (1, 168))
    assert hour["encoder_embed_dim"] <= 192 < week["encoder_embed_dim"]
    assert (hour["lr_scheduler"], hour["lr_decay_by_time"]) == ("trapezoid", True)


@pytest.mark.parametrize(
    ("size", "metric"),
    [
        (size_of(29_000), "bleu"),
        (size_of(2000), "chrf"),
        (size_of(29_000, has_spaces=False), "chrf"),
    ],
)
def test_chrf_judges_where_bleu_would_be_unsteady(size, metric):
    assert choose(size)["best_checkpoint_metric"] == metric


def test_a_large_alphabet_gets_a_vocabulary_that_holds_it():
    assert choose(size_of(2000, alphabet=3000))["spm_vocab_size"] > 3000 + 256


def test_a_stored_choice_lapses_only_with_the_option_that_it_followed_from():
    stored, options = {"max_epoch": 19, "lr": [0.01], "dropout": 0.15}, {"optimizer": "muon"}
    assert keep_stored_choices(stored, {"optimizer": "muon"}, options) == stored
    now = {"optimizer": "adam", "max_update": 9}
    assert keep_stored_choices(stored, now, options) == {"dropout": 0.15}


@pytest.mark.parametrize(
    ("arguments", "is_text"),
    [
        ("chat.tsv", True),
        ("missing.jsonl.gz", True),
        ("train -s en -t de", True),
        ("train", True),
        ("train --lang-pairs en-de", True),
        ("train chat.tsv", True),
        ("bin -s en -t de", False),
        ("bin:bin", False),
        ("missing -s en -t de", False),
    ],
)
def test_text_is_told_from_a_data_bin(tmp_path, monkeypatch, arguments, is_text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    for name in ("chat.tsv", "train.en.gz", "train.de", "bin/dict.en.txt", "bin.en", "missing.tar"):
        (tmp_path / name).touch()
    assert parse_flags(TrainConfig, "train", arguments.split()).is_from_text == is_text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "bin", "valid_file": "a.tsv"}, "--valid-file is for training from text"),
        (
            {"data": "a.tsv", "valid_subset": "dev"},
            "--valid-subset is for the splits of a data-bin",
        ),
        ({"data": "a.tsv", "corpora": ["b.tsv"]}, "--data or corpora, not both"),
        ({"corpora": [{"path": "a.tsv", "wieght": 2}]}, "entry 1, 'wieght': is no known key"),
        ({"corpora": ["a.tsv", {"path": "b.tsv", "weight": 0}]}, "entry 2, 'weight': should be"),
        ({"corpora": [{"weight": 2}]}, "entry 1, 'path'"),
        ({"data": "a.tsv", "lang_pairs": "en-pt-BR"}, "as in en-de or en-pt_BR"),
        ({"data": "a.tsv", "max_epoch": "many"}, "--max-epoch 'many': should be a valid integer"),
        ({"data": "a.tsv", "encoder_embed_dim": 10, "encoder_attention_heads": 4}, "cannot be"),
    ],
)
def test_options_that_cannot_work_are_refused_before_any_text_is_read(options, message):
    with pytest.raises(ConfigError, match=message):
        load_config(**options)


@pytest.mark.parametrize(
    ("pairs", "lora_rank", "ranks", "batch", "compression"),
    [
        (10_000, 0, 1, (2, 512), None),
        (10_000, 0, 2, (2, 512), None),
        (10_000, 16, 1, (2, 1024), None),
        (10_000, 16, 2, (4, 1024), "bf16"),
        (10**6, 0, 2, (8, 1024), None),
    ],
)
def test_the_batch_for_a_pretrained_model(pairs, lora_rank, ranks, batch, compression):
    facts = size_of(pairs), Hardware(ranks, 6e10)
    choices = choose_finetuning_options(*facts, {}, {"lora_rank": lora_rank}, Advice(1e-4, 0.1))
    assert (choices["micro_batches_per_update"], choices["max_tokens"]) == batch
    assert choices.get("grad_compress") == compression
