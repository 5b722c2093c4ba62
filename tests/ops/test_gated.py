import numpy as np
import pytest
from checks import BF16, DTYPES, F32, check, normal, padded, shifted

KINDS = pytest.mark.parametrize(
    ("name", "options"),
    [("geglu", {}), ("geglu", {"approximate": "none"}), ("swiglu", {}), ("reglu", {})],
    ids=["tanh", "erf", "silu", "relu"],
)
PACKINGS = pytest.mark.parametrize("packing", ["gate_up", "up_gate", "interleaved"])


@KINDS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_activation_and_dtype(backend, name, options, dtype):
    for scale in (0.02, 1, 10) if dtype == np.float16 else (1e-3, 1, 10, 1e3):
        check(backend, name, {"x": normal((5, 2, 96), dtype, scale)}, **options)


@PACKINGS
@pytest.mark.parametrize("width", [2, 222, 4096, 6840])
def test_packings_at_any_alignment(backend, packing, width):
    check(backend, "swiglu", {"x": normal((3, width), BF16)}, packing=packing)


@pytest.mark.parametrize("wrt", [None, ["x"], ["up"]])
def test_two_arrays(backend, wrt):
    arrays = {"x": normal((4, 3, 40), BF16), "up": padded(normal((4, 3, 40), seed=1), 2)}
    check(backend, "geglu", arrays, wrt=wrt)


@pytest.mark.parametrize("shape", [(), (5,), (300, 1)], ids=str)
def test_two_arrays_of_any_shape(backend, shape):
    check(backend, "swiglu", {"x": normal(shape), "up": normal(shape, seed=1)})


@PACKINGS
@pytest.mark.parametrize("view", [shifted, np.asfortranarray, np.flip])
def test_views(backend, packing, view):
    dy = np.broadcast_to(np.ones((), BF16), (5, 24))
    check(backend, "geglu", {"x": view(normal((5, 48), BF16))}, packing=packing, dy=dy)


@PACKINGS
def test_clamped_swiglu(backend, packing):
    x = normal((6, 128), BF16, 6)
    x[0, ::3], x[1, ::3] = 7, -7  # at the limit the gradient still passes, as through torch.clamp
    check(backend, "swiglu", {"x": x}, packing=packing, limit=7, alpha=1.702, up_offset=1)


@KINDS
@pytest.mark.parametrize("gate", [-2.7, -5, 30, -30, 1e4, -1e4, 2e19, -2e19])
def test_each_gate_alone_far_into_the_tails(backend, name, options, gate):
    arrays = {"x": np.full((1, 4), gate, F32), "up": np.ones((1, 4), F32)}
    y, gradients = check(backend, name, arrays, **options)
    assert all(np.isfinite(array).all() for array in (y, *gradients.values()))
