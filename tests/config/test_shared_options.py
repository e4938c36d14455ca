"""Commands share one declaration of an option, and vary only how it is offered."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

from mtdist import ConfigError
from mtdist.cli.main import COMMANDS
from mtdist.config.options import collect_options, flatten
from mtdist.config.parsing.flags import parse_flags
from mtdist.config.parsing.help_text import describe_option, format_usage
from mtdist.config.presets import PRESETS
from scripts import options_page
from scripts.options_page import import_config


def parse(command_line):
    command, *arguments = command_line.split()
    return parse_flags(import_config(command), command, arguments)


def test_a_name_is_declared_twice_only_where_it_has_two_meanings():
    sections = defaultdict(set)
    for command in COMMANDS:
        for name, option in collect_options(import_config(command)).items():
            sections[name].add(option.section)
    assert {name for name, declarers in sections.items() if len(declarers) > 1} == {
        *("arch", "max_tokens"),  # bench estimates for a model that it does not train
        *("inputs", "output"),
        "json",
        *("test_file", "lang_pairs", "no_alignment_check"),  # training's, and evaluate's
        *("max_source_positions", "max_target_positions", "seed"),  # training's, and decoding's
        *("label_smoothing", "valid_subset"),  # training's, and validate's
    }


def test_an_added_alias_belongs_to_its_command_alone():
    assert parse("validate data --path model --max-tokens-valid 7").max_tokens == 7
    assert parse("validate data --path model --max-sentences 7").batch_size == 7
    assert parse("train data --max-tokens-valid 7").batches.max_tokens is None
    with pytest.raises(ConfigError, match="Unknown flag --sentencepiece-model"):
        parse("preprocess -s a -t b --trainpref text --sentencepiece-model model")


def test_the_data_is_required_or_positional_only_where_a_command_says_so():
    with pytest.raises(ConfigError, match="--data is required"):
        parse("generate --path model")
    assert parse("interactive --path model").dictionaries.data is None
    assert parse("interactive bin --path model").dictionaries.data == Path("bin")
    with pytest.raises(ConfigError, match="Unexpected argument 'bin'"):
        parse("average bin --inputs a -o b")


def test_an_omitted_option_is_no_flag_and_keeps_its_fixed_value(caplog):
    with pytest.raises(ConfigError, match="Unknown flag --remove-bpe"):
        parse("export model --to fairseq -o out --remove-bpe")
    flag = "--required-batch-size-multiple 4"
    assert parse(f"generate bin --path model {flag}").decoding.required_batch_size_multiple == 4
    config = parse(f"translate model {flag}")
    assert config.translator.decoding.required_batch_size_multiple == 1
    assert "required_batch_size_multiple" not in flatten(config)
    assert caplog.messages == [f"note: {flag} has no effect: it is for generate."]


def test_a_comma_separates_two_tokenizer_files_unless_it_is_in_a_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command_line = "interactive --path model --sentencepiece-model a,b"
    assert parse(command_line).decoding.tokenizer.spm_model == (Path("a"), Path("b"))
    Path("a,b").touch()
    assert parse(command_line).decoding.tokenizer.spm_model == (Path("a,b"),)


@pytest.mark.parametrize(
    ("command", "usage"),
    [
        ("generate", "DATA --path PATH"),
        ("interactive", "[DATA] --path PATH"),
        ("plot", "INPUTS..."),
    ],
)
def test_the_usage_line_shows_what_is_positional_or_required(command, usage):
    assert format_usage(import_config(command), command) == f"{command} {usage} [flags]"


def test_help_states_a_default_once():
    options = collect_options(import_config("train"))
    assert describe_option(options["encoder_layers"]).endswith("Default: 6.")
    assert [n for n, o in options.items() if describe_option(o).count("Default:") > 1] == []


@pytest.mark.parametrize("arch", PRESETS)
def test_the_help_of_arch_gives_the_size_of_each_preset(arch):
    text = describe_option(collect_options(import_config("train"))["arch"])
    shown = re.search(rf"\b{arch}\b[^(]*\((.*?)\)", text)[1]
    model = parse(f"train data --arch {arch}").model
    for side in (model.encoder, model.decoder):
        assert shown == f"{side.layers}, {side.width}, {side.ffn_width}, {side.heads}"


def test_the_options_page_has_every_spelling_and_each_shared_table_once():
    page = options_page.page()
    for command in COMMANDS:
        for option in collect_options(import_config(command)).values():
            assert option.flag.hidden or all(f"`{flag}`" in page for flag in option.spellings)
    for flag in ("--source-lang`, `-s", "--beam", "--bpe-codes", "--distributed-backend"):
        assert page.count(f"\n| `{flag}` ") == 1
