"""The row norm call that most of FlashInfer's norms share."""

from typing import Any

from normcupy._frameworks.dispatch import call
from normcupy._ops import ROW_NORM
from normcupy._ops.options import Activation
from normcupy._quantizing import call_quantized
from normcupy.compat.flashinfer._arrays import uses_pdl
from normcupy.formats import Format


def row_norm(
    input: Any,
    weight: Any,
    eps: float,
    out: Any,
    enable_pdl: bool | None,
    *,
    residual: Any = None,
    bias: Any = None,
    weight_offset: float = 0.0,
    centered: bool = False,
    activation: Activation | None = None,
    quantize: Format | None = None,
    block_scale: Any = None,
) -> Any:
    """Runs a row norm. A residual is overwritten with the sum, which is normalised before it is
    rounded."""
    run = call if quantize is None else call_quantized
    allocates = out is None and residual is None and block_scale is None
    return run(
        ROW_NORM,
        (input, residual, weight, bias, None, quantize),
        None if allocates else (out, residual, block_scale),
        (),
        eps=eps,
        weight_offset=weight_offset,
        activation=activation,
        centered=centered,
        dependent_launch=uses_pdl(enable_pdl),
        unrounded_sum=residual is not None,
    )[0]
