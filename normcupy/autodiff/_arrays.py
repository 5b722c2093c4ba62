"""Helpers for plain arrays, whether NumPy's or CuPy's."""

import sys
from typing import Any

import numpy as np


def array_module(*arrays: Any) -> Any:
    cupy = sys.modules.get("cupy")
    if cupy:
        for array in arrays:
            if isinstance(array, cupy.ndarray):
                return cupy
    return np


def on_device(array: Any, device: Any) -> Any:
    """Moves an array to `device`, a NumPy or CuPy array's. One that is there already is not
    copied."""
    if isinstance(device, str):
        return array if array_module(array) is np else array.get()
    with device:
        return sys.modules["cupy"].asarray(array)


def is_plain_array(value: Any) -> bool:
    return isinstance(value, np.generic | array_module(value).ndarray)


def is_mutable_array(value: Any) -> bool:
    """Whether it is an ndarray. NumPy's scalars are immutable, and do not count."""
    return isinstance(value, array_module(value).ndarray)


def is_writable(array: Any) -> bool:
    """Whether the array can be written. CuPy has no flag for that, so a broadcast shows only in the
    strides."""
    is_broadcast = any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True))
    return not is_broadcast and getattr(array.flags, "writeable", True)


def is_capturing(array: Any) -> bool:
    xp = array_module(array)
    return xp is not np and bool(xp.cuda.get_current_stream().is_capturing())


def copied(value: Any) -> Any:
    if array_module(value) is np:
        return value.copy("K") if isinstance(value, np.ndarray) else value
    with value.device:  # CuPy copies to the current device
        return value.copy("K")


def wide(value: Any) -> Any:
    """Widens 16-bit floats to float32, in which they are summed and differentiated."""
    is_narrow = is_plain_array(value) and value.dtype.itemsize < 4
    return value.astype(np.float32) if is_narrow else value


def accumulator(array: Any) -> Any:
    """Gives the dtype to sum in. NumPy adds along an outer axis one by one, which loses digits."""
    return np.float64 if array_module(array) is np else None


def owner(array: Any) -> int:
    """Gives an id that is the same for all views of one array."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return id(array)


def overlap(a: Any, b: Any) -> bool:
    xp = array_module(a)
    if not (isinstance(a, xp.ndarray) and isinstance(b, xp.ndarray)):
        return False
    return bool(xp.may_share_memory(a, b) and xp.shares_memory(a, b))


def as_bits(array: Any) -> Any:
    """Views the array as integers, among which a NaN equals itself."""
    if array.dtype.kind == "c":
        array = array_module(array).stack((array.real, array.imag))
    return array.view(f"u{array.itemsize}")


def same_bits(a: Any, b: Any) -> bool | None:
    """Whether two arrays hold the same bits. On a GPU this waits for the answer. It gives None
    during a graph's capture, which cannot wait."""
    if is_capturing(a):
        return None
    if a.real.itemsize not in (1, 2, 4, 8) or a.dtype.hasobject:
        return bool(a.tobytes() == b.tobytes() or (a == b).all())  # Padding may differ.
    return bool((as_bits(a) == as_bits(b)).all())
