"""Runs a few tests on the lowest versions that pyproject.toml allows: `make test-lowest`.

They go in an environment of their own, which takes all else from this one. PYTHONPATH would not
do, since CuPy looks for NVRTC only in site-packages.
"""

import os
import site
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
# A file, and which of its tests.
SUBSET = {
    "package/test_requirements.py": "",
    "frameworks/test_dlpack.py": "",
    "ops/test_errors.py": "not hopper",
    "ops/quantization/test_fp8.py": "numpy",
    "autodiff/test_grad.py": "numpy",
    "compat/test_wrappers.py": "cpu and not compiled",
    "stored/test_format1.py": "not need",
    "kernels/test_nvrtc.py": "matches_its_plan and (75 or 90) and (fp8 or gated or huge)",
}


def lower_bounds(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(
        Requirement, project["dependencies"] + project["optional-dependencies"][extra]
    )
    return {
        r.name: next(s.version for s in r.specifier if s.operator == ">=") for r in requirements
    }


def install_and_test(extra):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
        python = Path(paths["scripts"], "python")
        pins = [f"{name}=={version}" for name, version in lower_bounds(extra).items()]
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", *pins], check=True)
        Path(paths["purelib"], "outer.pth").write_text("\n".join(site.getsitepackages()))
        command = [python, "-m", "tests.lowest", extra, "--installed"]
        return subprocess.run(command, cwd=ROOT).returncode


def check_what_was_loaded(extra):
    for name, version in lower_bounds(extra).items():
        assert Version(metadata.version(name)) == Version(version), name
    modules = ("numpy", "ml_dtypes", "cupy", "cuda.bindings.driver")
    loaded = {sys.modules[name].__file__ for name in modules}
    mapped = Path("/proc/self/maps").read_text().splitlines()
    nvrtc = {line.split(maxsplit=5)[5] for line in mapped if f"libnvrtc.so.{extra[-2:]}" in line}
    assert nvrtc, "no test loaded NVRTC"
    for path in loaded | nvrtc:
        assert Path(path).resolve().is_relative_to(os.path.realpath(sys.prefix)), path


def test(extra):
    names = {Path(file).name: which for file, which in SUBSET.items()}
    chosen = " or ".join(f"({name} and ({which or name}))" for name, which in names.items())
    files = [str(ROOT / "tests" / file) for file in SUBSET]
    status = pytest.main([*files, "-q", "-m", "not gpu", "-k", chosen])
    check_what_was_loaded(extra)
    return status


if __name__ == "__main__":
    sys.exit((test if "--installed" in sys.argv else install_and_test)(sys.argv[1]))
