"""Compiles a kernel with NVRTC, which needs no GPU."""

import functools
import io
import re
from unittest import mock

import pytest

from normcupy._cuda import source
from normcupy._cuda.compile import stop_flushing

compiler = pytest.importorskip("cupy.cuda.compiler", reason="needs the cuda12 or cuda13 extra")


@functools.cache
def compiled(kernel, capability, ours=source.COMPILE_OPTIONS):
    """The PTX, and what ptxas said. CuPy's compiler adds options of its own to ours."""
    options, log = (*ours, "-ftz=true", "--ptxas-options=-v"), io.StringIO()
    stop_flushing()
    # This one step of CuPy's asks the driver for a device.
    target = f"-arch=sm_{capability}", "ptx"
    with mock.patch.object(compiler, "_get_arch_for_options_for_nvrtc", return_value=target):
        ptx, _ = compiler.compile_using_nvrtc(
            source.join(kernel), options, str(capability), log_stream=log, cache_in_memory=True
        )
    assert "warning" not in log.getvalue(), log.getvalue()
    return ptx.decode(), log.getvalue()


def figure(pattern, text):
    return int((re.findall(pattern, text) or [0])[0])
