import numpy as np
import pytest
from checks import BF16, DTYPES, F16, F32, VIEWS, channels_last, check, inputs, normal, shifted

import normcupy as nc

LAYOUTS = pytest.mark.parametrize("layout", [np.asarray, channels_last], ids=["nchw", "nhwc"])


def check_image(backend, layout, shape, groups, dtype=BF16, *, extra=None, **options):
    arrays = inputs("group_norm", shape, dtype, mean=0.5) | (extra or {})
    arrays["x"] = layout(arrays["x"])
    dy = layout(normal(shape, options.get("dtype", dtype), seed=1))
    return check(backend, "group_norm", arrays, num_groups=groups, dy=dy, **options)


@LAYOUTS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_at_every_scale(backend, layout, dtype):
    for scale in (1e-3, 0.02, 10, 1e3):
        arrays = inputs("group_norm", (2, 24, 4, 6), dtype, scale=scale)
        arrays["x"] = layout(arrays["x"])
        check(backend, "group_norm", arrays, num_groups=4, activation="silu")


def test_a_group_of_one_element_gives_its_weight_no_gradient(backend):
    x, pre_bias = backend.put(normal((5, 8))), backend.put(normal((5, 8), seed=1))
    y, pullback = nc.vjp(
        lambda weight: nc.group_norm(x, 8, weight, pre_bias=pre_bias), backend.put(normal(8))
    )
    assert not backend.get(pullback(backend.put(normal(y.shape, seed=2)))[0]).any()


@LAYOUTS
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh"])
def test_activations(backend, layout, activation):
    check_image(backend, layout, (2, 16, 4, 6), 4, F32, activation=activation)


@LAYOUTS
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 4), 2),  # no positions
        ((2, 6, 4), 2),  # three channels a group
        ((1, 320, 64), 32),  # ten, so packs straddle groups
        ((2, 4, 3, 5, 2), 4),  # one, in a volume
        ((3, 33, 7, 7), 11),  # odd everything
        ((2, 200, 3), 100),  # the last slab is short
        ((2, 1030, 5), 1),  # a group with more channels than a tile
        ((1, 5200, 9), 2),  # and more than a cluster's tiles
        ((1, 150_000, 2), 1),  # and more than an H100's grid
    ],
    ids=str,
)
def test_any_channel_and_group_count(backend, layout, shape, groups):
    check_image(backend, layout, shape, groups)


@LAYOUTS
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 16, 64, 64), 2),  # a cluster holds a slab
        ((2, 20, 61, 67), 2),  # with loose ends
        ((1, 16, 181, 183), 2),  # too large for the emulated devices' clusters
        ((1, 8, 384, 400), 1),  # and for an H100's
    ],
    ids=str,
)
def test_groups_larger_than_a_block(any_backend, layout, shape, groups):
    pre_bias = normal(shape[:2], seed=8)
    check_image(
        any_backend, layout, shape, groups, F16, extra={"pre_bias": pre_bias}, activation="silu"
    )


@LAYOUTS
@pytest.mark.parametrize("shapes", [[(3, 40)] * 3, [(3, 40), (40,), (1, 40)]], ids=["all", "mixed"])
def test_parameters_for_each_sample(backend, layout, shapes):
    names = ("weight", "bias", "pre_bias")
    extra = {
        name: normal(shape, seed=i)
        for i, (name, shape) in enumerate(zip(names, shapes, strict=True))
    }
    check_image(backend, layout, (3, 40, 6, 4), 4, extra=extra, activation="silu", dtype=F32)


@pytest.mark.parametrize(
    ("absent", "wrt"),
    [(["weight"], None), (["weight", "bias"], None), ([], ["x"]), ([], ["weight"]), ([], ["bias"])],
    ids=str,
)
def test_absent_and_frozen_parameters(backend, absent, wrt):
    check_image(backend, np.asarray, (2, 16, 4, 6), 4, extra=dict.fromkeys(absent), wrt=wrt)


def test_channel_axis_last(backend):
    arrays = inputs("group_norm", (2, 5, 3, 16), channel_axis=-1) | {"pre_bias": normal((2, 16))}
    check(backend, "group_norm", arrays, num_groups=4, channel_axis=-1)


@LAYOUTS
def test_results_keep_the_layout_whatever_the_cotangent_has(backend, layout):
    x = layout(normal((4, 32, 24, 24), BF16))
    y, pullback = nc.vjp(lambda x: nc.group_norm(x, 8), backend.put(x))
    (dx,) = pullback(backend.put(normal(x.shape, BF16, seed=1)))
    assert y.strides == dx.strides == x.strides


@pytest.mark.parametrize("view", VIEWS)
def test_views(backend, view):
    arrays = inputs("group_norm", (2, 16, 4, 6), BF16)
    dy = VIEWS[view](normal((2, 16, 4, 6), BF16, seed=1))
    check(backend, "group_norm", arrays, num_groups=4, dy=dy)
    arrays |= {"x": VIEWS[view](arrays["x"]), "weight": shifted(arrays["weight"])}
    check(backend, "group_norm", arrays, num_groups=4, dy=dy)


@pytest.mark.parametrize("shape", [(12,), (12, 5), (12, 4, 6)], ids=str)
def test_one_sample_with_no_batch_axis(backend, shape):
    arrays = inputs("group_norm", shape, channel_axis=0) | {"pre_bias": normal(12, seed=6)}
    check(backend, "group_norm", arrays, num_groups=3, channel_axis=0, activation="silu")


def test_one_sample_takes_no_parameter_for_each_sample():
    with pytest.raises(ValueError, match=r"weight has shape \(4, 4\); it must be \(4,\), [a-z ]*$"):
        nc.group_norm(normal((4, 4)), 2, normal((4, 4)), channel_axis=0)
