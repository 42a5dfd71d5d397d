"""The manual's examples.

A page's `console` and `python` blocks are run, in order, in a folder that starts with a small scan and its truth.
Its `sh` blocks, which need the reader's own data or much time, are parsed by the real command line but not run.
"""

import glob
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
from ball_scan import petgan
from siemens_scan import CORRECTED, Sampling, write_sinogram

from petgan.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
CLI = typer.main.get_command(app)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page):
    found = FENCE.findall(page.read_text(encoding="utf-8"))
    return [(kind, re.sub(rf"(?m)^{indent}", "", text)) for indent, kind, text in found]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def commands(block, prompt):
    lines = re.findall(rf"(?m)^{re.escape(prompt)}(.*)", block.replace("\\\n", " "))
    return [shlex.split(line, comments=True) for line in lines]


def flags(command):
    own = {flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts}
    return own.union(*map(flags, getattr(command, "commands", {}).values()))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """`scan.s`, `scan.s.hdr` and `truth.nii.gz`: seven planes of a brain, as a corrected Siemens stack."""
    made, folder = tmp_path_factory.mktemp("made"), tmp_path_factory.mktemp("inputs")
    petgan("simulate", "brain", "-o", made, "--scanner", "mct", "--planes", 7, "--bins", 160, "--bin-size", 2)
    data = np.fromfile(made / "sinogram.s", "<f4").reshape(7, 168, 160)
    sampling = Sampling(rings=4, span=7, reach=3, views=168, bins=160, bin_mm=2, stack=True)
    write_sinogram(folder / "scan.s", sampling, data, keys=CORRECTED)
    shutil.copy(made / "truth.nii.gz", folder)
    return folder


@each_page
def test_examples_work(page, inputs, tmp_path, monkeypatch):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PETGAN_CACHE", str(tmp_path / "cache"))
    namespace = {}
    for kind, block in blocks(page):
        if kind == "console":
            for program, *words in commands(block, "$ "):
                assert program == "petgan", f"only petgan can be run: {program}"
                done = petgan(*(name for word in words for name in sorted(glob.glob(word)) or [word]))  # noqa: PTH207
                assert done.exit_code == 0, f"petgan {shlex.join(words)}\n{done.output}"
        elif kind in ("python", "py"):
            code = compile(block, page.name, "exec")
            if kind == "python":
                exec(code, namespace)
        elif kind == "sh":
            for words in commands(block, "petgan "):
                command = CLI
                while words and words[0] in getattr(command, "commands", ()):
                    command = command.commands[words.pop(0)]
                if not {"--help", "--version"} & set(words):
                    assert not hasattr(command, "commands"), f"no such command: {words}"
                    command.make_context("petgan", words)


@each_page
def test_options_in_the_text_exist(page):
    spans = [span for span in re.findall(r"`([^`]+)`", prose(page)) if span.startswith(("--", "petgan "))]
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", " ".join(spans))) - flags(CLI) - {"--help"} == set()


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", prose(linked))
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target
