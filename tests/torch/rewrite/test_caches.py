"""A token's key and value, which one kernel writes into their caches."""

import numpy as np
import pytest
import torch
from backends import backend_named
from checks import BF16, F16, F32, F64, normal, same_bits
from eager import agrees
from emulator import KernelFault
from nvrtc import compiled
from torch.nn import functional as F

from normcupy._frameworks.dispatch import call as call_op
from normcupy._ops.append import APPEND
from normcupy.torch._rewrite.passes.caches import store_token


def appended(backend, key, value, position, mask, caches, axis=2):
    arrays = [*map(backend.put, (key, value, np.array([position]), mask))]
    outs = tuple(map(backend.put, caches))
    found = call_op(APPEND, arrays, outs, (), axis, caches[0].shape[axis])
    return [None if each is None else backend.get(each) for each in found]


@pytest.mark.parametrize(
    ("dtype", "length", "has_mask"), [(F16, 700, True), (F32, 1, True), (F64, 5, False)]
)
def test_the_kernel_writes_one_position_and_converts_the_mask(backend, dtype, length, has_mask):
    key, value = normal((2, 3, 1, 50), dtype), normal((2, 1, 3, 53), dtype)[..., 3:].swapaxes(1, 2)
    caches = normal((2, 3, length, 50), dtype), normal((2, length, 3, 50), dtype).swapaxes(1, 2)
    mask = normal((2, 1, 1, length)) > 0 if has_mask else None
    *found, bias = appended(backend, key, value, length - 1, mask, caches)
    for own, cache, token in zip(found, caches, (key, value), strict=True):
        assert same_bits(own, np.concatenate([cache[:, :, :-1], token], 2))
    assert same_bits(bias, np.where(mask, 0, -np.inf).astype(dtype)) if has_mask else bias is None


@pytest.mark.no_gpu
@pytest.mark.parametrize("position", [-1, 4])
@pytest.mark.parametrize("name", ["numpy", "hopper"])
def test_a_position_outside_the_cache_is_an_error(name, position):
    token, cache = normal((1, 8)), normal((4, 8))
    with pytest.raises((IndexError, KernelFault), match=r"bounds for a cache|no such position"):
        appended(backend_named(name), token, token, position, None, (cache, cache), axis=0)


@pytest.mark.no_gpu
@pytest.mark.parametrize("capability", [75, 90])
def test_the_kernel_compiles(capability):
    hopper, token, cache = backend_named("hopper"), normal((1, 8), BF16), normal((4, 8), BF16)
    appended(hopper, token, token, 0, np.ones(4, bool), (cache, cache), axis=0)
    assert "trap;" in compiled(hopper.emulator.launches[-1].kernel, capability)[0]


def at_a_position(keys, values, position, key, value, mask):
    keys.index_copy_(2, position, key)
    values.index_copy_(2, position, value)
    return F.scaled_dot_product_attention(key, keys, values, mask)


def at_its_length(keys, values, length, key, value, mask):
    position = torch.arange(1, device=length.device) + length
    length.add_(1)
    return at_a_position(keys, values, position, key, value, mask)


def arguments(device):
    keys, values, key, value = (torch.randn(2, 3, n, 8, device=device) for n in (16, 16, 1, 1))
    mask = torch.arange(32, device=device).view(2, 1, 1, 16) % 5 > 0
    return [keys, values, torch.tensor([6], device=device), key, value, mask]


@pytest.mark.parametrize("step", [at_a_position, at_its_length])
def test_a_step_of_decoding_leaves_torch_no_copy_and_no_mask(device, step):
    def scenario(wrap):
        given, call = arguments(device), wrap(step)
        first = call(*given)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            second = call(*given)
        left = {"aten::index_copy_", "aten::log"} & {event.name for event in profile.events()}
        assert bool(left) == (call is step)
        return first, second, *given, [each._version for each in given[:2]]

    agrees(scenario, fuses=False)


@pytest.mark.parametrize(
    "changes",
    [
        lambda given: {1: given[0].view_as(given[0])},
        lambda given: {4: given[0][:, :, 6:7]},
        lambda given: {5: given[5].mT.repeat(1, 1, 1, 2)[..., :1].mT},
        lambda given: {5: None},
    ],
    ids=["one cache", "the value is in the keys", "a strided mask", "no mask"],
)
def test_tensors_may_overlap_or_have_any_strides(device, changes):
    def scenario(wrap):
        given, call = arguments(device), wrap(at_a_position)
        call(*arguments(device))
        given = [changes(given).get(place, each) for place, each in enumerate(given)]
        return call(*given), *given[:2]

    assert "store_token" in agrees(scenario, fuses=False).code


def test_a_cache_from_inference_mode_cannot_be_updated_outside_it(device):
    with torch.inference_mode():
        keys, values, position, key, value, _ = arguments(device)
    with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        store_token((keys, values), 2, position, (key, value), None)
