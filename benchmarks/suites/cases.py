"""The shapes at which each suite times the ops."""

import math
from typing import NamedTuple

import torch

from benchmarks.suites.ops import FORMATS, OPS


class Case(NamedTuple):
    op: str
    shape: str
    dtype: str = "bfloat16"

    def __str__(self):
        return " ".join(self)

    @property
    def sizes(self):
        return tuple(map(int, self.shape.split("x")))

    @property
    def input_bytes(self):
        return math.prod(self.sizes) * getattr(torch, self.dtype).itemsize

    def tensors(self, device="cuda"):
        """Random arguments for the op."""
        op, dtype = OPS[self.op], getattr(torch, self.dtype)
        x, *others = (torch.randn(s, device=device, dtype=dtype) for s in op.shapes(self.sizes))
        return [op.layout(x), *others, *(each.to(device) for each in op.indices(self.sizes))]


def rows_of(op, widths, dtype="bfloat16"):
    """About 128 MB of each width."""
    elements = (1 << 27) // getattr(torch, dtype).itemsize
    return [Case(op, f"{elements // width // 8 * 8}x{width}", dtype) for width in widths]


def shapes_of(op, *shapes):
    return [Case(op, shape) for shape in shapes]


DIFFUSION = (
    "2x320x128x128",
    "2x960x64x64",
    "2x1280x32x32",
    "2x2560x8x8",
    "1x512x128x128",
    "1x256x512x512",
)
IMAGES = ("8x320x64x64", "2x640x64x64", "8x1280x16x16", "32x256x56x56", "1x128x1024x1024")
SOFTMAX_WIDTHS = (128, 1024, 4096, 16384, 50257, 131072, 262144)
# These are the sizes of decoding, which has no backward pass.
FORWARD_ONLY = [
    *shapes_of("rms", "256x4096", "32x4096", "1x4096"),
    Case("add_rms", "32x4096"),
    Case("geglu", "32x28672"),
]
SUITES = {
    "ops": [
        *shapes_of("rms", "32768x1024", "16384x4096", "16384x5120", "8192x8192", "4096x16384"),
        *shapes_of("rms", "524288x128", "512x131072", "16384x4095", "2048x4096"),
        Case("rms", "8192x4096", "float32"),
        Case("add_rms", "16384x4096"),
        *shapes_of("layer", "16384x4096", "65536x768"),
        *shapes_of("geglu", "8192x28672", "4096x8192"),
        *shapes_of("gn_nchw", *IMAGES),
        *shapes_of("gn_silu_nhwc", *IMAGES),
        *FORWARD_ONLY,
    ],
    "sweep": [
        *rows_of("rms", (64, 256, 768, 1152, 2304, 2880, 3584, 7168, 11008, 32768, 65536, 262144)),
        *rows_of("rms", (500, 2048, 3584), "float16"),
        *rows_of("layer", (64, 1152, 3001, 12288), "float16"),
        *rows_of("layer", (768, 8192, 32768), "float32"),
        *rows_of("add_rms", (2880, 7168)),
        *rows_of("swiglu", (6840, 22016)),
        Case("rms_qkv", "16384x32x128"),
        Case("rms", "48x3072"),
        Case("layer", "100x1024"),
        *shapes_of("gn_nchw", *DIFFUSION, "2x64x32x64x64", "8x256x57x75", "64x512x7x7"),
        *shapes_of("gn_silu_nhwc", *DIFFUSION, "2x64x32x64x64", "8x256x57x75", "64x512x7x7"),
        Case("gn_nchw", "8x320x64x64", "float32"),
        Case("gn_silu_nhwc", "8x320x64x64", "float32"),
    ],
    "scale": [
        *shapes_of("rms", "163840x4096", "512x1310720"),
        Case("geglu", "81920x28672"),
        *shapes_of("gn_nchw", "320x256x56x56", "10x128x1024x1024"),
        Case("gn_silu_nhwc", "1x128x3240x3240"),
    ],
    "formulas": [
        *shapes_of("sandwich", "16384x2560", "8192x5376", "32768x1152", "4096x8192"),
        *shapes_of("gated_residual", "2x4608x3072", "1x32760x1536", "2x4096x5120", "64x256x1152"),
        *shapes_of("norm_rope", "4x4096x32x128", "2x8192x24x64"),
        *shapes_of("norm_silu", "399360x96", "99840x384", "16384x4096"),
    ],
    "softmax": [*rows_of("softmax", SOFTMAX_WIDTHS), *rows_of("log_softmax", SOFTMAX_WIDTHS)],
    "dropout": rows_of("dropout_add_norm", (768, 1024, 4096)),
    "serving": [Case("qk_norm_rope", f"{tokens}x48x128") for tokens in (1, 4, 16, 64, 256)],
    "quantised": [
        *(Case(f"rms_{name}", "8192x7168") for name in ("fp8_row", "fp8_block", *FORMATS)),
        *(Case(f"swiglu_{name}", "8192x28672") for name in ("fp8_row", "fp8_block", *FORMATS)),
        *(Case(f"quantize_{name}", "8192x7168") for name in FORMATS),
    ],
    "fusions": [
        Case("per_head_qkv", "16384x32x128"),
        Case("ada_layer", "4x4608x3072"),
        Case("channel_layer", "128x192x56x56"),
        Case("rms_gate_after", "524288x128"),
        Case("rms_gate_before", "16384x5120"),
        Case("swiglu_clamped", "16384x5760"),
        *(
            Case(f"gn_{option}_{layout}", "48x320x64x64")
            for layout in ("nchw", "nhwc")
            for option in ("silu", "time", "modulated")
        ),
    ],
}
