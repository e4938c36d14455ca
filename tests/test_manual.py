"""These tests check that the manual is short and agrees with the code."""

import os
import re
import sys
from itertools import islice
from pathlib import Path

import pytest

from mtdist import ConfigError, load_config
from mtdist.config.parsing.yaml_files import find_recipes
from mtdist.text.lines import read_lines
from scripts import options_page
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_tutorial_runs_at_a_small_size(processes, test_data, tmp_path):
    download, *steps = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    assert download.startswith("git clone")
    raw = tmp_path / download.split()[-1] / "data/task1/raw"
    raw.mkdir(parents=True)
    for file in (test_data / "multi30k/raw").iterdir():
        lines = islice(read_lines(file), 200 if file.name.startswith("train") else 10)
        (raw / file.name).write_text("\n".join(lines))
    script = "".join(steps).replace("-t de\n", "-t de --max-update 2 --max-target-positions 60\n")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = processes.start("bash", "-euo", "pipefail", "-c", script, env={"PATH": path})
    output = result.finish().stdout
    assert re.search(r"^[^|]*😀$", output, re.MULTILINE)
    assert re.search(r"en-de: 10 lines\n.*BLEU.*\n +checkpoints/checkpoint_best.pt +\d", output)
    assert all((tmp_path / name).stat().st_size for name in ("run.png", "en-de/model.bin"))


def test_the_options_page_is_current():
    assert options_page.PAGE.read_text() == options_page.page(), "run scripts/options_page.py"


def test_the_manual_stays_under_13000_words():
    """Words are counted as `wc -w` counts them. The generated options page does not count."""
    words = {page.name: len(page.read_text().split()) for page in PAGES}
    del words["options.md"]
    assert sum(words.values()) < 13_000, words


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/([^)#]+)", (ROOT / "README.md").read_text())
    assert set(linked) == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(((?!http)[^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_pages_for_contributors_name_files_that_exist(name):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / name).read_text())
    assert paths
    assert [
        p for p in paths if not any((top / p).exists() for top in (ROOT, ROOT / "mtdist"))
    ] == []


def test_troubleshooting_quotes_messages_that_exist():
    source = "".join(path.read_text() for path in (ROOT / "mtdist").rglob("*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # strings that go on in the next line
    quotes = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    pieces = [piece.strip() for quote in quotes for piece in quote.split("…")]
    assert len(pieces) > 30
    assert [piece for piece in pieces if piece not in source] == []


@pytest.mark.parametrize("name", ["multi30k", "iwslt14", "wmt-base", "wmt-big", "slow-link"])
def test_a_recipe_loads_by_name_and_says_where_its_score_is_from(name, caplog):
    config = load_config(name, data=".")
    assert (
        config == load_config(ROOT / "configs" / f"{name}.yaml", data=".") != load_config(data=".")
    )
    assert not caplog.messages
    assert not config.optimization.schedule.unused_flags
    assert re.search(
        r"# Score: +(not reproduced|reproduced here)", find_recipes()[name].read_text()
    )


def test_a_misspelled_recipe_gets_the_list():
    with pytest.raises(ConfigError, match="The recipes are iwslt14, multi30k, "):
        load_config("multi30", data=".")
