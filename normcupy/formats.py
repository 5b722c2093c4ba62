"""The number formats that `quantize=` takes."""

import numbers
from dataclasses import dataclass
from typing import Any

from normcupy._dtypes import FP8_DTYPES

__all__ = ["FP8"]


@dataclass(frozen=True, eq=False)
class FP8:
    """Makes a row norm or gated op return `(values, scale)`, with y ≈ values * scale.

    Values saturate and keep NaN. They have the framework's FP8 dtype, or uint8 in CuPy.

    Args:
        format: "e4m3" (e4m3fn) or "e5m2".
        scale: A number or a float32 array to use as it is. Otherwise each row, or each block, gets
            its largest magnitude over the format's, or 1 if it is all zeros.
        block: How many adjacent columns share a scale. It must divide the row.
    """

    format: str = "e4m3"
    scale: Any = None
    block: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in FP8_DTYPES:
            raise ValueError(f"format is {self.format!r}; use 'e4m3' or 'e5m2'")
        if self.block is not None:
            if isinstance(self.block, bool) or not isinstance(self.block, numbers.Integral):
                raise TypeError(f"block must be an int, got {type(self.block).__name__}")
            if self.block < 1:
                raise ValueError(f"block must be at least 1, got {self.block}")


# Pickles name this module, and `torch.load`'s list of safe classes goes by that name.
FP8.__module__ = "normcupy._fp8"
