"""The ops: what they accept, what they return and what their backward passes need."""

from normcupy._ops.base import Op
from normcupy._ops.fused import FUSED, FUSED_BACKWARD
from normcupy._ops.gated import GATED, GATED_BACKWARD
from normcupy._ops.group_norm import GROUP_NORM, GROUP_NORM_BACKWARD
from normcupy._ops.linear import LINEAR
from normcupy._ops.quantization.op import QUANTIZE
from normcupy._ops.rope import ROPE, ROPE_BACKWARD
from normcupy._ops.row_norm import ROW_NORM, ROW_NORM_BACKWARD

__all__ = [
    "FUSED",
    "FUSED_BACKWARD",
    "GATED",
    "GATED_BACKWARD",
    "GROUP_NORM",
    "GROUP_NORM_BACKWARD",
    "LINEAR",
    "OPS",
    "QUANTIZE",
    "ROPE",
    "ROPE_BACKWARD",
    "ROW_NORM",
    "ROW_NORM_BACKWARD",
]

OPS: dict[str, Op] = {
    op.name: op
    for op in (
        ROW_NORM,
        ROW_NORM_BACKWARD,
        GROUP_NORM,
        GROUP_NORM_BACKWARD,
        GATED,
        GATED_BACKWARD,
        QUANTIZE,
        FUSED,
        FUSED_BACKWARD,
        ROPE,
        ROPE_BACKWARD,
        LINEAR,
    )
}
