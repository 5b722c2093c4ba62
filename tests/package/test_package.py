"""Installing, importing, and what is said when the set-up is broken."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from pages import python_blocks

import normcupy as nc
from normcupy import __main__ as self_check
from normcupy._cuda import compile, driver
from normcupy._cuda.device import H100
from normcupy._cuda.plan import Kernel

pytestmark = pytest.mark.no_gpu
ROOT = Path(__file__).parents[2]

USE = """
import importlib.resources, sys, numpy, normcupy as nc
from normcupy._cuda import plan, source
from normcupy.compat import flaggems, flashinfer
assert nc.__file__.startswith(sys.argv[1]), nc.__file__
assert nc.rms_norm(numpy.full(4, 2.0), eps=0).tolist() == [1] * 4
assert (importlib.resources.files("normcupy") / "py.typed").is_file()
for kernel in sys.argv[2:]:
    assert "griddepcontrol" in source.join(plan.Kernel(kernel, ""))
assert not {"torch", "jax", "cupy", "cuda.bindings"} & set(sys.modules)
"""
BY_ENTRY_POINT = """
import sys, torch
assert "normcupy" not in sys.modules and "normcupy_inductor" in torch.compiler.list_backends()
f = torch.compile(lambda x: torch.rms_norm(x + x, [4], eps=0), backend="normcupy", fullgraph=True)
assert f(torch.ones(2, 4)).tolist() == [[1] * 4] * 2
"""
FROM_THE_INSTALL = """
import sys
ours = [module for name, module in sys.modules.items() if name.startswith("normcupy")]
assert ours and all(module.__file__.startswith(sys.argv[1]) for module in ours)
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_imports_no_framework_and_runs_the_readme_outside_the_checkout(tmp_path, route):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        ROOT / "normcupy", project / "normcupy", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if route == "wheel":
        run(sys.executable, "-m", "build", project)
        (requirement,) = (project / "dist").glob("*.whl")
    else:
        for command in (
            "init -q",
            "add .",
            "-c user.name=test -c user.email=test@localhost commit -qm test",
        ):
            run("git", *command.split(), cwd=project)
        requirement = f"normcupy[cuda13] @ git+file://localhost{project}"
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, requirement)
    kernels = [path.stem for path in (ROOT / "normcupy/kernels").glob("*/*.cu")]
    assert kernels
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(sys.executable, "-c", USE, site, *kernels, **outside)
    if route == "wheel":
        run(sys.executable, "-c", BY_ENTRY_POINT + FROM_THE_INSTALL, site, **outside)
        blocks = python_blocks(ROOT / "README.md")
        assert len(blocks) >= 2
        (tmp_path / "readme.py").write_text("\n".join([*blocks, FROM_THE_INSTALL]))
        run(sys.executable, "readme.py", site, **outside)


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(driver, "import_cupy", driver.import_cupy.__wrapped__)


def test_a_gpu_array_without_cupy_says_what_to_install(no_cupy):
    class OnGpu:
        def __dlpack__(self, **request):
            raise AssertionError("it must not be moved to the host")

        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(ImportError, match=r"pip install .*cuda12"):
        nc.rms_norm(OnGpu())


def test_the_self_check_says_what_to_install(no_cupy, monkeypatch, capsys):
    monkeypatch.setattr(self_check, "_has_driver", lambda: True)
    assert self_check.main() == 1
    assert "pip install" in capsys.readouterr().out


def test_the_self_check_notices_a_wrong_op(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "_has_driver", lambda: False)
    monkeypatch.setattr(nc, "layer_norm", nc.rms_norm)
    assert self_check.main() == 1
    assert capsys.readouterr().out.count("WRONG") == 1


def test_a_missing_nvrtc_says_what_to_install(monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so not found")

    cupy = SimpleNamespace(cuda=SimpleNamespace(nvrtc=SimpleNamespace(getVersion=missing)))
    monkeypatch.setattr(driver, "import_cupy", lambda: cupy)
    with pytest.raises(ImportError, match=r"NVRTC.*pip install"):
        compile._compile(Kernel("copy", ""), 0)


def test_a_cupy_that_fails_to_import_shows_the_cause(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart.so.12: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.raises(ImportError, match=r"(?s)CuPy is installed.*libcudart.so.12.*pip install"):
        driver.import_cupy.__wrapped__()


@pytest.mark.parametrize(("capability", "message"), [(103, "NVRTC 12.8.*10.3"), (90, "its own")])
def test_a_device_that_nvrtc_does_not_know_says_what_to_install(monkeypatch, capability, message):
    def fail(**_):
        raise RuntimeError("the compiler, in its own words")

    nvrtc = SimpleNamespace(getVersion=lambda: (12, 8), getSupportedArchs=lambda: (75, 90, 120))
    cupy = SimpleNamespace(cuda=SimpleNamespace(nvrtc=nvrtc), RawModule=fail)
    monkeypatch.setattr(compile, "stop_flushing", lambda: None)
    monkeypatch.setattr(driver, "import_cupy", lambda: cupy)
    monkeypatch.setattr(driver, "device_facts", lambda _: H100._replace(capability=capability))
    with pytest.raises(RuntimeError, match=message):
        compile._compile(Kernel("copy", ""), 0)
