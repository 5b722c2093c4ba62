"""Reports the set-up, checks each op against float64, and times it on the GPU if there is one."""

import argparse
import ctypes
import functools
import math
import platform
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

import normcupy as nc
from normcupy._base.dtypes import NUMPY_DTYPES
from normcupy._cuda import driver

_BOUNDS = {"bfloat16": 4e-3, "float16": 6e-4, "float32": 1e-5}
_PACKAGES = ("numpy", "ml_dtypes", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings", "torch", "jax")
_erf = np.vectorize(math.erf)


def _rms(x: Any) -> Any:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def _layer(x: Any) -> Any:
    return _rms(x - x.mean(-1, keepdims=True))


def _turned(x: Any) -> Any:
    a, b = np.split(x, 2, -1)
    return np.concatenate([-b, a], -1)


# Each entry holds an op of two arrays, its float64 formula, and how many arrays' worth of bytes it
# moves.
_OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any], int]] = {
    "rms_norm": (lambda x, z: nc.rms_norm(x, z[0], eps=1e-5), lambda x, z: _rms(x) * z[0], 2),
    "layer_norm": (lambda x, z: nc.layer_norm(x, z[0]), lambda x, z: _layer(x) * z[0], 2),
    "add_rms_norm": (lambda x, z: nc.add_rms_norm(x, z, eps=1e-5)[0], lambda x, z: _rms(x + z), 4),
    "add_layer_norm": (lambda x, z: nc.add_layer_norm(x, z)[0], lambda x, z: _layer(x + z), 4),
    "l2_norm": (lambda x, z: nc.l2_norm(x, eps=1e-5 * 1024), lambda x, z: _rms(x) / 32, 2),
    "rope": (lambda x, z: nc.rope(x, z[0], z[1]), lambda x, z: x * z[0] + _turned(x) * z[1], 2),
    "group_norm": (
        lambda x, z: nc.group_norm(x.reshape(8, 128, -1), 32).reshape(x.shape),
        lambda x, z: _layer(x.reshape(8 * 32, -1)).reshape(x.shape),
        2,
    ),
    "geglu": (
        functools.partial(nc.geglu, approximate="none"),
        lambda x, z: x * (1 + _erf(x / 2**0.5)) / 2 * z,
        3,
    ),
    "swiglu": (nc.swiglu, lambda x, z: x / (1 + np.exp(-x)) * z, 3),
    "reglu": (nc.reglu, lambda x, z: np.maximum(x, 0) * z, 3),
}


def _installed() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _has_driver() -> bool:
    try:
        return not ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuInit(
            0
        )
    except OSError:
        return False


def _error(xp: Any, name: str, dtype: str) -> float:
    """Gives the larger of two relative errors: y's, and the gradient's along a random direction."""
    op, formula, _ = _OPS[name]
    x, z, dy, direction = np.random.default_rng(0).normal(size=(4, 8, 1024))
    x, z, dy = (array.astype(NUMPY_DTYPES[dtype]) for array in (x, z, dy))
    y, pullback = nc.vjp(lambda x: op(x, xp.asarray(z)), xp.asarray(x))
    (dx,) = pullback(xp.asarray(dy))
    y, dx, x, z, dy = (
        np.array(getattr(a, "get", lambda a=a: a)(), float) for a in (y, dx, x, z, dy)
    )

    expected, step = formula(x, z), 1e-7 * direction
    slope = ((formula(x + step, z) - formula(x - step, z)) * dy).sum() / 2e-7
    gradient_error = abs((dx * direction).sum() - slope) / (np.linalg.norm(dx) * 3)
    return float(np.max([np.linalg.norm(y - expected) / np.linalg.norm(expected), gradient_error]))


def _gigabytes_a_second(cupy: Any, name: str) -> float:
    op, _, arrays = _OPS[name]
    # cupy.random would need cuRAND, which nothing else of ours does.
    x, z = cupy.sin(cupy.arange(1 << 26)).astype("float16").reshape(2, 8192, 4096)
    start, end, calls = cupy.cuda.Event(), cupy.cuda.Event(), 20
    op(x, z)
    start.record()
    for _ in range(calls):
        op(x, z)
    end.record()
    end.synchronize()
    return arrays * x.nbytes * calls / cupy.cuda.get_elapsed_time(start, end) / 1e6


def main() -> int:
    installed = _installed()
    print(f"normcupy {nc.__version__} on Python {platform.python_version()}")
    print(", ".join(f"{name} {version}" for name, version in installed.items()))
    if sum(name.startswith("cupy") for name in installed) > 1:
        print(f"Two CuPy packages clash. Uninstall both; then, {driver.INSTALL_ADVICE}.")
        return 1

    xp: Any = np
    try:
        if _has_driver():
            xp, device = driver.import_cupy(), driver.device_facts(0)
            cuda = xp.cuda.runtime.driverGetVersion()
            print(f"{device.name}, compute capability {device.capability / 10}", end=", ")
            print(f"driver for CUDA {cuda // 1000}.{cuda % 1000 // 10}")
        else:
            print("No NVIDIA GPU or driver was found, so this checks the NumPy back end.")
        print(f"\n{'error against float64':22}" + "".join(f"{dtype:>10}" for dtype in _BOUNDS))
        failures = 0
        for name in _OPS:
            errors = {dtype: _error(xp, name, dtype) for dtype in _BOUNDS}
            wrong = not all(errors[dtype] <= bound for dtype, bound in _BOUNDS.items())
            failures += wrong
            speed = "" if xp is np else f"{_gigabytes_a_second(xp, name):8.0f} GB/s"
            figures = "".join(f"{error:10.1e}" for error in errors.values())
            print(f"{name:22}{figures}  {'WRONG' if wrong else 'ok'}{speed}")
    except (ImportError, OSError, RuntimeError) as error:
        print(f"The GPU cannot be used: {error}")
        return 1
    return 1 if failures else 0


if __name__ == "__main__":
    argparse.ArgumentParser("python -m normcupy", description=__doc__).parse_args()
    sys.exit(main())
