"""NVRTC compiles every kernel and tier for every supported architecture. That needs no GPU."""

import functools
import re

import plans
import pytest

from normcupy._cuda import source
from normcupy._ops import GROUP_NORM, ROW_NORM

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cuda12 or cuda13 extra")
pytestmark = pytest.mark.no_gpu

SILU = {"activation": "silu"}
COVERING = {
    "rows": (plans.row_norm, (64, 4096), {"stepwise": True}),
    "odd rows": (plans.row_norm, (64, 111), {"dtype": "float16", "centered": True}),
    "wide rows": (
        plans.row_norm,
        (64, 40_000),
        {"like_x": ["residual", "gate"], "dtype": "float32"},
    ),
    "split rows": (plans.row_norm, (4, 1_000_000), {"dtype": "float64", "centered": True}),
    "rows first": (plans.row_norm, (8, 96, 49), {"axis": (1,), "weight": (96, 1)}),
    "folded rows": (plans.row_norm, (8, 6, 5, 12), {"axis": (1, 3), "weight": (6, 5, 12)}),
    "odd fp8 blocks": (plans.row_norm, (64, 960), {"fp8": "e4m3", "fp8_block": 96}),
    "fp8 blocks": (plans.row_norm, (64, 1024), {"fp8": "e4m3", "fp8_block": 128}),
    "fp8 rows": (plans.gated, (64, 80_000), {"fp8": "e5m2", "limit": 7.0}),
    "gated": (plans.gated, (64, 6840), {"activation": "gelu", "packing": "interleaved"}),
    "ragged groups": (plans.group_norm, (2, 320, 61, 67), {"pre_bias": True, **SILU}),
    "huge groups": (plans.group_norm, (1, 128, 1024, 1024), {"channels_last": True, **SILU}),
    "double groups": (
        plans.group_norm,
        (1, 320, 128, 128),
        {"channels_last": True, "dtype": "float64", "pre_bias": True},
    ),
}
TUNED = [
    *((plans.row_norm, (4096, width), {}) for width in (128, 4095, 4096, 5120, 16384, 131072)),
    *((plans.row_norm, (4096, width), {"centered": True}) for width in (768, 4096, 8192)),
    (plans.row_norm, (4096, 4096), {"like_x": ["residual"]}),
    (plans.row_norm, (4096, 4096), {"like_x": ["gate"]}),
    (plans.row_norm, (4096, 4096), {"dtype": "float32"}),
    (plans.gated, (4096, 28672), {"activation": "gelu_tanh"}),
    *(
        (plans.group_norm, shape, options)
        for shape in ((8, 320, 64, 64), (32, 256, 56, 56), (1, 128, 1024, 1024))
        for options in ({}, {"channels_last": True, **SILU})
    ),
]


@functools.cache
def compiled(kernel, capability):
    """The PTX, and what ptxas said."""
    _, program = nvrtc.nvrtcCreateProgram(source.join(kernel).encode(), b"kernel.cu", 0, [], [])
    options = [*source.COMPILE_OPTIONS, "-ftz=true", f"-arch=sm_{capability}", "--ptxas-options=-v"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not status, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    assert b"warning" not in log, log.decode()
    return ptx.decode(), log.decode()


def figure(pattern, text):
    return int((re.findall(pattern, text) or [0])[0])


@pytest.mark.parametrize("capability", [75, 80, 90, 100, 120])
@pytest.mark.parametrize("case", COVERING)
def test_compiles_and_matches_its_plan(case, capability):
    plan, shape, options = COVERING[case]
    card = plans.CARDS[capability]
    for launch in plans.launches(plan(card, shape, **options)):
        ptx, log = compiled(launch.kernel, capability)
        constant = functools.partial(figure, text=launch.kernel.constants)
        passed = 8 * constant(r"BUFFERS = (\d+)") + len(launch.arguments)
        assert re.findall(r"\.param .*_param_\d+\[(\d+)\]", ptx) == [str(passed)]
        assert ("griddepcontrol.wait" in ptx) == (capability >= 90)
        assert not re.search(r"\b(atom|red)\.", ptx)

        # A cooperative launch fails unless all the blocks that its plan counts on fit.
        resident = constant(r"MIN_BLOCKS = (\d+)") if launch.cooperative else 1
        reserved = 1024 if capability >= 80 else 0
        shared = -(-(figure(r"(\d+) bytes smem", log) + launch.shared_bytes) // 256) * 256
        assert resident * (shared + reserved) <= card.shared_bytes + reserved


def test_the_most_shared_memory_that_rows_take_fits():
    specs = {"x": plans.spec((8, 384, 49)), "weight": plans.spec((384, 1), "float64")}
    options = ROW_NORM.options_type(centered=True, axis=(1,))
    _, backward = plans.both_passes(ROW_NORM, specs, options, plans.H100)
    assert 32 << 10 < figure(r"(\d+) bytes smem", compiled(backward.kernels[0], 90)[1]) <= 48 << 10


@pytest.mark.parametrize("capability", [75, 90, 120])
@pytest.mark.parametrize("order", [None, (0, 2, 3, 1)])
def test_gathered_images_compile(order, capability):
    shape, options = (1, 128, 1023, 512), GROUP_NORM.options_type(32)
    specs, dy = {"x": plans.spec(shape, order=order, padding=1)}, plans.spec(shape)
    for plan in plans.both_passes(GROUP_NORM, specs, options, plans.CARDS[capability], dy):
        assert "mul.hi.u64" in compiled(plan.kernels[-1], capability)[0]


@pytest.mark.parametrize(
    ("plan", "shape", "options"), TUNED, ids=lambda v: getattr(v, "__name__", str(v))
)
def test_tuned_plans_spill_no_registers(plan, shape, options):
    for launch in plans.launches(plan(plans.H100, shape, **options)):
        assert " 0 bytes stack frame, 0 bytes spill stores" in compiled(launch.kernel, 90)[1]
