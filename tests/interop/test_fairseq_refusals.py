"""A fairseq file that cannot be read as it was meant is refused with the reason."""

import pathlib
import random
import shutil

import pytest
import torch

from mtdist.checkpoint.file import write_checkpoint
from mtdist.errors import ConfigError, DataError
from mtdist.interop.loading import load_checkpoint
from mtdist.text.dictionary import Dictionary
from mtdist.text.tokenizer import LanguagePair, Tokenizer
from tests.support.fairseq_files import Foreign, read_saved
from tests.support.golden import load_fairseqs, load_golden


def make_tokenizer(languages, source, target):
    files = {"source.dictionary": source.as_text(), "target.dictionary": target.as_text()}
    files = {name: text.encode() for name, text in files.items()}
    return Tokenizer.from_files([LanguagePair(*languages.split("-"))], files, "test")


@pytest.fixture
def saved(golden):
    return read_saved(golden / "a")


@pytest.fixture
def tokenizer(golden):
    return load_golden(golden / "a").tokenizer


@pytest.fixture
def load(tokenizer, tmp_path):
    def save_and_load(saved, foreign=None, for_training=True, **options):
        path = (foreign or Foreign()).save(saved, tmp_path / "model.pt", **options)
        return load_fairseqs(path, tokenizer, for_training)

    return save_and_load


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_calls_a_function_is_never_run(saved, load, is_zip, tmp_path):
    class Trap:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "sprung",)

    saved["extra_state"]["note"] = Trap()
    with pytest.raises(DataError, match=r"it names \S+, which is not on mtdist's allow-list"):
        load(saved, _use_new_zipfile_serialization=is_zip)
    assert not (tmp_path / "sprung").exists()


def test_a_class_that_is_not_listed_is_named(saved, load):
    foreign = Foreign()
    saved["task_state"] = foreign("my_fork.tasks.State")
    with pytest.raises(DataError, match=r"it names my_fork\.tasks\.State"):
        load(saved, foreign)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"task": "translation_multi_simple_epoch"}, "uses --task translation_multi_simple_epoch"),
        ({"adaptive_softmax_cutoff": "100,200"}, "uses an adaptive softmax"),
        ({"cross_self_attention": True}, "--cross-self-attention"),
        ({"quant_noise_pq": 0.1}, "--quant-noise-pq"),
        ({"scale_heads": True}, "NormFormer's head scales"),
        ({"activation_fn": "relu_squared"}, "--activation-fn 'relu_squared'"),
        ({"decoder_normalize_before": True}, "pre-norm decoder with no norm after its last layer"),
        ({"encoder_layers": 10**9}, "should be less than or equal to 1000"),
        ({"encoder_layers": 1000}, "fewer than 1000 encoder layers"),
        ({"encoder_layers": 1}, r"weights such as encoder\.layers\.1\."),
        ({"layernorm_embedding": True}, r"it lacks encoder\.layernorm_embedding\.weight"),
        ({"decoder_ffn_embed_dim": 2**40}, r"fc1\.weight has the shape \[128, 64\]"),
    ],
)
def test_flags_that_we_cannot_follow(saved, load, flags, message):
    vars(saved["cfg"]["model"]).update(flags)
    with pytest.raises(DataError, match=message):
        load(saved)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("decoder.project_in_dim.weight", "project_in_dim"),
        (
            "decoder.layers.0.self_attn.bias_k",
            r"weights such as decoder\.layers\.0\.self_attn\.bias_k",
        ),
        ("decoder.output_projection.weight", "should be tied to encoder.embed_tokens.weight"),
        ("decoder.layers.0.self_attn.v_proj.weight", "self_attn"),
    ],
)
def test_no_weight_is_passed_over(saved, load, name, message):
    saved["model"][name] = torch.ones(992, 64)
    del saved["last_optimizer_state"]
    with pytest.raises(DataError, match=message):
        load(saved)


def test_another_architecture_is_named(saved, load):
    vars(saved["cfg"]["model"]).update(arch="fconv_iwslt_de_en", adaptive_softmax_cutoff="9")
    saved["model"] = {"encoder.convolutions.0.weight_v": torch.ones(3)}
    with pytest.raises(DataError, match="uses --arch fconv_iwslt_de_en"):
        load(saved)


def test_optimizer_state_that_does_not_fit(saved, load):
    del saved["last_optimizer_state"]["param_groups"][0]["params"][0]
    with pytest.raises(DataError, match="Add --reset-optimizer"):
        load(saved)


@pytest.mark.parametrize("content", [torch.ones(2), {"weight": torch.ones(2)}, {"cfg": 1}, None])
def test_other_things_that_torch_saves(load, content):
    with pytest.raises(DataError, match="torch saved it, but not as fairseq does"):
        load(content)


def test_damage_never_gives_another_model(golden, tokenizer, tmp_path):
    whole, path = (golden / "a" / "checkpoint_last.pt").read_bytes(), tmp_path / "model.pt"
    expected, generator, refused = load_golden(golden / "a"), random.Random(0), 0
    for trial in range(30):
        # The pickle is at the start, and the archive's directory at the end.
        start, stop = [(0, 50_000), (0, len(whole)), (len(whole) - 30_000, len(whole))][trial % 3]
        at = generator.randrange(start, stop)
        flipped = whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]
        path.write_bytes(flipped if trial % 5 else whole[:at])
        try:
            found = load_checkpoint(path, tokenizer)
        except DataError:
            refused += 1
        else:  # the byte was padding
            assert found.model_config == expected.model_config
            torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=0)
    assert refused >= 20


def test_missing_dictionaries_say_what_to_do(golden):
    with pytest.raises(DataError, match=r"holds no dictionaries.*\nCopy them there"):
        load_checkpoint(golden / "a" / "checkpoint_last.pt")


def test_a_direction_is_never_guessed(golden, tmp_path):
    path = shutil.copyfile(golden / "a" / "checkpoint_last.pt", tmp_path / "model.pt")
    for file in (golden / "a" / "data-bin").glob("dict.*"):
        shutil.copy(file, tmp_path)
    with pytest.raises(ConfigError, match=r"fit de-en or en-de\. Choose with --source-lang"):
        load_checkpoint(path)
    found = load_checkpoint(path, languages=("en", None))
    assert found.tokenizer.languages == "en-de"


def test_dictionaries_that_do_not_fit(golden, saved, load, tokenizer):
    separate = load_golden(golden / "b").tokenizer
    with pytest.raises(DataError, match=r"992 source and 992 target symbols.* have 680 and 768"):
        load_checkpoint(golden / "a" / "checkpoint_last.pt", separate)
    with pytest.raises(DataError, match="would fit the other way round"):
        load_checkpoint(
            golden / "b" / "checkpoint_last.pt",
            make_tokenizer("de-en", separate.target.dictionary, separate.source.dictionary),
        )
    other = Dictionary((f"w{i}", 1) for i in range(988))
    unequal = make_tokenizer("en-de", tokenizer.source.dictionary, other)
    with pytest.raises(DataError, match="trained with a joined dictionary"):
        load_checkpoint(golden / "a" / "checkpoint_last.pt", unequal)
    saved["cfg"]["task"] |= {"source_lang": "de", "target_lang": "en"}
    with pytest.raises(DataError, match="translates de-en, but the data is en-de"):
        load(saved, for_training=False)


@pytest.mark.parametrize(
    ("languages", "flag", "message"),
    [
        (("de", "en"), "--finetune-from-model", "translates de-en, but the data is en-de"),
        (("fr", "de"), "--restore-file", "translates fr-de, but the data is en-de"),
        (("fr", "de"), "--finetune-from-model", None),
    ],
)
def test_training_goes_on_in_other_languages_only_to_fine_tune(
    golden, saved, in_process, languages, flag, message
):
    saved["cfg"]["task"] |= dict(zip(("source_lang", "target_lang"), languages, strict=True))
    torch.save(saved, in_process.folder / "model.pt")
    flags = (
        flag,
        "model.pt",
        "--cpu",
        "--max-update",
        1,
        "--max-tokens",
        99,
        "--disable-validation",
    )
    result = in_process.train(golden / "a" / "data-bin", *flags).finish(3 if message else 0)
    assert (message or "fine-tuning a model of fr-de on en-de") in result.output


def test_our_own_files_are_checked_against_the_data_too(golden, tokenizer, tmp_path):
    write_checkpoint(load_golden(golden / "b"), tmp_path / "ours")
    with pytest.raises(DataError, match=r"different \[en\] dictionaries"):
        load_checkpoint(tmp_path / "ours", tokenizer)
    with pytest.raises(DataError, match="translates en-de"):
        load_checkpoint(tmp_path / "ours", languages=("de", None))
