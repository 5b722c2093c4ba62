"""Runs every tier once on a GPU, for compute-sanitizer to watch: `make sanitize`.

It checks no values, which the tests do. Each array has an allocation of its own, so that an access
past its end is noticed.
"""

import functools
import subprocess
import sys

import numpy as np

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
OPTIONS = {"synccheck": ["--num-cuda-barriers=8192"]}  # 1024 overflows on the mbarriers


def every_tier():
    import cupy

    import normcupy as nc
    from normcupy._cuda import launch
    from normcupy._frameworks.dispatch import call
    from normcupy._ops.append import APPEND
    from normcupy.kernels import _pieces
    from normcupy.kernels.utility import _copy_bytes

    cupy.cuda.set_allocator(None)

    def random(*shape):
        return cupy.asarray(np.random.default_rng(0).normal(size=shape).astype("float16"))

    def both_passes(function, *arrays):
        y, pullback = nc.vjp(function, *arrays)
        pullback(y)

    shapes = (1300, 64), (30, 200), (700, 760), (700, 1152), (700, 1288), (500, 2880)
    for rows, width in [*shapes, (5, 4095), (150, 16392), (2, 270_000)]:
        x, weight = random(rows, width), random(width)
        both_passes(nc.add_layer_norm, x, random(rows, width), weight, random(width))
        nc.rms_norm(x, weight, quantize=nc.FP8())
    both_passes(nc.rms_norm, random(150, 5124).astype("float32"), random(5124))
    both_passes(lambda x, w: nc.layer_norm(x, w, axis=1), random(3, 96, 49), random(96, 1))
    both_passes(lambda x, w: nc.rms_norm(x, w, gate=x), random(40, 3, 64), random(3, 64))
    both_passes(lambda x: nc.rms_norm(x.transpose(0, 2, 1), axis=(1, 2)), random(4, 6, 10))
    for block in (128, 96):
        nc.rms_norm(random(5, 384), quantize=nc.FP8(block=block))
    for packing in ("gate_up", "interleaved"):
        both_passes(lambda x, packing=packing: nc.swiglu(x, packing=packing), random(5, 222))
    nc.swiglu(random(2, 80_000), quantize=nc.FP8())
    for format in (
        nc.INT8(0.1),
        nc.MXFP8(swizzle=True),
        nc.NVFP4(),
        nc.FP8(block=32, row_multiple=4),
    ):
        nc.quantize(random(5, 96), format)
        nc.rms_norm(random(131, 160), quantize=format)
        nc.swiglu(random(3, 192), quantize=format)
    formula = nc.fuse(
        lambda x, w, s: (nc.rms_norm(nc.layer_norm(x * s) * w), x.sum(-1, keepdims=True))
    )
    for rows, width in ((1300, 64), (30, 1001), (40, 16392), (2, 270_000)):
        both_passes(formula, random(rows, width), random(width), random(rows, 1))
    both_passes(formula, random(96, 49).T, random(96), random(1))
    both_passes(nc.math.maximum, random(5, 222), random(5, 222))
    both_passes(nc.math.maximum, random(3, 49, 96), random(3, 96, 49).swapaxes(1, 2))
    for rows, width in ((400, 96), (9, 1001), (5, 50_257), (3, 131_072), (2, 600_000)):
        labels = cupy.asarray(np.resize([0, width - 1, -100, width, -1], rows))
        both_passes(lambda x: nc.dropout(nc.softmax(x), 0.1, key=1), random(rows, width))
        both_passes(functools.partial(nc.cross_entropy, labels=labels), random(rows, width))
    both_passes(
        lambda x, w: nc.linear_cross_entropy(x, w, labels[:2]), random(2, 8), random(40_001, 8)
    )
    # Shifted and peeled rows, whose first and last vectors lie at the ends of the allocation.
    shifted = nc.fuse(lambda x, y: nc.rms_norm(x) * y.astype("float32"))
    for rows, width in ((7, 1025), (3, 1279), (2, 16387), (2, 600_001)):
        both_passes(nc.softmax, random(rows, width))
        both_passes(shifted, random(rows, width), random(rows, width + 1)[:, 1:])
    for rows, width in ((7, 129), (3, 1030), (5, 4095)):
        both_passes(functools.partial(nc.dropout, rate=0.1, key=1), random(rows, width))
        nc.math.maximum(random(rows, width), random(width))
        both_passes(nc.swiglu, random(rows, 2 * width))
    products = nc.fuse(
        lambda x, a, b: (nc.linear(h := nc.layer_norm(x), a) * nc.linear(h, b), x * 2)
    )
    for rows, width, height in ((1, 1024, 9000), (5, 2312, 70), (8, 37, 9), (3, 20_000, 20)):
        nc.linear(random(rows, width), random(height, width), random(height))
        products(random(rows, width), random(height, width), random(height, width))
    products(random(2, 3, 264)[:, ::2], *(random(45, 264).astype("float32") for _ in range(2)))
    for length in (5, 700):
        token = random(2, 3, 1, 50), random(2, 3, 1, 50), cupy.asarray([length - 1])
        caches = random(2, 3, length, 50), random(2, 3, length, 50)
        call(APPEND, (*token, random(2, 1, 1, length) > 0), caches, (), 2, length)
    for size, span, interleaved in ((128, 128, False), (80, 24, False), (11, 6, True)):
        positions = cupy.asarray(np.arange(-1, 8)[:, None])  # both ends are outside the tables
        options = {"rotary_dim": span, "interleaved": interleaved, "positions": positions}
        arrays = random(9, 3, size), random(9, 1, size), random(size), random(size)
        both_passes(
            functools.partial(nc.qk_norm_rope, **options),
            *arrays,
            random(7, span // 2),
            random(7, span),
        )
    across_heads = nc.fuse(lambda x, cos: nc.rope(nc.rms_norm(x, axis=(-2, -1)), cos, cos))
    both_passes(across_heads, random(3, 400, 96), random(3, 1, 48))
    formats = nc.INT8(), nc.NVFP4(swizzle=True), nc.FP8(block=96)
    nc.fuse(lambda x: tuple(nc.quantize(nc.rms_norm(x), each) for each in formats))(random(5, 384))
    # One block, a ragged cluster, the cooperative grid and two launches, in each layout.
    for samples, channels, positions in (
        (2, 16, 24),
        (2, 64, 1021),
        (1, 16, 70_001),
        (1, 420_000, 2),
    ):
        for axis, shape in (
            (1, (samples, channels, positions)),
            (-1, (samples, positions, channels)),
        ):
            both_passes(
                lambda x, w, t, axis=axis: nc.group_norm(
                    x, 2, w, pre_bias=t, channel_axis=axis, activation="silu"
                ),
                *(random(*shape), random(channels), random(samples, channels)),
            )
    sources = [random(size)[first:] for size in (2, 9, 8192, 20_003) for first in (0, 1)]
    targets, unused = [*map(cupy.empty_like, sources)], [0] * (_copy_bytes.SPANS - len(sources))
    plan = _copy_bytes.plan([each.nbytes for each in sources])
    to, source = ([each.data.ptr for each in side] + unused for side in (targets, sources))
    launch.load(plan, 2 * _copy_bytes.SPANS, 0, False)(0, *to, *source)
    _pieces._LARGE_BYTES = 0  # so that a small call copies nothing, and runs in pieces
    both_passes(lambda x: nc.group_norm(x[:, 1:, 1:], 2, channel_axis=-1), random(1, 300, 300, 8))
    both_passes(lambda x, w: nc.group_norm(x[..., :3], 2, w), random(23, 16, 4), random(16))
    cupy.cuda.Device().synchronize()


def under_every_tool():
    plain = [sys.executable, "-m", "tests.sanitize", "--plain"]
    subprocess.run(plain, check=True)  # compiles, once for all
    command = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--print-limit=5",
        "--report-api-errors=no",
    ]
    runs = [
        subprocess.Popen(
            [*command, f"--tool={tool}", *OPTIONS.get(tool, ()), *plain],
            stdout=subprocess.PIPE,
            text=True,
        )
        for tool in TOOLS
    ]
    for tool, run in zip(TOOLS, runs, strict=True):
        print(f"{tool}:\n{run.communicate()[0]}", flush=True)
    return any(run.returncode for run in runs)


if __name__ == "__main__":
    sys.exit(every_tier() if "--plain" in sys.argv else under_every_tool())
