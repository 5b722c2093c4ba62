"""The wrappers that quantise or run as formulas, and FlagGems' LayerNorm."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from checks import BF16, F32, as_double, assert_close, normal, same_bits
from quantized import assert_quantized, on_host
from torch.nn import functional

import normcupy as nc
from normcupy.compat import flaggems, flashinfer


def draw(device, *shapes, dtype=torch.float32):
    return [torch.tensor(normal(s, seed=i), device=device).to(dtype) for i, s in enumerate(shapes)]


def doubles(*tensors):
    return [None if each is None else each.detach().cpu().double() for each in tensors]


def rms(x, weight=1, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def empty(like, shape, dtype):
    return torch.full(shape, 255, dtype=torch.uint8, device=like.device).view(dtype)


def test_layernorm_quant(device):
    x, gamma, beta = draw(device, (5, 64), 64, 64)
    out = empty(x, (5, 64), torch.float8_e5m2)
    assert flashinfer.layernorm_quant(out, x, gamma, beta, 0.25) is None
    y = functional.layer_norm(*doubles(x), (64,), *doubles(gamma, beta), 1e-6)
    assert_quantized(on_host(out), np.float32(0.25), y, nc.FP8("e5m2", 0.25), 1e-5)


def test_rmsnorm_silu_takes_its_format_from_out(device):
    x, weight = draw(device, (5, 64), 64)
    y = functional.silu(rms(*doubles(x, weight)))
    assert_close(flashinfer.fused_rmsnorm_silu(x, weight), y)
    out = empty(x, (5, 64), torch.float8_e4m3fn)
    assert flashinfer.fused_rmsnorm_silu(x, weight, out=out) is out
    assert_quantized(on_host(out), np.float32(1), y, nc.FP8(scale=1), 1e-5)
    for given in (None, empty(x, (5, 4), torch.float8_e4m3fn)):
        out = empty(x, (5, 32), torch.float4_e2m1fn_x2)
        values, scale = flashinfer.fused_rmsnorm_silu(x, weight, out=out, block_scale=given)
        assert values is out
        assert given is None or scale is given
        assert_quantized(on_host(out), on_host(scale), y, nc.NVFP4(), 1e-5)


def test_block_fp8_for_deepgemm(backend):
    arrays = [normal(shape, BF16, seed=i) for i, shape in enumerate([(5, 256), (5, 256), 256])]
    x, residual, weight = map(backend.put, arrays)
    out, scale, normed = (
        backend.put(np.zeros(*each))
        for each in [((5, 256), np.uint8), ((2, 8), F32), ((5, 256), BF16)]
    )
    with pytest.raises(ValueError, match=r"block_scale has shape \(2, 5\); it must be \(2, 8\)"):
        flashinfer.fused_add_rmsnorm_fp8_block_quant(out, scale[:, :5], normed, x, residual, weight)
    assert same_bits(backend.get(residual), arrays[1])
    flashinfer.fused_add_rmsnorm_fp8_block_quant(out, scale, normed, x, residual, weight)
    out, scale, normed, residual = map(backend.get, (out, scale, normed, residual))
    assert same_bits(residual, arrays[0] + arrays[1])
    assert_close(normed, rms(as_double(arrays[0]) + as_double(arrays[1]), as_double(arrays[2])))
    assert_quantized(out, scale.T[:5], normed, nc.FP8(block=128))


@pytest.mark.parametrize("swizzle", [False, True])
def test_rmsnorm_fp4quant_fills_the_callers_arrays(backend, swizzle):
    x, weight = normal((2, 3, 96)), normal(96)
    shapes = (2, 3, 48), (1024,) if swizzle else (2, 3, 6)
    given = [backend.put(np.full(shape, 255, np.uint8)) for shape in shapes]
    arguments = *map(backend.put, (x, weight)), *given, backend.put(np.float32([16]))
    found = flashinfer.rmsnorm_fp4quant(*arguments, is_sf_swizzled_layout=swizzle)
    assert [*map(id, found)] == [*map(id, given)]
    y = rms(as_double(x), as_double(weight))
    assert_quantized(*map(backend.get, given), y, nc.NVFP4(16.0, swizzle), 1e-5)
    with pytest.raises(ValueError, match="only NVFP4"):
        flashinfer.rmsnorm_fp4quant(*arguments, block_size=32)


@pytest.mark.parametrize(("both", "keeps_y"), list(itertools.product((False, True), repeat=2)))
def test_add_rmsnorm_fp4quant(device, both, keeps_y):
    x, residual, weight = draw(device, (5, 64), (5, 64), 64)
    total, y_out = x + residual, torch.empty_like(x) if keeps_y else None
    options = {"output_both_sf_layouts": both, "y_out": y_out}
    with pytest.raises(ValueError, match="block_scale has shape"):
        flashinfer.add_rmsnorm_fp4quant(
            x, residual, weight, None, empty(x, (3,), torch.uint8), **options
        )
    values, *scales = flashinfer.add_rmsnorm_fp4quant(x, residual, weight, **options)
    assert torch.equal(residual, total)
    y = rms(*doubles(total, weight))
    for scale, swizzle in zip(scales, [True, False] if both else [False], strict=True):
        assert_quantized(on_host(values), on_host(scale), y, nc.NVFP4(swizzle=swizzle), 1e-5)
    if keeps_y:
        assert_close(y_out, y)


def two_launches(kind):
    """A wrapper that quantises in a launch of its own, and NumPy arguments that it takes."""
    shape = (2, 4, 128) if kind == "dit" else (4, 128)
    input, residual, normed = (normal(shape, seed=seed) for seed in range(3))
    arrays = {"input": input, "residual": residual}

    def filled(*shape, dtype=np.uint8):
        return np.full(shape, 7, dtype)

    if kind == "dit":
        arrays |= {"scale": normal(128), "shift": normal(128, seed=1), "residual_out": normed}
        arrays |= {"global_scaling_factor": np.float32([4]), "sf_out": filled(2, 1, 2, 32, 4, 4)}
        arrays |= {"norm_out": filled(2, 4, 16, dtype=np.int32)}
        return partial(flashinfer.fused_dit_residual_layernorm_scale_shift, use_nvfp4=True), arrays
    arrays["weight"] = normal(128)
    if kind == "fp8":
        arrays |= {"out": filled(4, 128), "block_scale": filled(1, 4, dtype=F32)}
        return flashinfer.fused_add_rmsnorm_fp8_block_quant, arrays | {"normed_out": normed}
    arrays |= {"y_fp4": filled(4, 64), "block_scale": filled(1024), "y_out": normed}
    arrays |= {"block_scale_unswizzled": filled(4, 8), "global_scale": np.float32([4])}
    return partial(flashinfer.add_rmsnorm_fp4quant, output_both_sf_layouts=True), arrays


QUANTISED_OUTS = pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("fp8", name) for name in ("out", "block_scale")),
        *(("fp4", name) for name in ("y_fp4", "block_scale", "block_scale_unswizzled")),
        *(("dit", name) for name in ("norm_out", "sf_out")),
    ],
)


def assert_refused(function, arrays, changes, message, get=on_host, error=(TypeError, ValueError)):
    before = {name: get(array).copy() for name, array in arrays.items()}
    for _ in range(2):  # the second time, whatever can be cached is
        with pytest.raises(error, match=message):
            function(**arrays | changes)
    assert [name for name in arrays if not same_bits(get(arrays[name]), before[name])] == []


def inside(array, like):
    """A view of the start of an array's memory, with another's shape and dtype."""
    return array.reshape(-1).view(like.dtype)[: math.prod(like.shape)].reshape(like.shape)


@QUANTISED_OUTS
def test_two_launches_refuse_an_overlap_before_the_first(backend, kind, name):
    function, arrays = two_launches(kind)
    arrays = {key: backend.put(array) for key, array in arrays.items()}
    function(**arrays)
    for other in arrays.keys() & {"input", "residual", "residual_out", "normed_out", "y_out"}:
        changes = {name: inside(arrays[other], arrays[name])}
        assert_refused(function, arrays, changes, f"^{name} overlaps {other}", backend.get)


@pytest.mark.parametrize(
    ("name", "other"), [("block_scale_unswizzled", "block_scale"), ("global_scale", "residual")]
)
def test_no_launch_may_overwrite_what_another_needs(backend, name, other):
    function, arrays = two_launches("fp4")
    arrays = {key: backend.put(array) for key, array in arrays.items()}
    changes = {name: inside(arrays[other], arrays[name])}
    assert_refused(function, arrays, changes, f"{name} overlaps {other}|{other} overlaps {name}",
                   backend.get)  # fmt: skip


@pytest.mark.no_gpu
@QUANTISED_OUTS
def test_two_launches_refuse_a_read_only_array_before_the_first(kind, name):
    function, arrays = two_launches(kind)
    arrays[name].flags.writeable = False
    assert_refused(function, arrays, {}, f"^{name} is read-only")


class Subclass(torch.Tensor):
    """It takes the registered operators, and not the eager launchers."""


@QUANTISED_OUTS
@pytest.mark.parametrize("route", ["eager", "subclass", "compiled"])
def test_two_launches_on_tensors_refuse_before_the_first(device, route, kind, name):
    function, arrays = two_launches(kind)
    tensors = {key: torch.tensor(array, device=device) for key, array in arrays.items()}
    error = (TypeError, ValueError)
    if route == "subclass":
        tensors = {key: tensor.as_subclass(Subclass) for key, tensor in tensors.items()}
    if route == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
        error = torch._dynamo.exc.TorchDynamoException
    function(**tensors)
    given = {key: torch.from_numpy(array).double() for key, array in arrays.items()}
    total = tensors["residual_out" if kind == "dit" else "residual"]
    assert_close(total.as_subclass(torch.Tensor), given["input"] + given["residual"])

    out = tensors[name]
    bad = [(out.to("meta"), "is on meta"), (inside(tensors["input"], out), "overlaps input")]
    if name != "sf_out":
        bad += [(out.flatten()[:1].expand(out.shape), "(overlaps itself|must be contiguous)")]
    for array, message in bad:
        if route == "compiled":  # Dynamo's guards do not notice new overlaps
            torch.compiler.reset()
        assert_refused(function, tensors, {name: array}, f"{name} {message}", error=error)


def test_two_launches_refuse_a_bad_format_before_the_first(backend):
    function, arrays = two_launches("fp4")
    arrays = {key: backend.put(array) for key, array in arrays.items()}
    bad = [
        ({"global_scale": -1.0}, "global_scale must be at least"),
        ({"global_scale": "1"}, "global_scale is a str"),
        ({"global_scale": backend.put(np.ones((1, 1, 1), F32))}, "global_scale has shape"),
        ({"y_fp4": [0]}, "y_fp4 is a list"),
        ({"y_fp4": arrays["y_fp4"][:3]}, "y_fp4 has shape"),
        ({"block_scale_unswizzled": backend.put(normal((4, 8)))}, "unswizzled has dtype"),
    ]
    if backend.runs_kernels:
        buffer = backend.put(np.zeros(2048, np.uint8))
        bad += [
            ({"block_scale": s}, "contiguous and 4-byte") for s in (buffer[::2], buffer[1:1025])
        ]
    for changes, message in bad:
        assert_refused(function, arrays, changes, message, backend.get)


@pytest.mark.no_gpu
def test_dit_checks_against_the_shape_that_its_terms_broadcast_to():
    function, arrays = two_launches("dit")
    changes = {name: arrays[name][:, :1] for name in ("input", "norm_out")}
    assert_refused(function, arrays, changes, "norm_out has shape")


@pytest.mark.no_gpu
def test_checking_launches_nothing_and_moves_nothing():
    function, arrays = two_launches("fp4")
    del arrays["block_scale"], arrays["block_scale_unswizzled"], arrays["global_scale"]
    plan = nc.explain(function, **arrays, output_both_sf_layouts=False)
    moved = 5 * arrays["input"].nbytes + arrays["weight"].nbytes + arrays["y_fp4"].nbytes + 4 * 8
    assert (len(plan.steps), plan.bytes_moved) == (2, moved)


def test_experts_each_have_their_own_scales(device):
    (a,), factors = draw(device, (3, 130, 160)), torch.tensor([1.0, 8.0, 50.0], device=device)
    mask = torch.tensor([130, 130, 130], dtype=torch.int32, device=device)
    values, scale = flashinfer.silu_and_mul_scaled_nvfp4_experts_quantize(a, mask, factors)
    assert (values.shape, values.dtype) == ((130, 40, 3), torch.uint8)
    assert (scale.shape, scale.dtype) == ((32, 4, 2, 4, 2, 3), torch.float8_e4m3fn)
    gate, up = doubles(a)[0].chunk(2, -1)
    for expert, y in enumerate(functional.silu(gate) * up):
        flat = on_host(scale)[..., expert].transpose(2, 4, 0, 1, 3).ravel()
        format = nc.NVFP4(float(factors[expert]), swizzle=True)
        assert_quantized(on_host(values[..., expert]), flat, y, format, 1e-5)


def test_gated_residuals_and_the_sigmoid_gate(device):
    branch, weight, next_weight = draw(device, (5, 64), 64, (1, 64), dtype=torch.bfloat16)
    alpha, residual, beta = draw(device, 64, (5, 64), 64)
    b, w, n, a, r, be = doubles(branch, weight, next_weight, alpha, residual, beta)
    found = flashinfer.gated_residual_rmsnorm(branch, residual, weight, alpha, beta, 0.5, 1.0)
    assert found.dtype == torch.float32
    assert_close(found, a * r + be * rms(b * (w + 1), eps=0.5))

    total, y = flashinfer.gated_residual_next_rmsnorm(
        branch, residual, next_weight, 0.5, beta, 0.25, 2.0, 1.0, residual_out=residual
    )
    assert (total is residual, y.dtype) == (True, torch.bfloat16)
    assert_close(total, expected := 0.5 * r + be * rms(b, eps=0.25))
    assert_close(y, rms(expected, n + 1, 2.0))

    assert flashinfer.rmsnorm_sigmoid_gate(branch, y) is None
    assert_close(branch, rms(b, eps=1e-5) * doubles(y)[0].sigmoid())


def test_dit_layernorms(device):
    x, residual, table = draw(device, (2, 3, 64), (2, 3, 64), (2, 3, 6, 64), dtype=torch.bfloat16)
    gate, scale, shift = table.unbind(2)[:3]
    gate_bias, first, second = draw(device, (1, 64), 64, 64)
    i, r, g, sc, sh, gb, one, two = doubles(
        x, residual, gate, scale, shift, gate_bias, first, second
    )
    biases, half = {"scale_bias": first, "shift_bias": second}, torch.tensor([0.5], device=device)
    cases = [
        (
            flashinfer.fused_dit_gate_residual_layernorm_gamma_beta(
                x, residual, gate, first, second, gate_bias=gate_bias
            ),
            (r + i * (g + gb), one, two),
        ),
        (
            flashinfer.fused_dit_gate_residual_layernorm_scale_shift(
                x,
                residual,
                gate.flatten(0, 1),
                scale,
                shift,
                input_global_scaling_factor=half,
                **biases,
            ),
            (r + 0.5 * i * g, 1 + sc + one, sh + two),
        ),
        (flashinfer.fused_dit_residual_layernorm_scale_shift(x, scale, shift), (i, 1 + sc, sh)),
    ]
    for (total, y), (expected, weight, bias) in cases:
        assert total.dtype == y.dtype == torch.bfloat16
        assert_close(total, expected)
        assert_close(y, functional.layer_norm(expected, (64,), eps=1e-6) * weight + bias)


@pytest.mark.parametrize("format", [nc.NVFP4(4.0, True), nc.MXFP8(swizzle=True)], ids=str)
def test_dit_layernorms_quantise_each_sample(device, format):
    x, scale, shift = draw(device, *[(2, 3, 128)] * 3, dtype=torch.bfloat16)
    norm, is_fp4 = flashinfer.fused_dit_residual_layernorm_scale_shift, isinstance(format, nc.NVFP4)
    scales = empty(x, (2, 1, 1 + is_fp4, 32, 4, 4), torch.uint8)
    factor = torch.tensor([4.0], device=device)
    options = {"use_nvfp4": is_fp4, "use_mxfp8": not is_fp4, "global_scaling_factor": factor}
    _, words = norm(x, scale, shift, sf_out=scales, **options)
    assert (words.dtype, words.shape[-1]) == (torch.int32, 16 if is_fp4 else 32)
    for sample, y in enumerate(doubles(norm(x, scale, shift)[1])[0]):
        values = on_host(words[sample].view(torch.uint8))
        assert_quantized(values, on_host(scales[sample]).ravel(), y, format)
    out = torch.zeros_like(words)
    assert norm(x, scale, shift, norm_out=out, **options)[1] is out
    assert torch.equal(out, words)


def test_flaggems_layer_norm(device):
    x, dy, weight, bias = draw(device, (2, 3, 4, 8), (2, 3, 4, 8), (4, 8), 32)
    leaves = [each.requires_grad_() for each in doubles(x, weight, bias)]
    expected = torch.native_layer_norm(leaves[0], (4, 8), leaves[1], leaves[2].view(4, 8), 1e-5)
    y, mean, rstd = flaggems.layer_norm(x, (4, 8), weight, bias)
    assert_close(y, expected[0])
    assert_close(mean, expected[1].flatten(), terms=torch.ones(()))
    assert_close(rstd, expected[2].flatten())
    gradients = torch.autograd.grad(expected[0], leaves, *doubles(dy))
    for mask in itertools.product((False, True), repeat=3):
        found = flaggems.layer_norm_backward(dy, x, (4, 8), mean, rstd, weight, bias, mask)
        assert tuple(each is not None for each in found) == mask
        for ours, theirs in itertools.compress(zip(found, gradients, strict=True), mask):
            assert_close(ours, theirs)


def test_flaggems_skip_layer_norm_and_rms_norm_out(device):
    x, residual, weight, bias = draw(device, (5, 64), (5, 64), 64, 64, dtype=torch.bfloat16)
    a, b, w, c = doubles(x, residual, weight, bias)
    y = flaggems.skip_layer_norm(x, residual, (64,), weight, bias)
    assert_close(y, functional.layer_norm(a + b, (64,), w, c))
    out = torch.empty(5, 64, device=device)
    assert flaggems.rms_norm_out(out, x, [64], weight) is out
    assert_close(out, rms(a, w, 1e-5))


def test_flaggems_gated_ops(device):
    x, dy = draw(device, (5, 16), (5, 8))
    (a, b), (g,) = doubles(x)[0].chunk(2, -1), doubles(dy)
    assert_close(flaggems.reglu(x), a.relu() * b)
    assert_close(flaggems.dreglu(dy, x), torch.cat([g * b * (a > 0), g * a.relu()], -1))
    gate, up = x[:, :8].half(), x[0, 8:]  # they broadcast, and promote to float32
    a, b = doubles(gate, up)
    assert flaggems.silu_and_mul(gate, up).dtype == torch.float32
    assert_close(flaggems.silu_and_mul(gate, up), functional.silu(a) * b)
    assert_close(flaggems.silu_and_mul_out(gate, up, dy), functional.silu(a) * b)
    assert_close(flaggems.gelu_and_mul(gate, up), functional.gelu(a) * b)
    assert_close(
        flaggems.gelu_and_mul(gate, up, "tanh"), functional.gelu(a, approximate="tanh") * b
    )
