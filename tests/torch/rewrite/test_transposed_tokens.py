"""Models whose tokens come from a convolution keep them transposed from block to block."""

import pytest
import torch
from torch.nn import functional as F
from torch_programs import Backend, assert_close, noise


def added(stream, update, gate):
    return stream + update


def added_the_other_way(stream, update, gate):
    return update + stream


def gated(stream, update, gate):
    return stream + gate[:, None] * update * gate[:, :1, None]


def copied(stream, update, gate):
    return stream.contiguous()


def block(stream, update, gate):
    total = stream + update
    return total + F.layer_norm(total, total.shape[-1:]).sin()


def check_transposed(function, shape, device="cpu", dtype=torch.float32, dynamic=False):
    batch, tokens, channels = shape
    shapes = (batch, channels, tokens), shape, (batch, channels)
    stream, *others = noise(shapes, device, dtype, learned=False)
    given, backend = (stream.transpose(1, 2), *others), Backend()
    for each in given:
        torch._dynamo.mark_static(each, each.ndim - 1)
    found = torch.compile(function, backend=backend, dynamic=dynamic)(*given)
    assert found.stride() == function(*given).stride()
    tolerance = 2**-8 if dtype == torch.bfloat16 else 1e-5
    assert_close(found, function(*(each.cpu().double() for each in given)), tolerance)
    return backend


FUNCTIONS = [added, added_the_other_way, gated, copied, block]
SHAPES = [(2, 37, 96), (1, 64, 128), (3, 70, 64)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [*SHAPES, (2, 64, 40), (2, 5, 64), (2, 33, 35)])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_results_and_strides(function, shape, dtype, device):
    check_transposed(function, shape, device, dtype)


def test_any_number_of_tokens(device):
    assert check_transposed(added, SHAPES[0], device, dynamic=True).fused == ["add"]


@pytest.mark.no_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_adjacent_threads_take_adjacent_tokens(function, dtype, emulated):
    shape = (2, 64, 64) if function in (copied, added_the_other_way) else SHAPES[0]
    check_transposed(function, shape, dtype=dtype)
    assert "column-major" in emulated.launches[-1].summary
