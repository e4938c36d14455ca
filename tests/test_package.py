"""These tests install mtdist as a user does, and run it away from the checkout."""

import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from mtdist import __version__
from tests.support.processes import ROOT
from tests.support.requirements import slow

CHECK = """
import importlib.metadata, pathlib, mtdist
folder = pathlib.Path(mtdist.__file__).parent
print(folder, (folder / "py.typed").exists())
print(mtdist.load_config("wmt-big", "slow-link", data=".").model.encoder.width)
print(*(file.name for file in importlib.metadata.files("mtdist") if "LICENSE" in file.name))
"""
SMALL_DEMO = """
import sys, mtdist.cli.main, mtdist.diagnostics.demo
mtdist.diagnostics.demo._SPLIT_SIZES.update(train=100, test=5)
sys.argv = ["mtdist", "demo"]
mtdist.cli.main.main()
"""


def read_demo_bleu(lines):
    return float(re.search(r"^ +node1/checkpoint_best.pt +(\S+)", "\n".join(lines), re.M)[1])


def copy_project(processes, folder):
    listing = processes.start("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").finish()
    for name in listing.stdout.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def build_requirement(kind, project, processes):
    """Return what pip is asked to install: an sdist, a wheel or a git URL."""
    if kind == "git":
        author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            processes.start("git", "-C", project, *command).finish()
        return f"git+file://{project}"
    processes.start(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", project).finish()
    (built,) = (project / "dist").iterdir()
    return built


def install_package(kind, processes):
    """Install the project into a new environment, and return its folder and its site-packages."""
    project = copy_project(processes, processes.folder / "project")
    home = processes.folder / "environment"
    venv.create(home)
    # The dependencies are borrowed from this environment, and its editable mtdist is not.
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (site / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    install = "-m pip install --no-deps --no-build-isolation --ignore-installed".split()
    requirement = build_requirement(kind, project, processes)
    processes.start(home / "bin/python", *install, requirement).finish()
    shutil.rmtree(project)
    return home, site


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["sdist", slow("wheel"), slow("git")])
def test_an_installed_package_is_whole_and_runs_a_small_demo(processes, kind):
    home, site = install_package(kind, processes)
    found = processes.start(home / "bin/python", "-c", CHECK).finish().stdout
    assert found.split() == [str(site / "mtdist"), "True", "1024", "LICENSE"]
    assert (
        processes.start(home / "bin/mtdist", "--version").finish().stdout.split()[1] == __version__
    )
    lines = processes.start(home / "bin/python", "-c", SMALL_DEMO).finish().stdout.splitlines()
    assert any("rank 1 joined from 127.0.0.1" in line for line in lines)
    assert 0 <= read_demo_bleu(lines) < 80


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_installed_packages_demo_learns(processes):
    home, _ = install_package("sdist", processes)
    lines = processes.start(home / "bin/mtdist", "demo").finish(seconds=500).stdout.splitlines()
    assert any("rank 1 joined from 127.0.0.1" in line for line in lines)
    assert read_demo_bleu(lines) >= 80
