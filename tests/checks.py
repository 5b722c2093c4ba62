"""Compares a call, forward and backward, with the oracle at the documented accuracy."""

import ml_dtypes
import numpy as np
import oracle
import torch

import normcupy as nc

BF16, F16, F32, F64 = map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32, np.float64))
DTYPES = (BF16, F16, F32, F64)
BOUND = {BF16: 4e-3, F16: 6e-4, F32: 1e-5, F64: 1e-12}


def normal(shape, dtype=F32, scale=1.0, mean=0.0, seed=0):
    sizes = tuple(int(size) for size in np.atleast_1d(shape))
    return np.asarray(np.random.default_rng([seed, *sizes]).normal(mean, scale, sizes)).astype(
        dtype
    )


def as_double(array):
    return torch.from_numpy(np.array(array, np.float64, order="C"))


def same_bits(a, b):
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()


def assert_close(actual, expected, *, what="", terms=None, conditioning=1.0, steps=1, real=None):
    """Relative L2 error, against `terms` where the expected value is left of larger ones."""
    assert actual.shape == tuple(expected.shape), what
    expected = torch.as_tensor(expected).detach()
    arithmetic = BOUND[real or (F64 if actual.dtype == F64 else F32)]
    bound = steps * BOUND[actual.dtype] + arithmetic * (conditioning - 1)
    size = max(float(expected.norm()), 0.0 if terms is None else float(terms.detach()))
    error = float((as_double(actual) - expected).norm())
    # Results below the dtype's smallest normal number are outside the guarantee.
    underflow = float(ml_dtypes.finfo(actual.dtype).smallest_subnormal) * actual.size**0.5
    assert error <= bound * size + underflow, (
        f"{what}: error {error / (size or 1):.3g} > {bound:.3g}"
    )


def call(name, arrays, **options):
    return getattr(nc, name)(**arrays, **options)


def check(backend, name, arrays, *, wrt=None, dy=None, **options):
    """Checks y and the gradients of the arrays in `wrt` (all, by default). Returns both."""
    arrays = {key: array for key, array in arrays.items() if array is not None}
    wrt = list(arrays) if wrt is None else list(wrt)
    placed = {key: backend.put(array) for key, array in arrays.items()}
    if wrt:
        result, pullback = nc.vjp(
            lambda some: call(name, placed | some, **options), {k: placed[k] for k in wrt}
        )
    else:
        result = call(name, placed, **options)
    y, total = result if "residual" in arrays else (result, None)
    y = backend.get(y)
    assert y.dtype == options.get("dtype", arrays["x"].dtype)

    leaves = {key: as_double(array) for key, array in arrays.items() if key != "residual"}
    if total is not None:
        total = backend.get(total)
        assert total.dtype == arrays["residual"].dtype
        assert_close(total, leaves["x"] + as_double(arrays["residual"]), what="total")
        leaves["x"] = as_double(total)
    leaves = {key: leaf.requires_grad_() for key, leaf in leaves.items()}
    expected, normalized = oracle.evaluate(name, leaves, options)
    tolerance = {
        "conditioning": normalized.conditioning if normalized else 1.0,
        "real": F64 if F64 in (y.dtype, *(a.dtype for a in arrays.values())) else F32,
    }
    assert_close(
        y, expected, what="y", steps=2 if options.get("rounding") == "stepwise" else 1, **tolerance
    )

    gradients = {}
    if wrt:
        dy = normal(y.shape, y.dtype, seed=1) if dy is None else dy
        dtotal = None if total is None else normal(y.shape, total.dtype, 0.1, seed=2)
        cotangents = backend.put(dy), backend.put(dtotal)
        (found,) = pullback(cotangents[0] if total is None else cotangents)
        assert same_bits(backend.get(cotangents[0]), np.array(dy)), "dy was overwritten"
        wanted, terms = expected_gradients(leaves, expected, normalized, dy, dtotal)
        for key in wrt:
            gradients[key] = backend.get(found[key])
            assert gradients[key].dtype == arrays[key].dtype
            assert_close(
                gradients[key], wanted[key], what=f"d{key}", terms=terms.get(key), **tolerance
            )
    for key, array in arrays.items():
        assert same_bits(backend.get(placed[key]), np.array(array)), f"{key} was overwritten"
    return y, gradients


def expected_gradients(leaves, y, normalized, dy, dtotal):
    """The gradients, and for those that pass through the norm, the size of r * g's share."""

    def gradients_of(output, cotangent, inputs):
        found = torch.autograd.grad(
            output, list(inputs.values()), cotangent, retain_graph=True, allow_unused=True
        )
        return dict(zip(inputs, found, strict=True))

    wanted, terms = gradients_of(y, as_double(dy), leaves), {}
    if normalized:
        uncancelled = gradients_of(y, as_double(dy), {"n": normalized.n})["n"] * normalized.rstd
        upstream = gradients_of(normalized.source, uncancelled.abs(), leaves)
        terms = {key: value.norm() for key, value in upstream.items() if value is not None}
    if dtotal is not None:
        wanted["x"] = wanted["residual"] = wanted["x"] + as_double(dtotal)
        terms["residual"] = terms["x"]
    return wanted, terms


def inputs(name, shape, dtype=F32, *, scale=1.0, mean=0.0, parameter_dtype=None, channel_axis=1):
    """Random arguments for an op, with a weight and a bias where it takes them."""
    arrays = {"x": normal(shape, dtype, scale, mean)}
    if name.startswith("add"):
        arrays["residual"] = normal(shape, dtype, scale, seed=3)
    if name.endswith("norm"):
        size = shape[channel_axis if name == "group_norm" else -1]
        arrays["weight"] = normal(size, parameter_dtype or dtype, 0.5, 1.0, seed=4)
        arrays["bias"] = normal(size, parameter_dtype or dtype, 0.5, seed=5)
    return arrays


def channels_last(image):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(image, 1, -1)), -1, 1)


def shifted(array, elements=1):
    """The same values, starting that many elements into a buffer."""
    view = np.zeros(array.size + elements, array.dtype)[elements:].reshape(array.shape)
    view[...] = array
    return view


def padded(array, columns):
    """The same values, as the left part of wider rows."""
    view = np.full((*array.shape[:-1], array.shape[-1] + columns), 7, array.dtype)[..., :-columns]
    view[...] = array
    return view


# The same image in other layouts, but for the last, whose values repeat.
VIEWS = {
    "shifted": shifted,
    "cropped": lambda a: padded(a, 3),
    "some channels": lambda a: np.concatenate([a, a], 1)[:, : a.shape[1]],
    "some channels, last": lambda a: channels_last(np.concatenate([a, a], 1))[
        :, 1 : a.shape[1] + 1
    ],
    "width before height": lambda a: a.swapaxes(2, 3).copy().swapaxes(2, 3),
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "column-major": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
}


def check_fp8(backend, name, arrays, fp8, **options):
    """The scales are the oracle's, and each value is the nearest that its format has."""
    arrays = {key: array for key, array in arrays.items() if array is not None}
    given, block = fp8.get("scale"), fp8.get("block")
    quantize = nc.FP8(
        **fp8 | ({"scale": backend.put(given)} if isinstance(given, np.ndarray) else {})
    )
    result = call(
        name,
        {key: backend.put(array) for key, array in arrays.items()},
        quantize=quantize,
        **options,
    )
    doubles = {key: as_double(array) for key, array in arrays.items()}
    if "residual" in arrays:
        result, total = result
        doubles["x"] = as_double(backend.get(total))
        assert_close(backend.get(total), as_double(arrays["x"]) + doubles.pop("residual"))
    axis = options.get("axis", -1)
    y = np.moveaxis(oracle.evaluate(name, doubles, options)[0].numpy(), axis, -1)

    dtype = ml_dtypes.float8_e5m2 if quantize.format == "e5m2" else ml_dtypes.float8_e4m3fn
    limits = ml_dtypes.finfo(dtype)
    values, scale = map(backend.get, result)
    assert values.dtype == (np.uint8 if backend.name == "gpu" else dtype)
    assert scale.dtype == F32
    values = np.moveaxis(values.view(dtype).astype(F64), axis, -1)
    blocks = (*y.shape[:-1], -1, block or y.shape[-1])
    noise = 1e-5 * np.abs(y).max()
    if given is None:
        scale, peak = np.moveaxis(scale, axis, -1), np.abs(y.reshape(blocks)).max(-1)
        assert scale.shape == peak.shape
        assert (np.where(scale == 1, peak, np.abs(scale * float(limits.max) - peak)) <= noise).all()
    else:
        np.testing.assert_array_equal(scale, np.float32(given))
    scale = scale[..., None].astype(F64)
    exact = (y.reshape(blocks) / scale).clip(float(limits.min), float(limits.max))
    spacing = 2.0 ** np.floor(np.log2(np.maximum(np.abs(exact), float(limits.tiny)))) * float(
        limits.eps
    )
    assert (np.abs(values.reshape(blocks) - exact) <= spacing / 2 + noise / scale).all()
