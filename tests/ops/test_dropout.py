"""Dropout, against a mask that is drawn here one element at a time."""

import functools

import numpy as np
import pytest
from checks import BF16, F32, F64, as_double, assert_close, normal
from masks import oracle_mask, philox

import normcupy as nc
from normcupy.autodiff._transforms import vjp_without_copies


def test_the_oracle_gives_the_generators_published_values():
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    counter, key = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    assert philox(counter, key) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def check(backend, function, x, factor):
    y, pullback = vjp_without_copies(function, backend.put(x))
    dy = normal(x.shape, x.dtype, seed=5) if x.ndim else x
    for found, given in ((y, x), (pullback(backend.put(dy))[0], dy)):
        assert found.dtype == x.dtype
        assert_close(backend.get(found), as_double(given) * as_double(factor))


ARRAYS = {
    "bfloat16": lambda: normal((5, 64), BF16),
    "float32": lambda: normal((3, 4, 12)),
    "float64": lambda: normal((3, 10), F64),
    "odd": lambda: normal((7, 33), BF16),
    "transposed": lambda: normal((64, 40), BF16).T,
    "sliced": lambda: normal((5, 70), BF16)[::2, 3:67],
    "no axes": lambda: np.array(2.0, F32),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_the_mask_follows_the_row_major_index(backend, name):
    x = ARRAYS[name]()
    dropout = functools.partial(nc.dropout, rate=0.3, key=7)
    check(backend, dropout, x, oracle_mask(x.shape, 0.3, 7))


@pytest.mark.parametrize(
    ("key", "dtype"),
    [(-5, "int8"), (-5, "int64"), (2**32 - 1, "uint32"), (2**64 - 9, "uint64"), (3 << 40, "int64")],
)
def test_a_key_is_its_value_in_any_form(backend, key, dtype):
    x, fused = normal((4, 24)), nc.fuse(lambda x, key: nc.dropout(x, 0.5, key=key))
    for given in (key, backend.put(np.array([[key]], dtype))):
        for function in (functools.partial(nc.dropout, rate=0.5), fused):
            found = backend.get(function(backend.put(x), key=given))
            assert_close(found, as_double(x * oracle_mask(x.shape, 0.5, key)))


def test_the_ends_of_the_range(backend):
    x = normal((4, 24))
    for rate, factor in ((0, 1.0), (1, 0.0)):
        check(backend, functools.partial(nc.dropout, rate=rate, key=1), x, np.array(factor))


def test_the_rate_is_met_and_masks_are_independent(real_backend):
    ones, rate = real_backend.put(np.ones((512, 1024), F32)), 0.1
    masks = [real_backend.get(nc.dropout(ones, rate, key=key)) == 0 for key in (0, 1, 2**32)]
    pairs = [(masks[0], masks[1]), (masks[0], masks[2]), (masks[0][1:], masks[0][:-1])]
    pairs += [(masks[0][:, step:], masks[0][:, :-step]) for step in (1, 2, 8)]
    deviations = 5 / np.sqrt(ones.size)
    assert all(abs(mask.mean() - rate) < deviations * np.sqrt(rate) for mask in masks)
    assert all(abs((a & b).mean() - rate**2) < deviations * rate for a, b in pairs)


@pytest.mark.parametrize("axis", [-1, 1, (0, 2)])
def test_in_company(backend, axis):
    """There are three masks: two of x's shape, and one of the weight's."""

    @nc.fuse
    def block(x, residual, weight, key, rate):
        total = residual + nc.dropout(x, rate, key=key)
        y = nc.layer_norm(total, axis=axis) * nc.dropout(weight, rate, key=key + 1)
        return nc.dropout(y, 0.5, key=3)

    arrays = [normal((3, 6, 40), seed=k) for k in range(2)] + [normal((6, 40))]
    key = backend.put(np.array([11]))
    y, pullback = vjp_without_copies(lambda a: block(*a, key, 0.25), [*map(backend.put, arrays)])
    dy = normal(y.shape, seed=4)
    (found,) = pullback(backend.put(dy))

    x, residual, weight = leaves = [as_double(each).requires_grad_() for each in arrays]
    total = residual + x * as_double(oracle_mask(x.shape, 0.25, 11))
    total = total - total.mean(axis, keepdim=True)
    wanted = total * (total.square().mean(axis, keepdim=True) + 1e-5).rsqrt()
    wanted = wanted * weight * as_double(oracle_mask(weight.shape, 0.25, 12))
    wanted = wanted * as_double(oracle_mask(x.shape, 0.5, 3))
    wanted.backward(as_double(dy))
    assert_close(backend.get(y), wanted)
    for gradient, leaf in zip(found, leaves, strict=True):
        assert_close(backend.get(gradient), leaf.grad)


def test_a_new_key_or_rate_compiles_nothing():
    x, fused = np.ones((8, 64), F32), nc.fuse(lambda x, key: nc.dropout(x, 0.1, key=key))
    assert len({nc.explain(fused, x, key).cuda() for key in (1, 2)}) == 1
    assert len({nc.explain(fused, x, key).cuda() for key in (2**40, 2**50 + 1)}) == 1
    assert "Native(i64(" in nc.explain(fused, x, -5).cuda()  # A GPU's casts of floats saturate.
    key = np.array(1)
    assert len({nc.explain(nc.dropout, x, rate, key=key).cuda() for rate in (0.1, 0.2)}) == 1


X = np.ones((3, 4), F32)
REFUSED = {
    "rate must be from 0 to 1, got 1.5": lambda out: nc.dropout(X, 1.5, key=0, out=out),
    "rate must be from 0 to 1, got -0.5": lambda out: nc.fuse(
        lambda x, rate: nc.dropout(x, rate, key=0)
    )(X, -0.5, out=out),
    "rate must be a finite": lambda out: nc.dropout(X, np.nan, key=0, out=out),
    "key is a float": lambda out: nc.dropout(X, 0.5, key=0.5, out=out),
    "key is a NoneType": lambda out: nc.dropout(X, 0.5, key=None, out=out),
    r"key has shape \(3,\)": lambda out: nc.dropout(X, 0.5, key=np.arange(3), out=out),
    "must fit in 64 bits": lambda out: nc.dropout(X, 0.5, key=2**64, out=out),
    "cannot split what it has": lambda out: nc.fuse(lambda x: nc.swiglu(nc.dropout(x, 0.5, key=0)))(
        X
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input(message):
    out = np.zeros_like(X)
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message](out)
    assert not out.any()
