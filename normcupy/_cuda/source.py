"""Joins a kernel's files into one string: CuPy's disk cache does not hash included files."""

import functools
import re
from collections.abc import Mapping
from importlib import resources

from normcupy._cuda.plan import Kernel

# CuPy adds --device-as-default-execution-space, which we need and NVRTC 12.8 refuses twice.
COMPILE_OPTIONS = ("--std=c++17", "--fmad=false", "--minimal", "--diag-suppress=177")
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)


@functools.cache
def _read(name: str) -> str:
    return resources.files("normcupy").joinpath("kernels", name).read_text(encoding="utf-8")


def join(kernel: Kernel, replaced: Mapping[str, str] | None = None) -> str:
    """Each file is included once. "plan.cuh" is the kernel's constants."""
    given = {"plan.cuh": kernel.constants, **(replaced or {})}
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = given[name] if name in given else _read(name)
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand(f"{kernel.name}.cu")
