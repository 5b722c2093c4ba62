"""Softmax, its kin and cross-entropy, against torch in float64."""

import functools

import numpy as np
import pytest
import torch
from checks import BF16, F16, F32, F64, as_double, assert_close, normal, same_bits
from torch.nn import functional

import normcupy as nc
from normcupy.autodiff._transforms import vjp_without_copies

ORACLES = {
    "softmax": lambda x, axis=-1: (x - x.logsumexp(axis, keepdim=True)).exp(),
    "log_softmax": lambda x, axis=-1: x - x.logsumexp(axis, keepdim=True),
    "logsumexp": lambda x, axis=-1, keepdims=False: x.logsumexp(axis, keepdim=keepdims),
}
# On the emulated cards these are a part of a warp, a block, a cluster and several launches.
WIDTHS = [1, 7, 128, 1000, 20_000, 70_001]


def both_passes(backend, function, x):
    y, pullback = vjp_without_copies(function, backend.put(x))
    dy = normal(y.shape, y.dtype, seed=3) if y.ndim else np.array(1.5, y.dtype)
    return backend.get(y), dy, backend.get(pullback(backend.put(dy))[0])


def check(backend, function, oracle, x):
    y, dy, dx = both_passes(backend, function, x)
    leaf = as_double(x).requires_grad_()
    wanted = oracle(leaf)
    (gradient,) = torch.autograd.grad(wanted, leaf, as_double(dy))
    real = F64 if x.dtype == F64 else F32
    assert dx.dtype == x.dtype
    assert_close(y, wanted, what="y", real=real)
    # The gradient's terms cancel in a row with one likely class.
    size = as_double(dy).abs().max() / (x.size**0.5 if not y.ndim else x.size / len(x)) ** 0.5
    assert_close(dx, gradient, what="dx", real=real, terms=size, sizes=size)
    return y, dx


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ORACLES)
def test_each_width(backend, name, width):
    check(backend, getattr(nc, name), ORACLES[name], normal((3, width), scale=2))


@pytest.mark.parametrize("dtype", [BF16, F16, F64], ids=str)
@pytest.mark.parametrize("name", ORACLES)
def test_each_dtype(backend, name, dtype):
    y, _ = check(backend, getattr(nc, name), ORACLES[name], normal((5, 264), dtype))
    assert y.dtype == dtype


@pytest.mark.parametrize("axis", [0, 1, (0, 2)])
@pytest.mark.parametrize("name", ORACLES)
def test_other_axes_of_a_strided_array(backend, name, axis):
    x = normal((6, 10, 33))[:, ::2, 1:]
    functions = (functools.partial(f, axis=axis) for f in (getattr(nc, name), ORACLES[name]))
    check(backend, *functions, x)


def test_logsumexp_keeps_its_axes_if_asked(real_backend):
    options = {"axis": 1, "keepdims": True}
    functions = (functools.partial(f, **options) for f in (nc.logsumexp, ORACLES["logsumexp"]))
    check(real_backend, *functions, normal((3, 9, 4)))


@pytest.mark.parametrize("mean", [1e4, -1e4])
def test_large_logits_keep_their_digits(backend, mean):
    x, labels = normal((4, 1000), mean=mean, scale=3), np.array([0, 5, 999, 17])
    for name, oracle in ORACLES.items():
        check(backend, getattr(nc, name), oracle, x)
    check(backend, loss_of(backend, labels), functools.partial(oracle_loss, labels=labels), x)


@pytest.mark.parametrize("width", [40, 20_000])
def test_masks_infinities_and_nan_act_as_in_torch(any_backend, width):
    x = normal((6, width))
    x[0, 3:], x[1], x[2, 7], x[3, 9] = -np.inf, -np.inf, np.inf, np.nan
    x[4] = np.finfo(F32).min
    for name in ORACLES:
        y, dy, dx = both_passes(any_backend, getattr(nc, name), x)
        leaf = torch.from_numpy(x).double().requires_grad_()
        wanted = getattr(torch, name)(leaf, -1)
        np.testing.assert_allclose(y, wanted.detach(), rtol=1e-5, atol=1e-6)
        (gradient,) = torch.autograd.grad(wanted, leaf, as_double(dy))
        np.testing.assert_allclose(dx[[0, 5]], gradient[[0, 5]], rtol=1e-4, atol=1e-5)
        assert name == "log_softmax" or not dx[0, 3:].any()


def test_a_subnormal_probability_is_kept(backend):
    y = backend.get(nc.softmax(backend.put(np.array([0, -95], F32))))
    np.testing.assert_allclose(y, [1, np.exp(-95.0)], rtol=1e-3)


def test_softmax_in_place_and_in_another_dtype(backend):
    x = normal((3, 72), BF16)
    placed, wanted = backend.put(x), as_double(x).softmax(-1)
    wide = backend.get(nc.softmax(placed, dtype="float32"))
    assert wide.dtype == F32
    assert_close(wide, wanted)
    assert nc.softmax(placed, out=placed) is placed
    assert_close(backend.get(placed), wanted)


def loss_of(backend, labels, **options):
    return lambda logits: nc.cross_entropy(logits, backend.put(labels), **options)


def oracle_loss(z, labels, softcap=None, z_loss=0.0, reduction="mean", **options):
    labels = torch.from_numpy(labels.astype(np.int64))
    z = softcap * (z / softcap).tanh() if softcap else z
    flat = z.reshape(-1, z.shape[-1]), labels.reshape(-1)
    losses = functional.cross_entropy(*flat, reduction="none", **options).reshape(labels.shape)
    counted = labels != options.get("ignore_index", -100)
    losses = losses + z_loss * z.logsumexp(-1).square() * counted
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


def labels_for(shape, dtype=np.int64, ignored=-100):
    labels = np.random.default_rng(0).integers(0, shape[-1], shape[:-1]).astype(dtype)
    labels.flat[0], labels.flat[-1] = shape[-1] - 1, ignored
    return labels


def check_loss(backend, x, labels, **options):
    oracle = functools.partial(oracle_loss, labels=labels, **options)
    y, dx = check(backend, loss_of(backend, labels, **options), oracle, x)
    assert y.dtype == (F64 if x.dtype == F64 else F32)
    return y, dx


@pytest.mark.parametrize("classes", WIDTHS)
def test_the_loss_for_each_count_of_classes(any_backend, classes):
    x = normal((4, classes), BF16, scale=2)
    check_loss(any_backend, x, labels_for(x.shape), reduction="none")


@pytest.mark.parametrize("classes", [1027, 16_389])
def test_an_odd_count_of_classes_takes_nothing_from_beside_its_row(backend, classes):
    """Such rows start at every alignment, and are read in chunks that straddle their vectors."""
    x = np.full((9, classes + 2), np.nan, BF16)[:, 1:-1]
    x[...] = normal(x.shape, BF16, mean=-1e4, scale=50)
    x[:, 8:-8:3] = -np.inf
    check_loss(backend, x, np.array([0, 1, 7, -8, -4, -3, -2, -1, 2]) % classes, reduction="none")


OPTIONS = [
    {},
    {"reduction": "sum", "ignore_index": 3},
    {"label_smoothing": 0.1},
    {"softcap": 2.0, "reduction": "none"},
    {"z_loss": 0.01, "label_smoothing": 1.0, "softcap": 30.0},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_the_options_of_the_loss(backend, dtype, options):
    x = normal((2, 4, 97), dtype, scale=2)[:, :-1]
    ignored = options.get("ignore_index", -100)
    check_loss(backend, x, labels_for((2, 4, 97), np.int32, ignored)[:, 1:], **options)


def test_one_row_and_narrow_labels(backend):
    check_loss(backend, normal((200,)), np.array(156, np.uint8))  # It is -100 in eight bits.


@pytest.mark.parametrize("label", [-1, 50, 2**32 + 3, -(2**63)])
def test_a_label_out_of_range_shows_in_its_own_row(backend, label):
    x, labels = normal((3, 50)), np.array([4, label, 49])
    y, _, dx = both_passes(backend, loss_of(backend, labels, reduction="none"), x)
    assert np.isnan(y).tolist() == np.isnan(dx).all(-1).tolist() == [False, True, False]
    assert_close(y[::2], oracle_loss(as_double(x[::2]), labels[::2], reduction="none"))


def test_ignored_rows_have_no_gradient_whatever_they_hold(backend):
    x, labels = normal((3, 50)), np.full(3, -100)
    x[0], x[1, 2] = -np.inf, np.nan
    for reduction, wanted in (("mean", np.nan), ("sum", 0)):
        y, _, dx = both_passes(backend, loss_of(backend, labels, reduction=reduction), x)
        np.testing.assert_equal(y, wanted)
        assert not dx.any()


def test_no_rows(real_backend):
    x, labels = (real_backend.put(np.zeros(*each)) for each in (((0, 9), F32), (0, np.int64)))
    assert nc.cross_entropy(x, labels, reduction="sum") == 0
    assert nc.softmax(x).shape == (0, 9)


def test_a_row_does_not_depend_on_the_batch(backend):
    x = normal((37, 1000), BF16)
    for function in (nc.softmax, lambda z: nc.log_softmax(z)):
        (y, *_), (alone, *_) = (both_passes(backend, function, each) for each in (x, x[5:6]))
        assert same_bits(y[5:6], alone)


def test_in_company(backend):
    """The bias broadcasts along a part of the row, and the loss is weighted after it."""

    def ours(x, bias, labels, weights):
        losses = nc.cross_entropy(nc.rms_norm(x) + bias, labels, reduction="none")
        return losses * weights + nc.logsumexp(x) + nc.logsumexp(bias * 2)

    def narrow(x, scale):
        return nc.softmax(scale, axis=(1, 2)) * x + nc.log_softmax(scale, axis=(1, 2))

    labels, weights, bias = labels_for((2, 3, 40)), normal((3,)), normal((40,), seed=1)
    scale = normal((2, 3, 1), seed=2)
    put, x = backend.put, normal((2, 3, 40))

    def oracle(x):
        z = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() + as_double(bias)
        losses = oracle_loss(z, labels, reduction="none") * as_double(weights)
        return losses + x.logsumexp(-1) + (as_double(bias) * 2).logsumexp(-1)

    check(backend, lambda x: nc.fuse(ours)(x, put(bias), put(labels), put(weights)), oracle, x)
    check(
        backend,
        lambda scale: nc.fuse(narrow)(put(x), scale),
        lambda s: s.softmax(1) * as_double(x) + s.log_softmax(1),
        scale,
    )


@pytest.mark.parametrize("shape", [(300,), (30, 8), (5, 6, 8)])
def test_broadcasting_puts_leading_axes_back_at_no_cost(backend, shape):
    x, axes = normal(shape), (0, 1) if len(shape) == 3 else 0
    fused = nc.fuse(lambda x: x - nc.logsumexp(x, axis=axes))
    check(backend, fused, lambda x: x - x.logsumexp(axes), x)
    kept = nc.fuse(lambda x: x - nc.logsumexp(x, axis=axes, keepdims=True))
    assert nc.explain(fused, x).cuda() == nc.explain(kept, x).cuda()


def test_a_fused_function_may_return_a_mean_loss(backend):
    x, labels = normal((5, 64)), labels_for((5, 64))
    fused = nc.fuse(lambda x, labels: nc.cross_entropy(x * 0.5, labels))
    check(backend, lambda x: fused(x, backend.put(labels)), lambda x: oracle_loss(x / 2, labels), x)


def test_each_pass_of_the_loss_is_one_kernel_that_reads_the_logits_once():
    logits, labels = np.empty((64, 50_257), BF16), np.zeros(64, np.int64)
    explained = nc.explain(nc.cross_entropy, logits, labels)
    assert len(explained.steps) == 1
    assert explained.bytes_moved < 1.001 * logits.nbytes
    assert "row_" not in explained.formulas[0].split("Backward")[1]


X, LABELS = np.ones((3, 4), F32), np.zeros(3, np.int64)
REFUSED = {
    r"labels has shape \(2,\); it must be \(3,\)": lambda: nc.cross_entropy(X, LABELS[:2]),
    r"labels has shape \(1,\)": lambda: nc.cross_entropy(X, LABELS[:1]),
    "labels has 2 axes": lambda: nc.cross_entropy(X, LABELS[:, None]),
    "labels has dtype float32": lambda: nc.cross_entropy(X, X[:, 0]),
    "logits has dtype int64": lambda: nc.cross_entropy(LABELS, LABELS[0, ...]),
    "reduction is 'average'": lambda: nc.cross_entropy(X, LABELS, reduction="average"),
    "label_smoothing must be from 0 to 1": lambda: nc.cross_entropy(X, LABELS, label_smoothing=2),
    "softcap must be at least": lambda: nc.cross_entropy(X, LABELS, softcap=0.0),
    "z_loss must be at least 0": lambda: nc.cross_entropy(X, LABELS, z_loss=-1.0),
    "ignore_index must be an int": lambda: nc.cross_entropy(X, LABELS, ignore_index=0.5),
    "axis .* is out of range": lambda: nc.softmax(X, axis=2),
    "x has dtype int64": lambda: nc.log_softmax(LABELS),
    "the sum or mean of a loss": lambda: nc.fuse(lambda x, y: nc.cross_entropy(x, y) * 2)(
        X, LABELS
    ),
    "lost its axes to a reduction": lambda: nc.fuse(lambda x: nc.softmax(nc.logsumexp(x)))(X),
    "lost its axes with one that kept": lambda: nc.fuse(lambda x: nc.logsumexp(x) + nc.softmax(x))(
        X
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()
