"""Plans the FP8 output of include/store.cuh."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from normcupy._dtypes import FP8_DTYPES
from normcupy.kernels._builder import Constants
from normcupy.kernels._view import BufferView


def fp8_output(views: dict[str, BufferView], options: Any) -> Constants:
    """Gives y its FP8 dtype, since CuPy holds it as uint8, and says where its scale comes from."""
    scaling = "none"
    if options.fp8:
        views["y"] = replace(views["y"], dtype=FP8_DTYPES[options.fp8])
        if "scale" in views:
            scaling = "array"
        elif options.fp8_scale is not None:
            scaling = "number"
        else:
            scaling = "block" if options.fp8_block else "row"
    columns = options.fp8_block or views["x"].shape[-1]
    return {"SCALING": f"Scaling::{scaling}", "SCALE_COLUMNS": columns}


def blocks_as_rows(views: Mapping[str, BufferView], block: int) -> dict[str, BufferView]:
    """Cuts y's last axis into FP8 blocks, so that a scale for each becomes one for each row."""
    cut, count = {}, views["y"].shape[-1] // block
    for name, view in views.items():
        *leading, length = view.shape
        *strides, step = view.strides
        each = max(length // count, 1)
        cut[name] = view.restrided((*leading, length // each, each), (*strides, step * each, step))
    return cut
