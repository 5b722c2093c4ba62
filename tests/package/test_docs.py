"""The README, the docs, the examples and the notebook run as written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from backends import has_gpu
from pages import python_blocks

import normcupy as nc

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TOUR = ROOT / "examples/tour.ipynb"
# These use the GPU where there is one, so they belong to both kinds of run.
pytestmark = [pytest.mark.gpu] * has_gpu()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(block, namespace)


@pytest.mark.parametrize("page", [*PAGES, TOUR], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    text = page.read_text()
    if page is TOUR:
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_names_every_public_name():
    named = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert set(nc.__all__) - named == set()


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


def test_the_demos_model_is_the_same_function_in_plain_array_operations():
    from examples import train_characters as demo

    size, xp = demo.Size(width=32, heads=2, blocks=2, context=6, batch=3), demo.xp
    parameters = {n: p.astype("float64") for n, p in demo.initial_parameters(size, 11).items()}
    batch = xp.arange(21).reshape(3, 7) ** 2 % 11
    (value, ours), (expected, plain) = (
        nc.value_and_grad(demo.loss)(parameters, batch, size, ops)
        for ops in (demo.FUSED, demo.Plain())
    )
    assert float(value) == pytest.approx(float(expected), rel=1e-12)
    for name, gradient in plain.items():
        assert abs(ours[name] - gradient).max() < 1e-10 * abs(gradient).max(), name


def test_the_fused_model_example_prints_both_times_and_keeps_the_results():
    printed = subprocess.check_output(
        [sys.executable, "-m", "examples.fused_model"], cwd=ROOT, text=True
    )
    assert "RoPE" in printed  # the report
    assert re.search(r"[\d.]+ ms plain, and [\d.]+ ms fused", printed)
    plain, fused = map(float, re.findall(r"([\d.]+)%", printed)[-2:])
    assert 0 < fused < 1.1 * plain


@pytest.mark.parametrize("missing", [(), ("torch", "jax")], ids=["with all", "with no framework"])
def test_the_tour_runs_in_any_folder_with_each_cell_run_twice(monkeypatch, tmp_path, missing):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(TOUR, 4)
    nbformat.validate(notebook)
    sources = [f"import sys; sys.modules.update(dict.fromkeys({missing}))"]
    sources += [c.source for c in notebook.cells if c.cell_type == "code" for _ in range(2)]
    notebook.cells = [*map(nbformat.v4.new_code_cell, sources)]
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [each for cell in notebook.cells for each in cell.outputs]
    assert sum("image/png" in each.get("data", {}) for each in outputs) == 4 + 2 * has_gpu()
    printed = "".join(each.get("text", "") for each in outputs)
    assert ("No speed is shown" in printed) != has_gpu()
    assert ("written in place: True" in printed) != bool(missing)


def test_the_self_check():
    printed = subprocess.check_output([sys.executable, "-m", "normcupy"], cwd=ROOT, text=True)
    assert printed.count("  ok") == 10
    assert printed.count("GB/s") == 10 * has_gpu()
