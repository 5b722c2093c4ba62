"""The record of each family's options, after they have been checked.

Exported torch and JAX programs store these records as JSON, so a new field has a default, and
stored.py goes on reading one that is replaced.
"""

from typing import Any, Literal, NamedTuple, get_args

from normcupy._base.quantization import Quantization

Rounding = Literal["once", "stepwise"]
GatePosition = Literal["after", "before"]
Activation = Literal["silu", "relu", "gelu", "gelu_tanh"]
Packing = Literal["gate_up", "up_gate", "interleaved"]

PACKINGS: tuple[str, ...] = get_args(Packing)


class RowNormOptions(NamedTuple):
    centered: bool = False  # subtract the mean: LayerNorm, not RMSNorm
    axis: tuple[int, ...] = (-1,)
    eps: float = 1e-6
    weight_offset: float = 0.0
    stepwise: bool = False
    gate_first: bool = False
    dtype: str | None = None  # of y, or of dx in the backward pass
    quantization: Quantization | None = None
    dependent_launch: bool = True  # programmatic dependent launch (PDL), where the GPU has it
    batch: int = 0  # leading axes that vmap has added to every array
    # This normalises x + residual before it is rounded to be stored. The backward pass has only the
    # stored sum, so this is for in-place calls, which have no gradient.
    unrounded_sum: bool = False
    activation: str | None = None

    def is_trailing(self, ndim: int) -> bool:
        """Whether the normalised axes are the last of an x of this rank."""
        rank = ndim - self.batch
        return min(axis % rank for axis in self.axis) == rank - len(self.axis)


class GroupNormOptions(NamedTuple):
    groups: int = 1
    eps: float = 1e-5
    activation: str | None = None
    channel_axis: int = 1
    dtype: str | None = None
    dependent_launch: bool = True
    batch: int = 0

    @property
    def sample_axes(self) -> int:
        """How many leading axes count samples. If `channel_axis` is 0, x has none of its own."""
        return self.batch + (self.channel_axis != 0)


class GatedOptions(NamedTuple):
    activation: str = "silu"
    packing: str = "gate_up"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    quantization: Quantization | None = None
    dependent_launch: bool = True
    batch: int = 0


class QuantizeOptions(NamedTuple):
    quantization: Quantization | None = None
    dependent_launch: bool = True
    batch: int = 0


class FusedOptions(NamedTuple):
    formula: str = ""  # in the format of _formula/text.py
    numbers: tuple[float, ...] = ()
    axis: tuple[int, ...] = (-1,)  # counted from the last
    dependent_launch: bool = True
    batch: int = 0


def unpack(packed: Any, packing: str) -> tuple[Any, Any]:
    """Gives views of the gate and of up in an array whose last axis holds both."""
    if packing == "interleaved":
        return packed[..., 0::2], packed[..., 1::2]
    half = packed.shape[-1] // 2
    first, second = packed[..., :half], packed[..., half:]
    return (first, second) if packing == "gate_up" else (second, first)
