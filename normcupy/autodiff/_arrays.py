"""What the layer asks of a plain array, whether NumPy's or CuPy's."""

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
    """`device` is a NumPy or CuPy array's. An array that is there already is not copied."""
    if isinstance(device, str):
        return array if array_module(array) is np else array.get()
    with device:
        return sys.modules["cupy"].asarray(array)


def is_plain_array(value: Any) -> bool:
    return isinstance(value, np.generic | array_module(value).ndarray)


def is_mutable_array(value: Any) -> bool:
    """NumPy's scalars are not."""
    return isinstance(value, array_module(value).ndarray)


def copied(value: Any) -> Any:
    return value.copy("K") if is_mutable_array(value) else value


def wide(value: Any) -> Any:
    """16-bit floats are summed and differentiated in float32."""
    is_narrow = is_plain_array(value) and value.dtype.itemsize < 4
    return value.astype(np.float32) if is_narrow else value


def owner(array: Any) -> int:
    """The same for all views of one array."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return id(array)


def overlap(a: Any, b: Any) -> bool:
    xp = array_module(a)
    if not (isinstance(a, xp.ndarray) and isinstance(b, xp.ndarray)):
        return False
    return bool(xp.may_share_memory(a, b) and xp.shares_memory(a, b))


def same_bits(a: Any, b: Any) -> bool | None:
    """On a GPU this waits for the answer. It is None during a graph's capture, which cannot
    wait, and for dtypes that are not plain bits."""
    xp = array_module(a)
    if a.itemsize not in (1, 2, 4, 8) or a.dtype.hasobject:
        return None
    if xp is not np and xp.cuda.get_current_stream().is_capturing():
        return None
    bits = f"u{a.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())
