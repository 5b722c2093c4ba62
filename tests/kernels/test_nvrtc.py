"""NVRTC compiles every kernel and tier for every supported architecture. That needs no GPU."""

import functools
import random
import re
from pathlib import Path
from unittest import mock

import formulas
import plans
import pytest
from nvrtc import compiled, compiler, figure

import normcupy as nc
from normcupy._base.quantization import Quantization
from normcupy._cuda import compile, driver, source
from normcupy._cuda.compile import _options, stop_flushing
from normcupy._cuda.device import STATIC_SHARED_BYTES
from normcupy._cuda.launch import load
from normcupy._ops import GROUP_NORM, ROW_NORM

pytestmark = pytest.mark.no_gpu


def gated_products(x, gate, up):
    h = nc.layer_norm(x)
    return nc.swiglu(nc.linear(h, gate), nc.linear(h, up))


SILU = {"activation": "silu"}
NVFP4 = Quantization("e2m1", "e4m3", 16, swizzle=True, number=1.0)
COVERING = {
    "rows": (plans.row_norm, (64, 4096), {"stepwise": True}),
    "odd rows": (plans.row_norm, (64, 111), {"dtype": "float16", "centered": True}),
    "wide rows": (
        plans.row_norm,
        (64, 40_000),
        {"like_x": ["residual", "gate"], "dtype": "float32"},
    ),
    "multi-launch rows": (plans.row_norm, (4, 1_000_000), {"dtype": "float64", "centered": True}),
    "column-major rows": (plans.row_norm, (8, 96, 49), {"axis": (1,), "weight": (96, 1)}),
    "folded rows": (plans.row_norm, (8, 6, 5, 12), {"axis": (1, 3), "weight": (6, 5, 12)}),
    "odd fp8 blocks": (plans.row_norm, (64, 960), {"quantization": Quantization(block=96)}),
    "fp8 blocks": (plans.row_norm, (64, 1024), {"quantization": Quantization(block=128)}),
    "fp8 rows": (plans.gated, (64, 80_000), {"quantization": Quantization("e5m2"), "limit": 7.0}),
    "int8 rows": (plans.row_norm, (64, 1024), {"quantization": Quantization("int8")}),
    "mxfp8": (plans.row_norm, (64, 1024), {"quantization": Quantization("e4m3", "e8m0", 32)}),
    "nvfp4": (plans.gated, (64, 2080), {"quantization": NVFP4}),
    "gated": (plans.gated, (64, 6840), {"activation": "gelu", "packing": "interleaved"}),
    "two norms": (
        plans.fused,
        [(64, 20_000)] * 2 + [(20_000,)] * 2,
        {"formula": formulas.sandwich},
    ),
    "math": (plans.fused, [(64, 100), (64, 1)], {"formula": formulas.every_function}),
    "more math": (plans.fused, [(64, 100), (100,)], {"formula": formulas.further_functions}),
    "softmax": (plans.fused, [(64, 20_000), (64, 1)], {"formula": formulas.attention_weights}),
    "swept rows": (plans.fused, [(64, 20_001)], {"formula": formulas.row_summary}),
    "shifted rows": (plans.fused, [(64, 1025), (64, 1)], {"formula": formulas.attention_weights}),
    "peeled rows": (plans.gated, (64, 2050), {}),
    "integers": (plans.with_integers, (64, 1024), {}),
    "products": (plans.products, [(8, 4096), *[(1000, 4096)] * 2], {"formula": gated_products}),
    "float products": (
        plans.products,
        [(3, 1001), (70, 1001)],
        {"formula": nc.linear, "dtype": "float32"},
    ),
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


@pytest.mark.parametrize("capability", [75, 80, 90, 100, 120])
@pytest.mark.parametrize("case", COVERING)
def test_compiles_and_matches_its_plan(case, capability):
    plan, shape, options = COVERING[case]
    device = plans.DEVICES[capability]
    for launch in plans.launches(plan(device, shape, **options)):
        ptx, _ = compiled(launch.kernel, capability)
        constant = functools.partial(figure, text=launch.kernel.constants)
        passed = 8 * constant(r"BUFFERS = (\d+)") + len(launch.arguments)
        assert re.findall(r"\.param .*_param_\d+\[(\d+)\]", ptx) == [str(passed)]
        assert ("griddepcontrol.wait" in ptx) == (capability >= 90)
        assert not re.search(r"\b(atom|red)\.", ptx)
        assert_compiled_fits(device, launch)


@pytest.mark.parametrize("capability", [100, 120])
def test_blackwell_converts_to_fp4_in_hardware(capability):
    """Of two -arch options NVRTC takes the first, which is how ours overrides CuPy's."""
    (plan,) = plans.row_norm(plans.DEVICES[capability], (128, 4096), quantization=NVFP4)
    (launch,) = plan.launches
    ptx, _ = compiled(launch.kernel, capability, _options(launch.kernel, capability, [capability]))
    assert "cvt.rn.satfinite.e2m1x2.f32" in ptx


def by_cupys_cache(text, options):
    """The PTX from the function that `cupy.RawModule` calls, which adds -ftz=true itself."""
    stop_flushing()
    target = "-arch=sm_90", "ptx"
    with (
        mock.patch.object(compiler, "_get_arch_for_options_for_nvrtc", return_value=target),
        mock.patch.object(compiler.function, "Module") as module,
    ):
        compiler._compile_with_cache_cuda(text, options, "90", cache_in_memory=True)
    return module().load.call_args.args[0].decode()


def test_only_our_kernels_keep_subnormals():
    for plan in plans.fused(plans.H100, [(64, 100), (64, 1)], formulas.every_function):
        ptx = by_cupys_cache(source.join(plan.kernels[0]), source.COMPILE_OPTIONS)
        flushing = set(re.findall(r"(\w+)\S*\.ftz", ptx))
        assert "mul.rn.f32" in ptx
        assert flushing <= {"ex2", "rcp"}  # exp and log scale their arguments round these
    theirs = 'extern "C" __global__ void square(float* x) { *x *= *x; }'
    assert "mul.ftz.f32" in by_cupys_cache(theirs, ())


def test_a_kernel_does_not_compile_with_flushing():
    kernel = plans.row_norm(plans.H100, (64, 4096))[0].kernels[0]
    unmarked = tuple(each for each in source.COMPILE_OPTIONS if each != source.KEEP_SUBNORMALS)
    with pytest.raises(compiler.CompileException, match="flush subnormal"):
        compiled(kernel, 90, unmarked)


@pytest.mark.parametrize(
    ("dependent", "variable", "triggers"),
    [(True, "1", True), (True, "0", False), (False, "1", False)],
)
def test_without_dependent_launch_no_kernel_triggers(monkeypatch, dependent, variable, triggers):
    loaded = []
    monkeypatch.setenv("NORMCUPY_PDL", variable)
    monkeypatch.setattr(compile, "_load", lambda kernel, _: loaded.append(kernel) or 0)
    monkeypatch.setattr(driver, "device_facts", lambda _: plans.H100)
    monkeypatch.setattr(driver, "device_count", lambda: 2)
    for plan in plans.row_norm(plans.H100, (4096, 4096), stepwise=True):
        load(plan, 1, 0, dependent)
    assert len(set(loaded)) >= 3
    for kernel in loaded:
        ptx = compiled(kernel, 90)[0]
        assert ("griddepcontrol.launch_dependents" in ptx) == triggers
        assert "griddepcontrol.wait" in ptx


def test_a_compilers_error_names_the_real_file_and_line():
    kernel = plans.row_norm(plans.H100, (64, 4096))[0].kernels[0]
    constants = re.sub(r"constexpr auto (COLUMN_MAJOR|REDUCES) = .*", "", kernel.constants)
    with pytest.raises(compiler.CompileException) as caught:
        compiled(kernel._replace(constants=constants), 90)
    errors = re.findall(r'(\S+)\((\d+)\): error: identifier "(\w+)"', str(caught.value))
    assert {Path(path).name for path, _, _ in errors} >= {"thread_coord.cuh", "one_pass.cu"}
    for path, line, name in errors:
        assert name in (Path(__file__).parents[2] / path).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize(
    ("capability", "dtype", "width"), [(75, "float64", 496), (89, "bfloat16", 3072)]
)
@pytest.mark.parametrize("weights", [2, 3])
def test_the_products_that_take_most_shared_memory_fit(capability, dtype, width, weights):
    def formula(x, *given):
        h = nc.layer_norm(nc.softmax(nc.layer_norm(x)))
        return sum(nc.linear(h, each) for each in given)

    device, shapes = plans.DEVICES[capability], [(8, width), *[(4096, width)] * weights]
    (launch,) = plans.launches(plans.products(device, shapes, formula, dtype))
    assert launch.shared_bytes > 0.45 * device.shared_bytes
    assert_compiled_fits(device, launch)


def assert_compiled_fits(device, launch):
    static = figure(r"(\d+) bytes smem", compiled(launch.kernel, device.capability)[1])
    assert static <= (launch.static_bytes or STATIC_SHARED_BYTES), "the planner's bound is too low"
    plans.assert_shared_memory_fits(device, launch, static)


@pytest.mark.parametrize("capability", [75, 89, 90])
def test_the_group_norms_that_declare_most_shared_memory_compile_and_fit(capability):
    device, draw = plans.DEVICES[capability], random.Random(capability)
    drawn = [each for _ in range(300) for each in plans.launches(plans.random_image(device, draw))]
    largest = {}
    for launch in sorted(drawn, key=lambda launch: launch.static_bytes):
        double = "Real = float64" in launch.kernel.constants
        largest[launch.kernel.name, double, launch.cooperative] = launch
    assert max(launch.static_bytes for launch in largest.values()) > 24 << 10
    for launch in largest.values():
        assert_compiled_fits(device, launch)


@pytest.mark.parametrize(
    ("capability", "shape", "parameters"),
    [
        (90, (1, 96, 512, 512), "float16"),
        (75, (1, 96, 128, 128), "float16"),
        (90, (2, 96, 16, 16), "float64"),
    ],
)
def test_an_odd_number_of_channels_to_a_group(capability, shape, parameters):
    device = plans.DEVICES[capability]
    specs = {
        "x": plans.spec(shape, "float16", (0, 2, 3, 1)),
        "weight": plans.spec((96,), parameters),
    }
    for launch in plans.launches(
        plans.both_passes(GROUP_NORM, specs, GROUP_NORM.options_type(32), device)
    ):
        assert_compiled_fits(device, launch)


def test_the_most_shared_memory_that_rows_take_fits():
    specs = {"x": plans.spec((8, 384, 49)), "weight": plans.spec((384, 1), "float64")}
    options = ROW_NORM.options_type(centered=True, axis=(1,))
    _, backward = plans.both_passes(ROW_NORM, specs, options, plans.H100)
    assert 32 << 10 < figure(r"(\d+) bytes smem", compiled(backward.kernels[0], 90)[1]) <= 48 << 10


def test_the_largest_formula_fits():
    shapes = [(64, 96), *[(96,)] * 9, *[(64, 1)] * 6]
    for launch in plans.launches(
        plans.fused(plans.H100, shapes, formulas.largest, "float64", (1, 0))
    ):
        assert_compiled_fits(plans.H100, launch)


@pytest.mark.parametrize("capability", [75, 90, 120])
@pytest.mark.parametrize("order", [None, (0, 2, 3, 1)])
def test_gathered_images_compile(order, capability):
    shape, options = (1, 128, 1023, 512), GROUP_NORM.options_type(32)
    specs, dy = {"x": plans.spec(shape, order=order, padding=1)}, plans.spec(shape)
    for plan in plans.both_passes(GROUP_NORM, specs, options, plans.DEVICES[capability], dy):
        assert "mul.hi.u64" in compiled(plan.kernels[-1], capability)[0]


@pytest.mark.parametrize(
    ("plan", "shape", "options"), TUNED, ids=lambda v: getattr(v, "__name__", str(v))
)
def test_tuned_plans_spill_no_registers(plan, shape, options):
    for launch in plans.launches(plan(plans.H100, shape, **options)):
        assert " 0 bytes stack frame, 0 bytes spill stores" in compiled(launch.kernel, 90)[1]
