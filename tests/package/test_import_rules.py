"""The import contracts in pyproject.toml notice a cycle, even one closed inside a function."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("importlinter")
pytestmark = pytest.mark.no_gpu
ROOT = Path(__file__).parents[2]
LINT = "from importlinter.cli import lint_imports_command as lint; lint()"


@pytest.mark.parametrize(
    ("importer", "imported", "contract"),
    [
        ("torch/gradients.py", "dispatch", "none imports the entry point"),
        ("registry.py", "numpy", "none imports the entry point"),
        ("torch/storage.py", "torch.adapter", "no import cycle"),
        ("torch/runner.py", "torch.eager", "no import cycle"),
        ("jax/request.py", "jax", "a package's __init__.py"),
    ],
)
def test_a_planted_cycle_breaks_a_contract(tmp_path, importer, imported, contract):
    shutil.copytree(
        ROOT / "normcupy", tmp_path / "normcupy", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "normcupy/_frameworks" / importer).open("a") as file:
        file.write(f"def planted():\n    import normcupy._frameworks.{imported}\n")
    done = subprocess.run(
        [sys.executable, "-c", LINT], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert f"{contract} BROKEN" in " ".join(done.stdout.split()), done.stdout + done.stderr
