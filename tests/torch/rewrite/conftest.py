import pytest
import torch
from backends import backend_named

from normcupy.torch._rewrite.graph import tensors
from normcupy.torch._rewrite.runtime import region_op


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    """So that small tensors take the paths of large ones."""
    monkeypatch.setattr(tensors, "_LARGE", 0)
    torch.compiler.reset()


@pytest.fixture
def emulated(monkeypatch):
    """Runs the regions of CPU tensors by their kernels."""
    emulator = backend_named("hopper").emulator

    def run(op, arrays, options):
        inputs = [arrays[name] for name in op.inputs]
        results = emulator.call(op, inputs, options, (), None)
        for name, result in zip(op.outputs, results, strict=True):
            arrays[name][...] = result

    monkeypatch.setattr(region_op.RegionOp, "run_on_host", run)
    return emulator
