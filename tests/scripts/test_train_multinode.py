"""These tests check the script's settings. tests/cluster/test_two_hosts.py trains with it."""

import shutil
import sys

import pytest

from mtdist.config.commands.train import TrainConfig
from mtdist.config.parsing.flags import parse_flags
from mtdist.config.sections.cluster import Address
from tests.support.processes import ROOT


@pytest.fixture
def checkout(tmp_path):
    """Return a copy of the script and its configs, beside an mtdist that prints its arguments."""
    root = tmp_path / "a checkout"
    for folder in ("scripts", "configs"):
        shutil.copytree(ROOT / folder, root / folder)
    program = root / ".venv" / "bin" / "mtdist"
    program.parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    program.chmod(0o755)
    return root


@pytest.fixture
def start(checkout, processes):
    script = checkout / "scripts" / "train_multinode.sh"
    return lambda *arguments, **env: processes.start(script, *arguments, env=env)


def address(config):
    return Address.parse(config.cluster.distributed_init_method)


def config_of(process):
    command, *flags = process.finish().stdout.splitlines()
    return parse_flags(TrainConfig, command, flags)


def test_the_shipped_file_gives_everything(start, checkout):
    config = config_of(start("node1"))
    assert (address(config), config.cluster.distributed_rank) == (("127.0.0.1", 29500), 1)
    assert config.data_bin.data == checkout / "data-bin" / "multi30k"
    assert config.model.encoder_embed_dim == 192


def test_the_environment_beats_the_file_and_flags_beat_both(start):
    env = {"MTDIST_NODE0_ADDRESS": "2001:db8::1", "MTDIST_DATA": "from env"}
    config = config_of(start("node0", **env))
    assert (address(config).host, str(config.data_bin.data)) == (
        "2001:db8::1",
        "from env",
    )
    flags = ("from flag", "--distributed-init-method", "tcp://other:7", "--dropout", "0.05")
    config = config_of(start("node0", *flags, **env))
    assert (address(config), str(config.data_bin.data)) == (("other", 7), "from flag")
    assert config.model.dropout == 0.05


@pytest.fixture
def with_python(checkout):
    """Put a Python beside the fake mtdist, so that the script can ask whether data is text."""
    python = checkout / ".venv" / "bin" / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)


@pytest.mark.usefixtures("with_python")
@pytest.mark.parametrize(
    ("arguments", "env", "has_recipe"),
    [
        (("-s", "en", "-t", "de", "--cpu", "chat.tsv"), {}, False),
        (("chat.tsv", "-s", "en", "-t", "de"), {"MTDIST_RECIPE": "multi30k"}, True),
        (("-s", "en", "-t", "de"), {"MTDIST_DATA": "other-bin"}, True),
    ],
)
def test_the_shipped_recipe_overrides_no_choice_for_text(start, arguments, env, has_recipe):
    process = start("node0", *arguments, **env).finish()
    assert ("--config" in process.stdout) == has_recipe
    assert ("mtdist chooses the options" in process.stderr) != has_recipe


@pytest.mark.usefixtures("with_python")
def test_corpora_in_a_config_file_replace_the_data(start, tmp_path):
    (tmp_path / "mix.yaml").write_text("corpora: [{path: a.tsv, weight: 2}]")
    words = start("node0", "--config", "mix.yaml").finish().stdout.split()
    assert not {"--data", "multi30k"} & set(words)


def test_the_file_may_name_several_corpora_and_their_languages(start, checkout):
    with (checkout / "configs" / "cluster.env").open("a") as file:
        file.write('MTDIST_DATA=a "b" \\c.tsv:~/d.csv:$HOME/e.tmx\nMTDIST_LANG_PAIRS=en-de,en-fr\n')
        file.write("MTDIST_SOURCE_LANG=en\nMTDIST_RECIPE=slow-link\nMTDIST_BASE_MODEL=owner/name\n")
    config = config_of(start("node0", HOME="/home/me"))
    paths = [f'{checkout}/a "b" \\c.tsv', "/home/me/d.csv", "/home/me/e.tmx"]
    assert [str(entry.path) for entry in config.corpora] == paths
    assert (config.text.lang_pairs, config.link.sync_every) == (("en-de", "en-fr"), 50)
    assert str(config.restore.finetune_from_model) == "owner/name"

    config = config_of(start("node0", "f.tsv", "g.tsv", "-t", "cs"))
    assert [str(entry.path) for entry in config.corpora] == ["f.tsv", "g.tsv"]
    languages = (config.inputs.source_lang, config.inputs.target_lang, config.text.lang_pairs)
    assert languages == ("en", "cs", None)


def test_colons_between_folders_separate_the_shards_of_a_data_bin(start, tmp_path):
    (tmp_path / "one").mkdir()
    config = config_of(start("node0", MTDIST_DATA="one:two"))
    assert list(map(str, config.data_bin.shards)) == ["one", "two"]


@pytest.mark.parametrize("first", ["chat.TSV", "text/train", "--cpu", "echo"])
def test_a_container_trains_unless_its_first_word_is_a_command(checkout, processes, first):
    shutil.copytree(ROOT / "docker", checkout / "docker")
    (processes.folder / "chat.TSV").touch(0o777)
    env = {"MTDIST_NODE": "node1", "MTDIST_STATUS_FILE": "status", "MTDIST_RECIPE": ""}
    env["PATH"] = f"{processes.folder}:/usr/bin:/bin"
    words = processes.start(checkout / "docker/entrypoint.sh", first, "last", env=env).finish()
    expected = ["last"] if first == "echo" else [first, "last"]
    assert words.stdout.split()[-2:] == expected


def test_a_file_as_people_write_it(start, tmp_path):
    lines = [
        "\ufeffexport MTDIST_NODE0_ADDRESS = lab1  # upstairs",
        "MTDIST_PORT='5'",
        "",
        'MTDIST_DATA="/my data"',
    ]
    (tmp_path / "mine.env").write_bytes("\r\n".join(lines).encode())
    config = config_of(start("node0", MTDIST_CLUSTER_FILE="mine.env"))
    assert (address(config), str(config.data_bin.data)) == (("lab1", 5), "/my data")


@pytest.mark.parametrize("home", ["~", "$HOME", "${HOME}"])
def test_a_later_line_replaces_an_earlier_one_and_may_start_at_home(start, checkout, home):
    with (checkout / "configs" / "cluster.env").open("a") as file:
        file.write(f'MTDIST_NODE0_ADDRESS\t=\tlab1\nMTDIST_DATA="{home}/bin"\n')
    config = config_of(start("node0", HOME="/home/me"))
    assert (address(config).host, str(config.data_bin.data)) == ("lab1", "/home/me/bin")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"MTDIST_TOKEN=$(openssl rand -hex 32)", "line 1: no shell reads this file"),
        (b'MTDIST_TOKEN="${SECRET}"', "line 1: no shell reads this file"),
        (b"MTDIST_PORT=1\nMTDIST_NODE0_ADDRESS=lab1:5", "The port goes in MTDIST_PORT"),
        (b"MTDIST_PORT=1\nMTDIST_NODE0_ADDRESS=tcp://lab1", "an IP address alone"),
        ("# ours\r\nMTDIST_PORT=1".encode("utf-16"), "is UTF-16 text"),
    ],
)
def test_a_file_that_cannot_mean_what_it_says_is_refused(start, checkout, content, cause):
    (checkout / "configs" / "cluster.env").write_bytes(content)
    assert cause in start("node0").finish(2).stderr


@pytest.mark.parametrize("arguments", [(), ("node2",), ("--lr", "1")])
def test_a_wrong_or_missing_argument_prints_the_usage(start, arguments):
    assert "node0|node1 [CORPUS...] [mtdist train flags]" in start(*arguments).finish(2).stderr


@pytest.mark.parametrize("line", ["MTDIST_TOKN=s3cr3t", "MTDIST_TOKEN: s3cr3t", "s3cr3t"])
def test_a_mistyped_setting_is_refused_by_its_number_and_not_echoed(start, checkout, line):
    (checkout / "configs" / "cluster.env").write_text(f"# a comment\n{line}\n")
    result = start("node0").finish(2)
    assert "cluster.env, line 2: " in result.stderr
    assert "s3cr3t" not in result.output


@pytest.mark.parametrize(
    ("written", "env", "token"),
    [
        ("s3cr3t#$(x)= # ours", {}, "s3cr3t#$(x)="),
        ("'s3cr3t #1'  # ours", {"MTDIST_TOKEN": ""}, "s3cr3t #1"),
        ("s3cr3t", {"MTDIST_TOKEN": "other"}, "other"),
        ("\nMTDIST_TOKEN=s3cr3t", {}, "s3cr3t"),
        (" # to be set", {}, ""),
    ],
)
def test_the_files_token_reaches_mtdist_by_the_environment_alone(
    start, checkout, tmp_path, written, env, token
):
    with (checkout / "configs" / "cluster.env").open("a") as file:
        file.write(f"MTDIST_TOKEN={written}\r\n")
    with (checkout / ".venv" / "bin" / "mtdist").open("a") as program:
        program.write('printf %s "$MTDIST_TOKEN" >token\n')
    assert "s3cr3t" not in start("node0", **env).finish().output
    assert (tmp_path / "token").read_text() == token
