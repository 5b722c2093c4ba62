"""What a notebook or an editor shows of the package: its names and their examples."""

import doctest
import importlib
import inspect
import sys

import pytest

import normcupy as nc

pytestmark = pytest.mark.no_gpu
MODULES = ["", ".math", ".nn", ".torch", ".flax", ".flax.linen"]


@pytest.mark.parametrize("module", [f"normcupy{each}" for each in MODULES])
def test_each_public_docstring_has_an_example_that_runs_as_it_stands(module):
    module, lacking, runner = (
        importlib.import_module(module),
        [],
        doctest.DocTestRunner(verbose=False),
    )
    for name in module.__all__:
        public = getattr(module, name)
        if not inspect.ismodule(public):
            example = doctest.DocTestParser().get_doctest(public.__doc__ or "", {}, name, None, 0)
            lacking += [] if runner.run(example).attempted else [name]
    assert (lacking, runner.failures) == ([], 0)


def test_dir_lists_the_submodules_whose_framework_is_installed(monkeypatch):
    assert {"compat", "flax", "jax", "torch", *nc.__all__} <= set(dir(nc))
    monkeypatch.delattr(nc, "flax", raising=False)
    monkeypatch.setitem(sys.modules, "flax", None)
    assert "flax" not in dir(nc)
