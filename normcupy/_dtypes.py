"""Dtypes by name, the one spelling that every framework can be mapped to."""

from typing import Any

import ml_dtypes
import numpy as np

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FP8_DTYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
FP8_LARGEST = {"e4m3": 448.0, "e5m2": 57344.0}

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
    **{name: np.dtype(name) for name in INTEGERS},
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY_DTYPES.items()}
_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy, CuPy, JAX or torch dtype."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    resolved = np.dtype(dtype)
    return _NAMES.get(resolved) or resolved.name


def arithmetic_dtype(*dtypes: str) -> str:
    """What a call on arrays of these dtypes computes in."""
    return "float64" if "float64" in dtypes else "float32"


def narrower(source: str, result: str) -> str:
    """The dtype that stepwise rounding gives the normalised value."""
    return source if ITEMSIZE[source] < ITEMSIZE[result] else result
