"""How a result is quantised. Exported programs store this record."""

from typing import NamedTuple


class Quantization(NamedTuple):
    """How a result is quantised: a class of formats.py, without its array."""

    values: str = "e4m3"  # a key of VALUE_DTYPES
    scales: str = "float32"  # a key of SCALE_DTYPES
    block: int | None = None
    power_of_two: bool = False
    row_multiple: int = 1
    swizzle: bool = False
    number: float | None = None  # the scale, or NVFP4's global scale, if it was given as a number

    @property
    def per_byte(self) -> int:
        """How many columns share an element of the values."""
        return 2 if self.values == "e2m1" else 1

    @property
    def factor(self) -> float:
        """The scale or global scale, where no array gives one."""
        return 1.0 if self.number is None else self.number

    def finds_scales(self, has_array: bool) -> bool:
        """Whether the scales come from the largest magnitudes. `has_array` says whether the caller
        gave an array of scales."""
        return self.scales != "float32" or not (has_array or self.number is not None)
