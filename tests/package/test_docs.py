"""The README, the docs, the examples and the notebook run as written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from backends import has_gpu

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These use the GPU where there is one, so they belong to both kinds of run.
pytestmark = [pytest.mark.gpu] * has_gpu()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page):
    text, namespace = page.read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block if has_gpu() else block.replace("import cupy as", "import numpy as"), namespace)
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists()


def test_the_performance_page_shows_the_recorded_run():
    from benchmarks import report

    page = (ROOT / "docs/performance.md").read_text()
    assert (
        report.with_tables(page, json.loads((ROOT / "docs/performance.json").read_text())) == page
    )


@pytest.mark.parametrize(
    "command", ["train_characters --steps 80", "torch_training", "flax_training", "fused_block"]
)
def test_an_example_learns(command):
    printed = subprocess.check_output(
        [sys.executable, "-m", *f"examples.{command}".split()], cwd=ROOT, text=True
    )
    first, last = re.search(r"fell from ([\d.]+) to (\d+\.\d+)", printed).groups()
    assert float(last) < 0.6 * float(first)
    if has_gpu() and "train_characters" in command:
        assert "with CuPy" in printed


def test_the_notebook_runs_with_each_cell_run_twice(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    notebook.cells = [
        nbformat.v4.new_code_cell(c.source)
        for c in notebook.cells
        if c.cell_type == "code"
        for _ in range(2)
    ]
    nbclient.execute(notebook, cwd=ROOT / "examples")
    assert (
        sum("image/png" in o.get("data", {}) for cell in notebook.cells for o in cell.outputs) == 4
    )


def test_the_self_check():
    printed = subprocess.check_output([sys.executable, "-m", "normcupy"], cwd=ROOT, text=True)
    assert printed.count("  ok") == 10
    assert printed.count("GB/s") == 10 * has_gpu()
