"""The planners' limits on real devices' figures."""

import re

import numpy as np
import plans
import pytest
from backends import backend_named
from checks import check, normal
from hypothesis import given, settings
from hypothesis import strategies as st

import normcupy as nc
from normcupy._base.dtypes import FLOATS
from normcupy._base.quantization import Quantization
from normcupy._cuda.device import Device
from normcupy._frameworks import cache
from normcupy._ops import ROW_NORM

pytestmark = pytest.mark.no_gpu

WHOLE_DEVICES, DTYPES = st.sampled_from(list(plans.DEVICES.values())), st.sampled_from(FLOATS)
DEVICES = WHOLE_DEVICES | st.builds(Device.partition, WHOLE_DEVICES, st.integers(1, 40))
SIZES = st.builds(lambda a, b: a << b, st.integers(1, 130), st.integers(0, 14))


def assert_fits(device, planned):
    for launch in plans.launches(planned):
        assert 0 < launch.blocks < 2**31
        assert 0 < launch.threads <= 1024
        assert launch.threads % 32 == 0
        assert launch.blocks % launch.cluster == 0
        assert launch.cluster <= device.largest_cluster
        plans.assert_shared_memory_fits(device, launch, launch.static_bytes)
        assert len(launch.arguments) < 3900
        blocks_per_sm = int((re.findall(r"MIN_BLOCKS = (\d+)", launch.kernel.constants) or [1])[0])
        assert blocks_per_sm * launch.threads <= 1024
        if launch.cooperative:
            assert launch.blocks <= blocks_per_sm * device.multiprocessors


@settings(max_examples=300)
@given(DEVICES, DTYPES, SIZES, SIZES, st.booleans(), st.sets(st.sampled_from(["residual", "gate"])))
def test_row_plans_fit_every_device(device, dtype, rows, width, centered, like_x):
    rows = min(rows, 2**35 // width)
    assert_fits(device, plans.row_norm(device, (rows, width), dtype, like_x, centered=centered))
    assert_fits(device, plans.row_norm(device, (width, rows), dtype, like_x, (width, 1), axis=(0,)))
    assert_fits(
        device,
        plans.gated(
            device, (rows, 2 * width), dtype, quantization=Quantization() if centered else None
        ),
    )


@settings(max_examples=500)
@given(DEVICES, DTYPES, st.integers(1, 70_000), st.integers(1, 70), SIZES, SIZES, st.booleans())
def test_group_plans_fit_every_device(
    device, dtype, samples, groups, group_channels, positions, last
):
    positions = min(positions, max(2**33 // (groups * group_channels), 1))
    samples = min(samples, max(2**33 // (groups * group_channels * positions), 1))
    shape = (samples, groups * group_channels, positions)
    assert_fits(device, plans.group_norm(device, shape, dtype, last, True, groups))


@settings(max_examples=600)
@given(DEVICES, st.randoms(use_true_random=True))
def test_group_plans_of_mixed_dtypes_and_layouts_fit_every_device(device, draw):
    assert_fits(device, plans.random_image(device, draw))


def test_a_repeat_call_notices_a_stream_with_part_of_the_device(monkeypatch):
    backend = backend_named("hopper")
    emulator, x = backend.emulator, normal((1, 2, 20_000))
    for share in (0, 2, 0):
        monkeypatch.setattr(emulator, "share", share)
        emulator.launches.clear(), emulator.partition_sizes.clear()  # as for a new stream
        check(backend, "group_norm", {"x": x}, wrt=(), num_groups=2)
        assert any(launch.cluster > 1 for launch in emulator.launches) == (not share)
        assert_fits(emulator.facts.partition(share) if share else emulator.facts, [emulator])


FAMILIES = {
    "rows": lambda n: plans.row_norm(plans.H100, (n, 4096), centered=True),
    "odd rows": lambda n: plans.row_norm(plans.H100, (n, 111)),
    "gated": lambda n: plans.gated(plans.H100, (n, 6840)),
    "images": lambda n: plans.group_norm(plans.H100, (n, 320, 64, 64)),
    "channels last": lambda n: plans.group_norm(plans.H100, (n, 320, 64, 64), channels_last=True),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_batch_size_compiles_nothing_new(family):
    kernels = [[plan.kernels for plan in FAMILIES[family](n)] for n in (1, 2, 3, 255, 4097)]
    assert all(each == kernels[0] for each in kernels)


def test_a_gradient_that_takes_its_own_pass_leaves_the_tiling_of_dx_alone():
    tilings, passes = set(), set()
    for rows in (2, 16, 32, 64):
        shape, weight = (8, rows, 262144), (8, 1, 262144)
        specs = {
            "x": plans.spec(shape),
            "weight": plans.spec(weight),
            "bias": plans.spec(shape[2:]),
        }
        options = ROW_NORM.options_type(centered=True)
        _, backward = plans.both_passes(ROW_NORM, specs, options, plans.H100)
        launches = [each for each in backward.launches if each.kernel.name != "sum"]
        tilings.add(launches[-1].summary)
        passes.add(len(launches))
    assert len(tilings) == 1 < len(passes)


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "_KEYS_KEPT", 8)
    backend = backend_named("turing")
    backend.emulator._launchers.clear()
    for rows in range(1, 30):
        nc.swiglu(backend.put(normal((rows, 2))))
    assert len(backend.emulator._launchers) == 8


def test_explain_shows_kernels_bytes_and_forced_copies():
    qkv, weight = np.empty((64, 3, 8, 128), np.float16), np.empty((8, 128), np.float32)
    read_in_place = nc.explain(nc.rms_norm, qkv[:, 0], weight, eps=1e-5)
    assert [step.kernel for step in read_in_place.steps] == ["row_norm_forward"]
    assert (read_in_place.bytes_moved, read_in_place.copies) == (
        2 * qkv[:, 0].nbytes + weight.nbytes,
        [],
    )

    cropped = nc.explain(nc.group_norm, qkv[..., :100], 3)
    assert [step.kernel for step in cropped.steps] == ["copy", "group_norm_forward"]
    assert "Copies forced by layout: x" in str(cropped)
    assert cropped._repr_html_().count("<tr>") == 3
    with pytest.raises(ValueError, match="weight has shape"):
        nc.explain(nc.rms_norm, qkv, weight.T)
