"""These tests cover how flags and config files become a config."""

from pathlib import Path

import pytest

from mtdist import ConfigError, load_config
from mtdist.cli.main import COMMANDS
from mtdist.config.commands.preprocess import PreprocessConfig
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import collect_options
from mtdist.config.parsing.flags import parse_flags
from mtdist.config.parsing.help_text import read_help
from mtdist.config.parsing.yaml_files import dump_config
from scripts.options_page import import_config
from tests.support.processes import ROOT


def parse(*arguments):
    return parse_flags(TrainConfig, "train", ["data", *map(str, arguments)])


@pytest.fixture
def yaml_file(tmp_path):
    def write(text, name="config.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_flags_beat_files_beat_the_preset_beat_defaults(yaml_file):
    first = yaml_file("arch: transformer_tiny\ndropout: 0.2\nseed: 2\nmax-epoch: 2\nno-save: yes")
    second = yaml_file("seed: 3\nmax_epoch: 3\ndecoder-layers: 5", "second.yaml")
    config = parse("--max-epoch", 4, "--config", first, "--config", second, "--no-save=false")
    assert (config.model.encoder_layers, config.model.decoder_layers) == (2, 5)
    assert (config.model.dropout, config.model.attention_dropout) == (0.2, 0)
    assert (config.optimization.seed, config.optimization.max_epoch) == (3, 4)
    assert not config.checkpoints.no_save


@pytest.mark.parametrize(
    ("arch", "layers", "width", "ffn", "heads", "dropout"),
    [
        ("transformer", 6, 512, 2048, 8, 0.1),
        ("transformer_wmt_en_de", 6, 512, 2048, 8, 0.1),
        ("transformer_tiny", 2, 64, 64, 2, 0.1),
        ("transformer_iwslt_de_en", 6, 512, 1024, 4, 0.1),
        ("transformer_vaswani_wmt_en_de_big", 6, 1024, 4096, 16, 0.3),
        ("transformer_vaswani_wmt_en_fr_big", 6, 1024, 4096, 16, 0.1),
        ("transformer_wmt_en_de_big", 6, 1024, 4096, 16, 0.3),
        ("transformer_wmt_en_de_big_t2t", 6, 1024, 4096, 16, 0.3),
    ],
)
def test_presets(arch, layers, width, ffn, heads, dropout):
    model = parse("-a", arch).model
    stack = model.decoder
    assert model.encoder == stack
    assert (stack.layers, stack.width, stack.ffn_width, stack.heads) == (layers, width, ffn, heads)
    assert (model.dropout, stack.pre_norm) == (dropout, arch.endswith("t2t"))
    assert model.attention_dropout == (0.1 if arch.startswith("transformer_wmt_en_de_big") else 0)


def test_the_decoders_width_follows_only_where_the_preset_leaves_it_open():
    assert parse("--encoder-embed-dim", 256).model.decoder_embed_dim == 256
    iwslt = parse("-a", "transformer_iwslt_de_en", "--encoder-embed-dim", 256)
    assert iwslt.model.decoder_embed_dim == 512


def test_fairseqs_spellings():
    config = parse(
        *("--adam-betas", "(0.9, 0.98)", "--wd", "1e-4", "--max-sentences", 32, "--fp16"),
        *("--eval-bleu-args", '{"beam": 4, "max_len_a": 1.2}', "--eval-bleu-remove-bpe"),
    )
    assert (config.optimization.adam_betas, config.optimization.weight_decay) == ((0.9, 0.98), 1e-4)
    assert (config.batches.batch_size, config.batches.max_tokens) == (32, None)
    assert config.device.precision == "fp16"
    scoring = config.validation.scoring
    assert (scoring.search.beam, scoring.eval_bleu_remove_bpe) == (4, "@@ ")


def test_yaml_values_are_read_by_the_options_type(yaml_file):
    config = parse("--config", yaml_file("lr: 5e-4\nsource-lang: no\nbf16: true\nmax-tokens: ~"))
    assert config.optimization.schedule.lr == (0.0005,)
    assert (config.data_bin.source_lang, config.device.precision) == ("no", "bf16")


def test_what_a_shell_or_a_bare_flag_would_have_done_works_in_a_file(yaml_file):
    config = parse("--config", yaml_file("save-dir: ~/run\neval-bleu-remove-bpe: true"))
    assert config.checkpoints.save_dir == Path.home() / "run"
    assert config.validation.scoring.eval_bleu_remove_bpe == "@@ "
    assert parse("--eval-bleu-remove-bpe", "none").validation.scoring.eval_bleu_remove_bpe is None


@pytest.mark.parametrize(("rate", "megabits"), [("800", 800), ("10Gbit", 1e4), ("1.5GB/s", 12e3)])
def test_rates(rate, megabits):
    assert parse("--min-bandwidth", rate).cluster.min_bandwidth == megabits


@pytest.mark.parametrize("search", [(), ("--eval-bleu-args", '{"beam": 2, "unnormalized": true}')])
def test_a_resolved_config_reads_back_the_same(yaml_file, search):
    recipe = ROOT / "configs" / "multi30k.yaml"
    flags = ("-s", "null", "--eval-bleu-remove-bpe", "--lr", "1e-7", *search)
    config = parse("--config", recipe, *flags)
    assert load_config(yaml_file(dump_config(config))) == config


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--warmup-upates 5", "Unknown flag --warmup-upates. Did you mean '--warmup-updates'?"),
        ("--seed 1 more-data", "Unexpected argument 'more-data'"),
        ("--max-tokens", "--max-tokens: expected one argument"),
        ("--max-tokens many", "--max-tokens 'many': should be a valid integer"),
        ("--dropout 1", "--dropout '1': should be less than 1"),
        ("--lr nan", "--lr 'nan': should be a finite number"),
        ("--arch fconv_wmt_en_de", "--arch fconv_wmt_en_de is not supported"),
        ("--optimizer nag", "--optimizer nag is not supported: mtdist has only adam, muon."),
        ("--encoder-attention-heads 7", "--encoder-embed-dim 512 cannot be split"),
        ("--share-all-embeddings --decoder-embed-dim 64", "needs one width"),
        ("--best-checkpoint-metric bleu", "needs --eval-bleu"),
        ('--eval-bleu-args {"beem":4}', "unknown key 'beem'. Did you mean 'beam'?"),
        ("--eval-bleu-args {beam}", "should be JSON"),
        ("--criterion cross_entropy --label-smoothing 0.1", "--label-smoothing needs"),
        ("--lr-scheduler inverse_sqrt --warmup-updates 0", "--warmup-updates of 1 or more"),
        ("--distributed-init-method udp://node0:1", "should be tcp://HOST:PORT"),
        ("--distributed-init-method tcp://a..b:1", "should be tcp://HOST:PORT"),
        ("--min-bandwidth 1Gb", "should be a rate such as"),
        ("--lr 0,0005", "write a decimal with a point"),
        ("--max-source-positions 100000000000", "should be less than or equal to"),
        ("--config nowhere.yaml", "Cannot read the config file nowhere.yaml"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(ConfigError) as error:
        parse(*flags.split())
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("droput: 0.1", "config.yaml: unknown key 'droput'. Did you mean 'dropout'?"),
        ("lr: 1\nlr: 2", "config.yaml, line 2: the key 'lr' is given twice"),
        ("max-epoch: 1\nmax_epoch: 2", "'max-epoch' and 'max_epoch' are the same option"),
        ("lr: [1", "config.yaml, line 1"),
        ("- lr", "should hold 'flag-name: value' lines"),
        ("fp16: maybe", "--fp16 maybe: should be true or false"),
        ("seed: !!python/name:os.getpid", "could not determine a constructor"),
    ],
)
def test_bad_files(yaml_file, text, message):
    with pytest.raises(ConfigError) as error:
        parse("--config", yaml_file(text))
    assert message in str(error.value)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_in_the_help_with_its_text(command, capsys):
    config_type = import_config(command)
    with pytest.raises(SystemExit):
        parse_flags(config_type, "command", ["--help"])
    shown = capsys.readouterr().out
    for name, option in collect_options(config_type).items():
        assert read_help(option).endswith((".", "'")), name
        assert (f"--{name.replace('_', '-')}" in shown) != option.flag.hidden


def test_prefixes_may_hold_brackets_or_be_empty():
    flags = ["-s", "a", "-t", "b", "--trainpref", "x", "--testpref", "t(v2)", "--validpref", ""]
    config = parse_flags(PreprocessConfig, "preprocess", flags)
    assert ([str(path) for path in config.testpref], config.validpref) == (["t(v2)"], None)
