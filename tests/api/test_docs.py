"""Every example in the manual runs, its links lead somewhere, and its references are complete."""

import doctest
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from loopwright.cli import COMMANDS, main

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^```(python|pycon|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if FENCE.search(page.read_text("utf-8"))
]


def run_command(words):
    """Not those that install or test the project, or need a GPU. The demo has tests of its own, at small sizes."""
    if words[0] == "cc":
        subprocess.run(words, check=True)
        subprocess.run("./a.out", check=True)
    elif words[0] == "loopwright" and words[1] != "demo":
        assert main(words[1:]) == 0, words


@pytest.mark.filterwarnings("ignore::loopwright.AdaptationWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    """`python` blocks must not raise, and `pycon` blocks must also print what they show. A page shares its names."""
    for extra in re.findall(r"^import (onnx|torch)$", page.read_text("utf-8"), re.MULTILINE):
        pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for block in FENCE.finditer(text):
        line = text.count("\n", 0, block.start(2))
        if block[1] == "python":
            source = tmp_path / f"{page.stem}_{line}.py"  # A file, because @T.prim_func reads its function's source.
            source.write_text("\n" * line + block[2], "utf-8")
            exec(compile(source.read_text("utf-8"), source, "exec"), names)
        elif block[1] == "sh":
            for command in block[2].splitlines():
                run_command(shlex.split(command, comments=True))
        else:
            test = doctest.DocTestParser().get_doctest(block[2], names, page.name, str(page), line)
            assert runner.run(test, clear_globs=False).failed == 0
            names.update(test.globs)


def test_the_notebook_runs(tmp_path):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(ROOT / "docs/naive-to-fast.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 3


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_a_page_and_a_heading():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def test_the_page_of_commands_has_them_all():
    rows = re.findall(r"^\| `(\w+)", (ROOT / "docs/cli.md").read_text("utf-8").partition("\n## ")[0], re.MULTILINE)
    assert sorted(rows) == sorted(command.name for command in COMMANDS)


def test_the_paths_that_the_architecture_names_exist():
    paths = re.findall(r"`([\w/]+/(?:\w+\.\w+)?)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(paths) > 50
    assert not [path for path in paths if not (ROOT / path).exists()]


def test_the_reference_of_primitives_is_current():
    page = runpy.run_path(str(ROOT / "docs/make_primitives.py"))["make_page"]()
    assert (ROOT / "docs/primitives.md").read_text("utf-8") == page, "run `make docs`"


def test_the_example_of_an_own_primitive():
    output = subprocess.run(
        [sys.executable, ROOT / "examples/own_primitive.py"], capture_output=True, text=True, check=True
    ).stdout
    assert "sch.tile(rows=l1, columns=l2, height=4, width=v4 * 2)" in output and "split" not in output
    assert "agrees with NumPy" in output
