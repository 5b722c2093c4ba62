"""Writing y, as it is or as FP8 values and scales."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from normcupy._dtypes import FP8_DTYPES, FP8_LARGEST, NUMPY_DTYPES
from normcupy._host.library import Array


def store_y(arrays: Mapping[str, Array], y: Array, leading: int, options: Any) -> None:
    if not getattr(options, "fp8", None):
        arrays["y"][...] = y
        return
    largest, block = np.float32(FP8_LARGEST[options.fp8]), options.fp8_block
    y = y.astype(np.float32)
    if "scale" in arrays:
        scale = arrays["scale"]
    elif options.fp8_scale is not None:
        scale = np.full((1,) * y.ndim, options.fp8_scale, np.float32)
    else:
        runs = y.reshape(*y.shape[:-1], -1, block) if block else y.reshape(*y.shape[:leading], -1)
        peak = np.fmax.reduce(np.abs(runs), axis=-1, initial=0)
        scale = np.where(peak == 0, 1, np.maximum(peak / largest, np.finfo(np.float32).tiny))
        scale = scale.reshape(arrays["found_scale"].shape)
    if "found_scale" in arrays:
        arrays["found_scale"][...] = scale
    if block and scale.shape[-1] != 1:
        scale = scale.repeat(block, axis=-1)
    values = np.clip(y * (1 / scale), -largest, largest)
    arrays["y"].view(NUMPY_DTYPES[FP8_DTYPES[options.fp8]])[...] = values
