"""What pyproject.toml allows is what the code needs. lowest.py runs this on the oldest versions."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.no_gpu


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_each_cuda_extra_allows_the_bindings_that_pypis_torch_needs(extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (bindings,) = (r for r in map(Requirement, extras[extra]) if r.name == "cuda-bindings")
    assert "13.0.3" in bindings.specifier


def test_the_bindings_have_every_driver_name_that_we_use():
    driver = pytest.importorskip("cuda.bindings.driver", reason="needs the cuda12 or cuda13 extra")
    source = "".join(path.read_text() for path in (ROOT / "normcupy").rglob("*.py"))
    names = set(re.findall(r"\.(cu[A-Z]\w+|CU[a-z]\w+)", source))
    assert "cuInit" in names
    assert {name for name in names if not hasattr(driver, name)} == set()


def test_the_readmes_install_lines_name_extras_that_exist():
    """pip only warns of one that does not."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = re.findall(r'pip install "(?:\.|normcupy)\[(.*?)\]', (ROOT / "README.md").read_text())
    assert {"cuda13"} < set(",".join(lists).split(",")) <= set(project["optional-dependencies"])
