"""Wrote the files beside it; see ../README.md. Its argument is `torch`, `jax` or `pickle`."""

import gzip
import io
import pickle
import sys
from pathlib import Path

import contents
import numpy as np

HERE = Path(__file__).parent


def make_torch_file():
    import torch

    class Program(torch.nn.Module):
        def forward(self, x):
            return contents.program(x, contents.FOR_TORCH)

    program = torch.export.export(Program(), (torch.ones(contents.SHAPE),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    torch.export.save(program, saved := io.BytesIO())
    (HERE / "quantized.pt2.gz").write_bytes(gzip.compress(saved.getvalue(), mtime=0))


def make_jax_file():
    """Rows this short need no scratch on any card."""
    import jax

    jax.config.update("jax_traceback_in_locations_limit", 0)  # locations hold this machine's paths
    allowed = [jax.export.DisabledSafetyCheck.custom_call("normcupy")]
    function = jax.jit(lambda x: contents.program(x, contents.FORMATS))
    export = jax.export.export(function, platforms=("cpu", "cuda"), disabled_checks=allowed)
    (HERE / "quantized.jax").write_bytes(export(np.ones(contents.SHAPE, "float32")).serialize())


def make_pickle():
    (HERE / "formats.pickle").write_bytes(pickle.dumps(contents.FORMATS))


if __name__ == "__main__":
    {"torch": make_torch_file, "jax": make_jax_file, "pickle": make_pickle}[sys.argv[1]]()
