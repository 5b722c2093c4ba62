"""The quantised formats from torch and JAX, beside torchao, and into torch's matmuls."""

import io
from functools import partial

import jax
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from checks import BF16, F32, as_double, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from quantized import assert_quantized, on_host

import normcupy as nc

FORMATS = {
    "deepgemm": nc.FP8(block=32, power_of_two=True, row_multiple=4),
    "int8": nc.INT8(),
    "mxfp8": nc.MXFP8(),
    "nvfp4": nc.NVFP4(8.0, swizzle=True),
}
EVERY_FORMAT = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
X = normal((4, 5, 96))


def both(x, format):
    return *nc.quantize(x, format), *nc.rms_norm(x, quantize=format)


def assert_both(results, x, format):
    values, scale, norm_values, norm_scale = map(on_host, results)
    assert_quantized(values, scale, x, format)
    y = oracle.row_norm(as_double(x), centered=False, eps=1e-6)[0]
    assert_quantized(norm_values, norm_scale, y, format, noise=1e-5)


@EVERY_FORMAT
def test_torch_eager_and_mapped(device, format):
    x = torch.tensor(X, device=device)
    assert_both(both(x, format), X, format)
    mapped = torch.vmap(partial(both, format=format), 1)(x)
    for each in (0, 4):
        assert_both([result[each] for result in mapped], X[:, each], format)


def test_torchs_dtypes_and_strides(device):
    results = [nc.quantize(torch.tensor(X[0], device=device), f) for f in FORMATS.values()]
    assert [(values.dtype, scale.dtype) for values, scale in results] == [
        (torch.float8_e4m3fn, torch.float32),
        (torch.int8, torch.float32),
        (torch.float8_e4m3fn, torch.float8_e8m0fnu),
        (torch.float4_e2m1fn_x2, torch.float8_e4m3fn),
    ]
    assert results[0][1].stride() == (1, 8)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_out_may_hold_bits(device, dtype, compiled):
    def function(x, factor, out):
        return nc.quantize(x, nc.NVFP4(factor), out=out)[1]

    out = torch.zeros(4, 5, 48, dtype=torch.uint8, device=device).view(dtype)
    run = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    scale = run(torch.tensor(X, device=device), torch.tensor([3.0], device=device), out)
    assert_quantized(on_host(out), on_host(scale), X, nc.NVFP4(3.0))


class Every(torch.nn.Module):
    def __init__(self, formats):
        super().__init__()
        self.formats = formats

    def forward(self, x):
        return [both(x, format) for format in self.formats]


@pytest.mark.parametrize("way", ["aot_eager", "inductor", "export", "saved"])
def test_torch_traced_with_any_number_of_rows(device, way):
    torch.compiler.reset()
    formats = [*FORMATS.values()]
    if way == "saved":  # torch cannot save its FP4 dtype, and only its later releases E8M0
        formats = formats[: 3 if torch.__version__ >= "2.13" else 2]
    if way in ("export", "saved"):
        rows = {"x": {0: torch.export.Dim.DYNAMIC}}
        program = torch.export.export(
            Every(formats), (torch.tensor(X, device=device),), dynamic_shapes=rows
        )
        if way == "saved":
            torch.export.save(program, file := io.BytesIO())
            program = torch.export.load(io.BytesIO(file.getvalue()))
        function = program.module()
    else:
        function = torch.compile(Every(formats), backend=way, fullgraph=True, dynamic=True)
    for x in (X, normal((27, 5, 96))):
        results = function(torch.tensor(x, device=device))
        assert results[0][1].stride(-1) == -(-len(x) * 5 // 4) * 4
        for each, format in zip(results, formats, strict=True):
            assert_both(each, x, format)


@EVERY_FORMAT
def test_jax_jitted_and_mapped(format):
    function = partial(both, format=format)
    assert_both(jax.jit(function)(X), X, format)
    mapped = jax.vmap(function, 1)(X)
    assert_both([result[4] for result in mapped], X[:, 4], format)


def test_jaxs_dtypes():
    found = [[a.dtype for a in nc.quantize(jax.numpy.array(X), f)] for f in FORMATS.values()]
    assert found[1:] == [
        [np.int8, F32],
        [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu],
        [np.uint8, ml_dtypes.float8_e4m3fn],
    ]


@pytest.mark.no_gpu
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("format", [nc.INT8(), nc.NVFP4(), nc.MXFP8(swizzle=True)], ids=str)
def test_jax_gathers_rows_only_to_swizzle(kind, format):
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(partial(both, format=format)).lower(x).compile()
        assert_both(compiled(x), X, format)
    assert ("all-gather" in compiled.as_text()) == getattr(format, "swizzle", False)


@pytest.mark.parametrize("format", [nc.INT8(), nc.MXFP8()], ids=str)
def test_there_is_no_gradient(format):
    def loss(x):
        return nc.quantize(x, format)[1].sum()

    with pytest.raises(TypeError, match="no gradient"):
        loss(torch.tensor(X, requires_grad=True))
    with pytest.raises(TypeError, match="no gradient"):
        nc.grad(loss)(X)
    with pytest.raises(TypeError, match="no gradient"):
        jax.grad(lambda x: nc.quantize(x, format)[1].astype(F32).sum())(X)


# ---- torchao


def sample(dtype):
    """With no NVFP4 scale below 2^-6, since torchao raises those to it."""
    sizes = np.exp2(np.abs(2 * normal((200, 26), seed=1))).repeat(16, -1)
    y = (normal((200, 416)) * sizes).astype(dtype)
    return y, torch.tensor(y.astype(F32)).to(getattr(torch, dtype.name))


def assert_same_bytes(backend, ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert backend.get(found).tobytes() == on_host(expected.contiguous()).tobytes()


def torchao(module):
    return pytest.importorskip(f"torchao.{module}", reason="torchao is a dev dependency")


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("format", [nc.MXFP8(), nc.MXFP8("e5m2", swizzle=True)], ids=str)
def test_mxfp8_is_torchaos(backend, dtype, format):
    mx, (y, tensor) = torchao("prototype.mx_formats.mx_tensor"), sample(dtype)
    y[0, :32] = tensor[0, :32] = 0
    element = torch.float8_e5m2 if format.format == "e5m2" else torch.float8_e4m3fn
    scale, values = mx.to_mx(tensor, element, 32, mx.ScaleCalculationMode.RCEIL)
    scale = torchao("prototype.mx_formats.utils").to_blocked(scale) if format.swizzle else scale
    assert_same_bytes(backend, nc.quantize(backend.put(y), format), (values, scale))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("format", [nc.NVFP4(), nc.NVFP4(8.0, swizzle=True)], ids=str)
def test_nvfp4_is_torchaos(backend, dtype, format):
    fp4, (y, tensor) = torchao("prototype.mx_formats.nvfp4_tensor"), sample(dtype)
    scale, values = fp4.nvfp4_quantize(tensor, 16, torch.tensor(1 / format.global_scale))
    scale = torchao("prototype.mx_formats.utils").to_blocked(scale) if format.swizzle else scale
    assert_same_bytes(backend, nc.quantize(backend.put(y), format), (values, scale))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_int8_is_torchaos(backend, dtype):
    ao, (y, tensor) = torchao("quantization.quant_primitives"), sample(dtype)
    row = (1, y.shape[1])
    kind = ao.MappingType.SYMMETRIC
    scale, zero = ao.choose_qparams_affine(tensor.float(), kind, row, torch.int8, -127, 127)
    values = ao.quantize_affine(tensor.float(), row, scale, zero, torch.int8, -127, 127)
    assert_same_bytes(backend, nc.quantize(backend.put(y), nc.INT8()), (values, scale))


def test_fp8_with_powers_of_two_is_torchaos_mx_with_longer_blocks(backend):
    mx, (y, tensor) = torchao("prototype.mx_formats.mx_tensor"), sample(BF16)
    y, tensor = y[:, :384], tensor[:, :384].contiguous()
    scale, values = mx.to_mx(tensor, torch.float8_e4m3fn, 128, mx.ScaleCalculationMode.RCEIL)
    ours = nc.quantize(backend.put(y), nc.FP8(block=128, power_of_two=True))
    assert_same_bytes(backend, [ours[0], ours[1].copy()], (values, scale.float()))


# ---- Matmuls


def factors(format):
    """Two quantised matrices, and the product of the unquantised ones."""
    a, b = (normal((rows, 512), BF16) for rows in (256, 128))
    tensors = (torch.tensor(each.astype(F32), device="cuda").bfloat16() for each in (a, b))
    pairs = (nc.quantize(each, format) for each in tensors)
    return *pairs, as_double(a) @ as_double(b).T


def assert_product(product, expected, bound):
    assert (product.cpu().double() - expected).norm() < bound * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, 128])
def test_torchs_scaled_matmul_takes_powers_of_two(block):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch's scaled matmul takes both only on compute capability 9.0")
    format = nc.FP8(block=block, power_of_two=True, row_multiple=4)
    (a, a_scale), (b, b_scale), expected = factors(format)
    product = torch._scaled_mm(a, b.t(), a_scale, b_scale.t(), out_dtype=torch.bfloat16)
    assert_product(product, expected, 0.05)


@pytest.mark.gpu
def test_torchs_integer_matmul_takes_int8():
    (a, a_scale), (b, b_scale), expected = factors(nc.INT8())
    assert_product(torch._int_mm(a, b.t()) * a_scale * b_scale.t(), expected, 0.015)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "bound"), [(nc.MXFP8(swizzle=True), 0.05), (nc.NVFP4(swizzle=True), 0.15)], ids=str
)
def test_torchs_scaled_matmul_takes_swizzled_scales(format, bound):
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("only Blackwell multiplies these formats")
    (a, a_scale), (b, b_scale), expected = factors(format)
    product = torch._scaled_mm(a, b.t(), a_scale, b_scale, out_dtype=torch.bfloat16)
    assert_product(product, expected, bound)
